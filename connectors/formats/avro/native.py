"""Avro's binary encoding, as native functions (see `compiler.backend.native_functions`) that interpret a node table.

The table has a row for each type of the schema. A node appends each of its values to its own column of words, or reads
them from there. The bulk decoders that exist for Python take container blocks, in which a message with an extra byte
shifts the following ones. Here every read is checked against the end of its own message.
"""

from tidegate.compiler.backend.primitives import allocate_words, load_byte, load_word, memcpy, store_byte, store_word

# The words of a node. COLUMN is 0 if the values are only validated, and VALUE_COUNT is the index of the next value.
OPERATION, COLUMN, VALUE_COUNT, SIZE, MINIMUM, MAXIMUM, FIRST_CHILD, CHILD_COUNT, NODE_WORDS = range(9)
NODE_BYTES = 8 * NODE_WORDS

# The operations, and the words of each value.
RECORD = 0  # None. A null is a record without children.
VARINT = 1  # The integer, from MINIMUM to MAXIMUM.
SCALAR = 2  # SIZE bytes in little-endian order. A boolean is at most MAXIMUM.
UNION = 3  # The index of the child. An enum is a union of nulls.
ARRAY = 4  # The item count. Each item has a value of every child.
BYTES = 5  # The start and end addresses. There are SIZE bytes or, if SIZE is negative, a length comes first.
STRING = 6  # As for BYTES, and the bytes are UTF-8.
DECIMAL = 7  # The low and high words, encoded as BYTES. The magnitude is below the 128-bit MAXIMUM:MINIMUM.
REJECT = 8  # The reader's schema has no type for this value.

# The words of a cursor.
POSITION, END, ERROR, ERROR_NODE, ITEM_BUDGET, CURSOR_WORDS = range(6)
TRUNCATED, MALFORMED, OUT_OF_RANGE, NOT_UTF8, UNRESOLVED, TRAILING_BYTES, TOO_MANY_ITEMS = range(1, 8)

# Items such as null take no bytes, so a few bytes could otherwise declare 2**62 of them.
MAX_EMPTY_ITEMS = 4096
SIGN_BIT = 1 << 63


def set_error(cursor: int, node: int, error: int) -> int:
    """Keep the first error, and make every later read of this message fail."""
    if not load_word(cursor, ERROR):
        store_word(cursor, ERROR, error)
        store_word(cursor, ERROR_NODE, node)
    store_word(cursor, POSITION, load_word(cursor, END))
    return 0


def read_varint(cursor: int, node: int) -> int:
    position = load_word(cursor, POSITION)
    value = 0
    shift = 0
    while position < load_word(cursor, END):
        byte = load_byte(position, 0)
        position += 1
        if shift == 63 and byte > 1:
            return set_error(cursor, node, MALFORMED)
        value |= (byte & 127) << shift
        if byte < 128:
            store_word(cursor, POSITION, position)
            return (value >> 1) ^ -(value & 1)
        shift += 7
    return set_error(cursor, node, TRUNCATED)


def is_utf8(position: int, end: int) -> int:
    while position < end:
        lead = load_byte(position, 0)
        position += 1
        if lead >= 0x80:
            stop = position + 1 + (lead >= 0xE0) + (lead >= 0xF0)
            if lead < 0xC2 or lead > 0xF4 or stop > end:
                return 0
            first_bits = lead << 8 | load_byte(position, 0)
            if first_bits >> 5 == 0xE080 >> 5 or first_bits >> 5 == 0xEDA0 >> 5:  # Overlong, or a surrogate.
                return 0
            if first_bits >> 4 == 0xF08 or first_bits >= 0xF490:  # Overlong, or above U+10FFFF.
                return 0
            while position < stop:
                if load_byte(position, 0) & 0xC0 != 0x80:
                    return 0
                position += 1
    return 1


def append_pair(node: int, index: int, first: int, second: int) -> int:
    if load_word(node, COLUMN):
        store_word(load_word(node, COLUMN), 2 * index, first)
        store_word(load_word(node, COLUMN), 2 * index + 1, second)
    return 0


def read_decimal(cursor: int, node: int, index: int, position: int, end: int) -> int:
    sign = 0
    if position < end:
        sign = -(load_byte(position, 0) >> 7)
    low = sign
    high = sign
    while position < end:
        if (high ^ sign) >> 55:
            return set_error(cursor, node, OUT_OF_RANGE)
        high = high << 8 | low >> 56
        low = low << 8 | load_byte(position, 0)
        position += 1
    magnitude_low = (low ^ sign) - sign
    magnitude_high = (high ^ sign) + (sign & (low == 0))
    is_low_word_below = magnitude_low ^ SIGN_BIT < load_word(node, MINIMUM) ^ SIGN_BIT
    if magnitude_high < 0 or magnitude_high >= load_word(node, MAXIMUM) + is_low_word_below:
        return set_error(cursor, node, OUT_OF_RANGE)
    return append_pair(node, index, low, high)


def read_bytes(cursor: int, node: int, index: int) -> int:
    size = load_word(node, SIZE)
    if size < 0:
        size = read_varint(cursor, node)
    start = load_word(cursor, POSITION)
    if size < 0 or size > load_word(cursor, END) - start:
        return set_error(cursor, node, TRUNCATED + (size < 0))
    store_word(cursor, POSITION, start + size)
    if load_word(node, OPERATION) == DECIMAL:
        return read_decimal(cursor, node, index, start, start + size)
    if load_word(node, OPERATION) == STRING and not is_utf8(start, start + size):
        return set_error(cursor, node, NOT_UTF8)
    return append_pair(node, index, start, start + size)


def read_scalar(cursor: int, node: int) -> int:
    position = load_word(cursor, POSITION)
    size = load_word(node, SIZE)
    if size > load_word(cursor, END) - position:
        return set_error(cursor, node, TRUNCATED)
    store_word(cursor, POSITION, position + size)
    if size == 8:
        return load_word(position, 0)
    value = 0
    while size:
        size -= 1
        value = value << 8 | load_byte(position, size)
    if value > load_word(node, MAXIMUM):
        return set_error(cursor, node, MALFORMED)
    return value


def read_children(cursor: int, node: int) -> int:
    index = 0
    while index < load_word(node, CHILD_COUNT):
        read_value(cursor, load_word(node, FIRST_CHILD) + index * NODE_BYTES)
        index += 1
    return 0


def read_array(cursor: int, node: int) -> int:
    item_count = 0
    remaining = read_varint(cursor, node)
    while remaining:
        if remaining < 0:  # The block's size in bytes follows.
            remaining = -remaining
            read_varint(cursor, node)
        if remaining < 0:
            return set_error(cursor, node, MALFORMED)
        item_count += remaining
        while remaining and not load_word(cursor, ERROR):
            position = load_word(cursor, POSITION)
            read_children(cursor, node)
            remaining -= 1
            store_word(cursor, ITEM_BUDGET, load_word(cursor, ITEM_BUDGET) - (position == load_word(cursor, POSITION)))
            if load_word(cursor, ITEM_BUDGET) < 0:
                set_error(cursor, node, TOO_MANY_ITEMS)
        remaining = read_varint(cursor, node)
    return item_count


def read_value(cursor: int, node: int) -> int:
    operation = load_word(node, OPERATION)
    index = load_word(node, VALUE_COUNT)
    store_word(node, VALUE_COUNT, index + 1)
    if operation == VARINT:
        value = read_varint(cursor, node)
        if value < load_word(node, MINIMUM) or value > load_word(node, MAXIMUM):
            return set_error(cursor, node, OUT_OF_RANGE)
    elif operation == RECORD:
        return read_children(cursor, node)
    elif operation == SCALAR:
        value = read_scalar(cursor, node)
    elif operation == UNION:
        value = read_varint(cursor, node)
        if value < 0 or value >= load_word(node, CHILD_COUNT):
            return set_error(cursor, node, MALFORMED)
        read_value(cursor, load_word(node, FIRST_CHILD) + value * NODE_BYTES)
    elif operation == ARRAY:
        value = read_array(cursor, node)
    elif operation == REJECT:
        return set_error(cursor, node, UNRESOLVED)
    else:
        return read_bytes(cursor, node, index)
    if load_word(node, COLUMN):
        store_word(load_word(node, COLUMN), index, value)
    return 0


def read_datum(cursor: int, root: int, start: int, end: int) -> int:
    store_word(cursor, POSITION, start)
    store_word(cursor, END, end)
    store_word(cursor, ERROR, 0)
    store_word(cursor, ITEM_BUDGET, MAX_EMPTY_ITEMS)
    read_value(cursor, root)
    return load_word(cursor, POSITION)


def read_messages(root: int, starts: int, ends: int, message_count: int, errors: int) -> int:
    """Read each message that has no error yet. An error is stored as `node offset << 8 | code`."""
    cursor = allocate_words(CURSOR_WORDS)
    index = 0
    while index < message_count:
        if not load_word(errors, index):
            if read_datum(cursor, root, load_word(starts, index), load_word(ends, index)) < load_word(ends, index):
                set_error(cursor, root, TRAILING_BYTES)
            if load_word(cursor, ERROR):
                store_word(errors, index, (load_word(cursor, ERROR_NODE) - root) << 8 | load_word(cursor, ERROR))
        index += 1
    return 0


def find_datum_ends(root: int, position: int, end: int, datum_count: int, ends: int) -> int:
    """Store the end of each of the consecutive datums at `position`. Return whether they end exactly at `end`."""
    cursor = allocate_words(CURSOR_WORDS)
    index = 0
    while index < datum_count:
        position = read_datum(cursor, root, position, end)
        if load_word(cursor, ERROR):
            return 0
        store_word(ends, index, position)
        index += 1
    return position == end


def write_varint(position: int, value: int) -> int:
    value = (value << 1) ^ -(value >> 63)
    while value >> 7:
        store_byte(position, 0, value | 128)
        position += 1
        value >>= 7
    store_byte(position, 0, value)
    return position + 1


def get_decimal_byte(low: int, high: int, index: int) -> int:
    if index < 8:
        return low >> 8 * index & 255
    if index < 16:
        return high >> 8 * (index - 8) & 255
    return -(high >> 63) & 255


def write_decimal(position: int, size: int, low: int, high: int) -> int:
    if size < 0:
        size = 16
        sign = get_decimal_byte(low, high, 16)
        while size > 1 and get_decimal_byte(low, high, size - 1) == sign:
            size -= 1
        size += (get_decimal_byte(low, high, size - 1) ^ sign) >> 7
        position = write_varint(position, size)
    while size:
        size -= 1
        store_byte(position, 0, get_decimal_byte(low, high, size))
        position += 1
    return position


def write_children(position: int, node: int, repeat_count: int) -> int:
    while repeat_count:
        index = 0
        while index < load_word(node, CHILD_COUNT):
            position = write_value(position, load_word(node, FIRST_CHILD) + index * NODE_BYTES)
            index += 1
        repeat_count -= 1
    return position


def write_value(position: int, node: int) -> int:
    """Return the position after the value. The output must have 8 bytes to spare."""
    operation = load_word(node, OPERATION)
    if operation == RECORD:
        return write_children(position, node, 1)
    index = load_word(node, VALUE_COUNT)
    store_word(node, VALUE_COUNT, index + 1)
    size = load_word(node, SIZE)
    if operation >= BYTES:
        first = load_word(load_word(node, COLUMN), 2 * index)
        second = load_word(load_word(node, COLUMN), 2 * index + 1)
        if operation == DECIMAL:
            return write_decimal(position, size, first, second)
        if size < 0:
            position = write_varint(position, second - first)
        memcpy(position, first, second - first)
        return position + second - first
    value = load_word(load_word(node, COLUMN), index)
    if operation == SCALAR:
        store_word(position, 0, value)
        return position + size
    position = write_varint(position, value)
    if operation == UNION:
        return write_value(position, load_word(node, FIRST_CHILD) + value * NODE_BYTES)
    if operation == ARRAY and value:
        return write_varint(write_children(position, node, value), 0)
    return position


def write_messages(root: int, position: int, prefix: int, prefix_size: int, message_count: int, ends: int) -> int:
    index = 0
    while index < message_count:
        memcpy(position, prefix, prefix_size)
        position = write_value(position + prefix_size, root)
        store_word(ends, index, position)
        index += 1
    return 0
