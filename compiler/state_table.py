"""A hash table in native memory, with one row of state variables for each key."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tidegate.compiler import shapes
from tidegate.compiler.arrow_strings import BorrowedStrings
from tidegate.compiler.backend import library
from tidegate.compiler.backend.jit import compile_native_functions
from tidegate.compiler.columns import PackedValues, Words
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.memory import copy_strings, from_words, get_address, to_words
from tidegate.compiler.shapes import Shape

KEY = "#key"  # The first variable of every table.

_MIN_CAPACITY = 1024
_MAX_KEY_WORDS = 32
_MIN_GARBAGE_BYTES = 4 << 20


def validate_key_shape(shape: Shape) -> None:
    """The table compares words, so equal keys must have equal words. That excludes 0.0 and -0.0, or 1 and True."""
    alternatives = [alternative for alternative in shapes.list_alternatives(shape) if alternative != shapes.NONE]
    for alternative in alternatives:
        if isinstance(alternative, shapes.StructShape) and alternative.type is tuple:
            for field in alternative.fields:
                validate_key_shape(field)
        elif isinstance(alternative, shapes.StructShape | shapes.OpaqueShape) or alternative == shapes.FLOAT:
            raise UnsupportedCodeError("a key is not an int, str, bool, date, datetime or None, or a tuple of them")
    if len(alternatives) > 1 or shapes.count_words(shape) > _MAX_KEY_WORDS:
        raise UnsupportedCodeError(f"the keys have different types, or more than {_MAX_KEY_WORDS} fields")


class StateTable:
    """A row's index is its slot. The words of a new row are 0, which is the first alternative of each variable."""

    def __init__(self, variables: Mapping[str, Shape]) -> None:
        validate_key_shape(variables[KEY])
        self.variables = variables
        functions = compile_native_functions(library.hash_keys, library.find_slots, library.index_rows)
        self._hash_keys, self._find_slots, self._index_rows = functions
        self._words = [word for shape in variables.values() for word in shapes.iter_words(shape)]
        self._string_columns = [index for index, word in enumerate(self._words, 1) if word == shapes.STR]
        self._buffers: list[Any] = []  # They hold the bytes of the strings in `rows`.
        self._buffer_bytes = self._live_string_bytes = 0
        self.header = np.zeros(library.STRING_MASK + 1, np.int64)
        self.header[library.ROW_WIDTH] = len(self._words) + 1
        self.header[library.KEY_WIDTH] = key_width = shapes.count_words(variables[KEY])
        self.header[library.STRING_MASK] = sum(1 << index - 1 for index in self._string_columns if index <= key_width)
        self.replace_rows(np.zeros((0, len(self._words) + 1), np.int64))

    def __len__(self) -> int:
        return int(self.header[library.ROW_COUNT])

    @property
    def byte_count(self) -> int:
        return self._storage.nbytes + self._buckets.nbytes + self._buffer_bytes

    @property
    def rows(self) -> Words:
        """A view that is valid until a row is added or removed."""
        return self._storage[: len(self)]

    def replace_rows(self, rows: Words, spare_count: int = 0) -> None:
        capacity = max(_MIN_CAPACITY, 1 << (len(rows) * 3 // 2 + spare_count).bit_length())
        self._storage, self._buckets = np.zeros((capacity, rows.shape[1]), np.int64), np.zeros(2 * capacity, np.int64)
        self._storage[: len(rows)] = rows
        self.header[[library.ROW_COUNT, library.ROW_CAPACITY, library.BUCKET_INDEX_BITS]] = (
            len(rows),
            capacity,
            capacity.bit_length(),
        )
        self.header[[library.ROWS, library.BUCKETS]] = get_address(self._storage), get_address(self._buckets)
        if len(rows):
            addresses = get_address(self._storage) + 8 * np.arange(1, rows.shape[1])
            codes = self._compute_hashes(addresses, rows.shape[1], len(rows))
            self._index_rows(get_address(self.header), get_address(codes))

    def _compute_hashes(self, column_addresses: Words, stride: int, key_count: int) -> Words:
        codes = np.zeros(key_count, np.int64)
        self._hash_keys(get_address(self.header), get_address(column_addresses), stride, key_count, get_address(codes))
        return codes

    def reserve_rows(self, row_count: int) -> None:
        """Ensure that `row_count` rows can be added without moving the table."""
        if len(self) + row_count > len(self._storage):
            self.replace_rows(self.rows, row_count)

    def retain_rows(self, mask: np.ndarray[Any, Any]) -> None:
        """Remove the other rows. The remaining ones keep their order, and get new slots."""
        self.replace_rows(self.rows[mask])

    def find_slots(self, keys: PackedValues) -> Words:
        """Return the slot of each key, and mark its row dirty. A row is added for each new key."""
        buffers: list[Any] = []
        columns = keys.widen_to(self.variables[KEY]).columns
        addresses = np.array([get_address(to_words(column, buffers)) for column in columns], np.int64)
        slots, start, old_row_count = self._compute_hashes(addresses, 1, len(keys)), 0, len(self)
        while start < len(keys):
            self.reserve_rows(1)
            start = self._find_slots(
                get_address(self.header), get_address(addresses), start, len(keys), get_address(slots)
            )
        for index in self._string_columns:
            if index <= len(columns) and len(self) > old_row_count:
                self.rows[old_row_count:, index], text = copy_strings(self.rows[old_row_count:, index])
                self.retain_buffers([text])
        return slots

    def take_dirty_slots(self) -> Words:
        slots = np.flatnonzero(self.rows[:, 0])
        self.rows[slots, 0] = 0
        return slots

    def get_word_range(self, name: str) -> slice:
        """Return the columns of `rows` that hold the variable `name`."""
        names = list(self.variables)
        start = 1 + sum(shapes.count_words(self.variables[earlier]) for earlier in names[: names.index(name)])
        return slice(start, start + shapes.count_words(self.variables[name]))

    def read_variable(self, name: str, slots: Words) -> PackedValues:
        return from_words(self.variables[name], np.ascontiguousarray(self.rows[slots, self.get_word_range(name)].T))

    def write_variable(self, name: str, slots: Words, values: PackedValues) -> None:
        buffers: list[Any] = []
        for index, column in enumerate(values.widen_to(self.variables[name]).columns, self.get_word_range(name).start):
            self.rows[slots, index] = to_words(column, buffers)
        self.retain_buffers(buffers)

    def retain_buffers(self, buffers: list[Any]) -> None:
        """Keep those of `buffers` that hold strings, to which rows may point."""
        if self._string_columns:
            texts = [
                buffer
                for buffer in buffers
                if isinstance(buffer, BorrowedStrings) or (isinstance(buffer, np.ndarray) and buffer.dtype == np.uint8)
            ]
            self._buffers += texts
            self._buffer_bytes += sum(text.nbytes for text in texts)

    def collect_garbage(self) -> None:
        """Free the buffers once most of their bytes are unused. It invalidates each `KernelInvocation` on the table."""
        if self._buffer_bytes > 2 * self._live_string_bytes + 8 * len(self) + _MIN_GARBAGE_BYTES:
            texts = []
            for index in self._string_columns:
                self.rows[:, index], text = copy_strings(self.rows[:, index])
                texts.append(text)
            self._buffers = texts
            self._buffer_bytes = self._live_string_bytes = sum(map(len, texts))

    def widen_to(self, variables: Mapping[str, Shape]) -> StateTable:
        """Return a table with the same rows and slots, in which each variable has a shape that includes its old one."""
        if variables == self.variables:
            return self
        table, slots = StateTable(variables), np.arange(len(self))
        table.reserve_rows(len(self))
        table.header[library.ROW_COUNT], table.rows[:, 0] = len(self), self.rows[:, 0]
        for name in variables:
            table.write_variable(name, slots, self.read_variable(name, slots))
        table.replace_rows(table.rows)  # Indexes the keys.
        return table
