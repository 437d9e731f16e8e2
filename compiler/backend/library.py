"""The native support library: strings, hash tables, and calls to CPython. `native_functions` defines the language.

A string is `address << 16 | byte_count` of valid UTF-8. A function whose first parameter is `context` receives the
kernel's context, and can set its status to abandon the record.
"""

from tidegate.compiler.backend.primitives import (
    Py_DecRef,
    Py_IncRef,
    PyErr_Clear,
    PyErr_Occurred,
    PyFloat_AsDouble,
    PyFloat_FromDouble,
    PyLong_AsLongLong,
    PyLong_FromLongLong,
    PyObject_Type,
    PyObject_Vectorcall,
    PyUnicode_AsUTF8AndSize,
    PyUnicode_FromStringAndSize,
    allocate_words,
    load_byte,
    load_word,
    memcmp,
    memcpy,
    prefetch,
    store_byte,
    store_word,
)

# The words of a kernel's context. They are followed by the address of each input column, and then by the row count
# and the address of each output.
STATUS, HEAP_CURSOR, HEAP_END, RUN_ID, STATE_ADDRESS, ROW_BYTES, SLOTS, OUTPUT_CAPACITY, CONTEXT_HEADER_SIZE = range(9)
COMPLETED, ABANDONED, BUFFER_FULL = range(3)

# The words of a call site. They are followed by the kind of each argument.
FUNCTION, ARGUMENT_COUNT, RESULT_KIND, RESULT_TYPE, CACHE, ARGUMENT_KINDS = range(6)
OBJECT_KIND, INT_KIND, FLOAT_KIND, STR_KIND, BOOL_KIND = range(5)
MAX_ARGUMENTS = 32
CACHE_INDEX_BITS = 12
CACHE_ENTRY_COUNT = 1 << CACHE_INDEX_BITS

MAX_STRING_BYTES = 0xFFFF
PREFETCH_DISTANCE = 12  # Keys. The cache misses of this many overlap.
HASH_MULTIPLIER = 0xD6E8FEB86659FD93  # Independent of the hash that has assigned the keys to this process.


# Strings.


def get_byte_count(text: int) -> int:
    return text & MAX_STRING_BYTES


def are_bytes_equal(first: int, second: int, byte_count: int) -> int:
    if byte_count > 12:
        return memcmp(first, second, byte_count) == 0
    while byte_count and load_byte(first, byte_count - 1) == load_byte(second, byte_count - 1):
        byte_count -= 1
    return byte_count == 0


def are_strings_equal(first: int, second: int) -> int:
    if get_byte_count(first) != get_byte_count(second):
        return 0
    return are_bytes_equal(first >> 16, second >> 16, get_byte_count(first))


def compare_strings(first: int, second: int) -> int:
    """UTF-8 has the order of code points."""
    byte_count = get_byte_count(first)
    if get_byte_count(second) < byte_count:
        byte_count = get_byte_count(second)
    order = memcmp(first >> 16, second >> 16, byte_count)
    if order:
        return order
    return get_byte_count(first) - get_byte_count(second)


def count_characters(text: int) -> int:
    index = 0
    character_count = 0
    while index < get_byte_count(text):
        character_count += load_byte(text >> 16, index) & 0xC0 != 0x80
        index += 1
    return character_count


def get_first_character_size(text: int) -> int:
    lead_byte = load_byte(text >> 16, 0)
    return 1 + (lead_byte >= 0xC0) + (lead_byte >= 0xE0) + (lead_byte >= 0xF0)


def slice_bytes(text: int, start: int, stop: int) -> int:
    """`start` must not be negative."""
    if stop > get_byte_count(text):
        stop = get_byte_count(text)
    if start >= stop:
        return 0
    return ((text >> 16) + start) << 16 | stop - start


def find_bytes(text: int, part: int) -> int:
    offset = 0
    while offset + get_byte_count(part) <= get_byte_count(text):
        if are_bytes_equal((text >> 16) + offset, part >> 16, get_byte_count(part)):
            return offset
        offset += 1
    return -1


def skip_fields(text: int, separator: int, field_count: int) -> int:
    """Return the part of `text` after `field_count` separators."""
    while field_count > 0:
        text = slice_bytes(text, find_bytes(text, separator) + get_byte_count(separator), MAX_STRING_BYTES)
        field_count -= 1
    return text


def count_occurrences(text: int, separator: int) -> int:
    """`separator` must not be empty."""
    occurrence_count = 0
    offset = find_bytes(text, separator)
    while offset >= 0:
        occurrence_count += 1
        text = slice_bytes(text, offset + get_byte_count(separator), MAX_STRING_BYTES)
        offset = find_bytes(text, separator)
    return occurrence_count


def allocate_string(context: int, byte_count: int) -> int:
    """Return an uninitialized string, or 0 after setting the status."""
    address = load_word(context, HEAP_CURSOR)
    if byte_count > MAX_STRING_BYTES or address + byte_count > load_word(context, HEAP_END):
        store_word(context, STATUS, BUFFER_FULL)
        return 0
    store_word(context, HEAP_CURSOR, address + byte_count)
    return address << 16 | byte_count


def concat_strings(context: int, first: int, second: int) -> int:
    result = allocate_string(context, get_byte_count(first) + get_byte_count(second))
    if result:
        memcpy(result >> 16, first >> 16, get_byte_count(first))
        memcpy((result >> 16) + get_byte_count(first), second >> 16, get_byte_count(second))
    return result


def format_integer(context: int, number: int) -> int:
    buffer = allocate_string(context, 20)
    if not buffer:
        return 0
    magnitude = number
    if number < 0:
        magnitude = -number
    offset = 20
    while magnitude or offset == 20:
        offset -= 1
        store_byte(buffer >> 16, offset, 48 + magnitude % 10)
        magnitude //= 10
    if number < 0:
        offset -= 1
        store_byte(buffer >> 16, offset, 45)
    return slice_bytes(buffer, offset, 20)


def copy_strings(strings: int, string_count: int, destination: int) -> None:
    """Copy the bytes of each string in the array `strings` to consecutive addresses."""
    index = 0
    while index < string_count:
        text = load_word(strings, index)
        memcpy(destination, text >> 16, get_byte_count(text))
        destination += get_byte_count(text)
        index += 1


# Hash tables.


def hash_word(code: int, word: int, is_string: int) -> int:
    """Combine `code` with `word`. The high bits of the result are the best."""
    if is_string:
        offset = 0
        while offset + 8 <= get_byte_count(word):
            code = (code ^ code >> 32 ^ load_word((word >> 16) + offset, 0)) * HASH_MULTIPLIER
            offset += 8
        tail = 1
        while offset < get_byte_count(word):
            tail = tail << 8 | load_byte(word >> 16, offset)
            offset += 1
        word = tail
    code = (code ^ code >> 32 ^ word) * HASH_MULTIPLIER
    return (code ^ code >> 32) * HASH_MULTIPLIER


def are_words_equal(first: int, second: int, is_string: int) -> int:
    if first == second:
        return 1
    if is_string:
        return are_strings_equal(first, second)
    return 0


# The words of a table's header. A row is a dirty flag, the key and the state. A bucket is a row's index plus 1, or 0.
ROW_COUNT, ROW_CAPACITY, ROWS, ROW_WIDTH, BUCKETS, BUCKET_INDEX_BITS, KEY_WIDTH, STRING_MASK = range(8)


def find_slot(table: int, key: int) -> int:
    """Return the index of the row with the words at `key`, which is added if necessary. The table must not be full."""
    code = 0
    index = 0
    while index < load_word(table, KEY_WIDTH):
        code = hash_word(code, load_word(key, index), load_word(table, STRING_MASK) >> index & 1)
        index += 1
    return probe_buckets(table, key, code)


def probe_buckets(table: int, key: int, code: int) -> int:
    key_width = load_word(table, KEY_WIDTH)
    string_mask = load_word(table, STRING_MASK)
    bucket = get_bucket(table, code)
    while load_word(bucket, 0):
        slot = load_word(bucket, 0) - 1
        row = get_row(table, slot)
        index = 0
        while index < key_width and are_words_equal(
            load_word(row, index + 1), load_word(key, index), string_mask >> index & 1
        ):
            index += 1
        if index == key_width:
            return slot
        bucket = get_next_bucket(table, bucket)
    slot = load_word(table, ROW_COUNT)
    store_word(table, ROW_COUNT, slot + 1)
    store_word(bucket, 0, slot + 1)
    memcpy(get_row(table, slot) + 8, key, 8 * key_width)
    return slot


def find_word(table: int, word: int, is_string: int) -> int:
    """Return the index of the row whose key is the one `word`, or -1."""
    bucket = get_bucket(table, hash_word(0, word, is_string))
    while load_word(bucket, 0) and not are_words_equal(
        load_word(get_row(table, load_word(bucket, 0) - 1), 1), word, is_string
    ):
        bucket = get_next_bucket(table, bucket)
    return load_word(bucket, 0) - 1


def get_bucket(table: int, code: int) -> int:
    return load_word(table, BUCKETS) + 8 * (code >> 64 - load_word(table, BUCKET_INDEX_BITS))


def get_next_bucket(table: int, bucket: int) -> int:
    buckets = load_word(table, BUCKETS)
    return buckets + (bucket + 8 - buckets & (8 << load_word(table, BUCKET_INDEX_BITS)) - 1)


def get_row(table: int, slot: int) -> int:
    return load_word(table, ROWS) + 8 * slot * load_word(table, ROW_WIDTH)


def hash_keys(table: int, key_columns: int, stride: int, key_count: int, codes: int) -> None:
    """Store the hash of each key in `codes`, which must be zeros. A column has a word at every `stride` words."""
    column_index = 0
    while column_index < load_word(table, KEY_WIDTH):
        column = load_word(key_columns, column_index)
        is_string = load_word(table, STRING_MASK) >> column_index & 1
        index = 0
        while index < key_count:
            store_word(codes, index, hash_word(load_word(codes, index), load_word(column, index * stride), is_string))
            index += 1
        column_index += 1


def find_slots(table: int, key_columns: int, start: int, stop: int, codes: int) -> int:
    """Replace each hash in `codes` by its key's slot, and mark that row dirty. Return early if the table is full."""
    key = allocate_words(64)
    while start < stop and load_word(table, ROW_COUNT) < load_word(table, ROW_CAPACITY):
        if start + 2 * PREFETCH_DISTANCE < stop:
            prefetch(get_bucket(table, load_word(codes, start + 2 * PREFETCH_DISTANCE)))
            prefetch(get_row(table, load_word(get_bucket(table, load_word(codes, start + PREFETCH_DISTANCE)), 0) - 1))
        index = 0
        while index < load_word(table, KEY_WIDTH):
            store_word(key, index, load_word(load_word(key_columns, index), start))
            index += 1
        slot = probe_buckets(table, key, load_word(codes, start))
        store_word(get_row(table, slot), 0, 1)
        store_word(codes, start, slot)
        start += 1
    return start


def index_rows(table: int, codes: int) -> None:
    """Fill the empty buckets of a table, given the hash of each row."""
    slot = 0
    while slot < load_word(table, ROW_COUNT):
        if slot + PREFETCH_DISTANCE < load_word(table, ROW_COUNT):
            prefetch(get_bucket(table, load_word(codes, slot + PREFETCH_DISTANCE)))
        bucket = get_bucket(table, load_word(codes, slot))
        while load_word(bucket, 0):
            bucket = get_next_bucket(table, bucket)
        slot += 1
        store_word(bucket, 0, slot)


# Calls to CPython.


def call_python(context: int, site: int, arguments: int) -> int:
    """An entry of the site's cache is the run's id, the result and the arguments. Strings last for only one run."""
    argument_count = load_word(site, ARGUMENT_COUNT)
    kinds = site + 8 * ARGUMENT_KINDS
    code = 0
    index = 0
    while index < argument_count:
        code = hash_word(code, load_word(arguments, index), load_word(kinds, index) == STR_KIND)
        index += 1
    entry = load_word(site, CACHE) + 8 * (code >> 64 - CACHE_INDEX_BITS) * (argument_count + 2)
    if load_word(entry, 0) == load_word(context, RUN_ID):
        index = 0
        while index < argument_count and are_words_equal(
            load_word(entry, index + 2), load_word(arguments, index), load_word(kinds, index) == STR_KIND
        ):
            index += 1
        if index == argument_count:
            return load_word(entry, 1)
    result = call_uncached(context, site, arguments)
    if not load_word(context, STATUS):
        store_word(entry, 0, load_word(context, RUN_ID))
        store_word(entry, 1, result)
        memcpy(entry + 16, arguments, 8 * argument_count)
    return result


def call_uncached(context: int, site: int, arguments: int) -> int:
    objects = allocate_words(MAX_ARGUMENTS)
    index = 0
    while index < load_word(site, ARGUMENT_COUNT):
        store_word(objects, index, create_object(load_word(arguments, index), load_word(site, ARGUMENT_KINDS + index)))
        index += 1
    result = 0
    if not PyErr_Occurred():
        result = PyObject_Vectorcall(load_word(site, FUNCTION), objects, index, 0)
    while index:
        index -= 1
        Py_DecRef(load_word(objects, index))
    word = 0
    if result:
        word = convert_result(context, site, result)
        Py_DecRef(result)
    if PyErr_Occurred():
        PyErr_Clear()
        store_word(context, STATUS, ABANDONED)
    return word


def create_object(word: int, kind: int) -> int:
    if kind == INT_KIND:
        return PyLong_FromLongLong(word)
    if kind == FLOAT_KIND:
        return PyFloat_FromDouble(word)
    if kind == STR_KIND:
        return PyUnicode_FromStringAndSize(word >> 16, get_byte_count(word))
    Py_IncRef(word)
    return word


def convert_result(context: int, site: int, result: int) -> int:
    byte_count = allocate_words(1)
    result_type = PyObject_Type(result)
    Py_DecRef(result_type)
    if result_type != load_word(site, RESULT_TYPE):
        store_word(context, STATUS, ABANDONED)
        return 0
    if load_word(site, RESULT_KIND) == FLOAT_KIND:
        return PyFloat_AsDouble(result)
    if load_word(site, RESULT_KIND) != STR_KIND:
        return PyLong_AsLongLong(result)
    address = PyUnicode_AsUTF8AndSize(result, byte_count)
    if not address:
        return 0
    text = allocate_string(context, load_word(byte_count, 0))
    memcpy(text >> 16, address, get_byte_count(text))
    return text
