"""Computes `zlib.crc32` of each string of a column with native code."""

from zlib import crc32

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tidegate.compiler.arrow_strings import BorrowedStrings
from tidegate.compiler.backend.jit import compile_native_function
from tidegate.compiler.backend.primitives import load_byte, load_word, store_word

_ALL_ONES = 0xFFFFFFFF
_TABLE = np.array([crc32(bytes([byte]), _ALL_ONES) ^ _ALL_ONES for byte in range(256)], np.int64)


def compute_crc32(column: pl.Series) -> NDArray[np.uint64]:
    """`column` must have no nulls.

    >>> compute_crc32(pl.Series(["", "a", "é" * 9])).tolist() == [0, crc32(b"a"), crc32("é".encode() * 9)]
    True
    """
    strings, hashes = BorrowedStrings(column), np.empty(len(column), np.uint64)
    arrays = strings.addresses, strings.byte_counts, _TABLE, hashes
    compile_native_function(hash_strings)(*(array.ctypes.data for array in arrays), len(column))
    return hashes


def hash_strings(addresses: int, byte_counts: int, table: int, hashes: int, length: int) -> None:
    """A native function."""
    index = 0
    while index < length:
        address = load_word(addresses, index)
        end = address + load_word(byte_counts, index)
        code = _ALL_ONES
        while address < end:
            code = load_word(table, (code ^ load_byte(address, 0)) & 255) ^ code >> 8
            address += 1
        store_word(hashes, index, code ^ _ALL_ONES)
        index += 1
