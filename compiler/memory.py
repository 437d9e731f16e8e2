"""Converts columns to the words that kernels read, and back. A string's word points into a buffer of UTF-8."""

from typing import Any

import numpy as np
import polars as pl

from tidegate.compiler.arrow_strings import BorrowedStrings, build_series
from tidegate.compiler.backend import library
from tidegate.compiler.backend.jit import compile_native_function
from tidegate.compiler.columns import Column, PackedValues, Words
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.shapes import STR, Shape, iter_words


def get_address(array: np.ndarray[Any, Any]) -> int:
    return array.__array_interface__["data"][0]  # type: ignore[no-any-return]


def to_words(column: Column, buffers: list[Any]) -> Words:
    """Return a contiguous array. Each array that must outlive the use of the words is appended to `buffers`."""
    if isinstance(column, pl.Series):
        buffers.append(strings := BorrowedStrings(column))
        if strings.byte_counts.max(initial=0) > library.MAX_STRING_BYTES:
            raise UnsupportedCodeError(f"a str has more than {library.MAX_STRING_BYTES} bytes")
        column = _point_to_strings(strings.addresses, strings.byte_counts)
    buffers.append(words := np.ascontiguousarray(column, np.int64))
    return words


def _point_to_strings(addresses: Words, byte_counts: Words) -> Words:
    if addresses.max(initial=0) >> 48:
        raise UnsupportedCodeError("a memory address has more than 48 bits")
    return addresses << 16 | byte_counts


def copy_strings(words: Words) -> tuple[Words, np.ndarray[Any, Any]]:
    """Copy strings to one new buffer, and return their new words and that buffer."""
    words, byte_counts = np.ascontiguousarray(words), words & library.MAX_STRING_BYTES
    text = np.empty(int(byte_counts.sum()), np.uint8)
    compile_native_function(library.copy_strings)(get_address(words), len(words), get_address(text))
    return _point_to_strings(np.cumsum(byte_counts) - byte_counts + get_address(text), byte_counts), text


def from_words(shape: Shape, matrix: Words) -> PackedValues:
    """Return the values whose words are the rows of `matrix`. Strings are copied."""
    columns = [build_string_series(words) if word == STR else words for word, words in zip(iter_words(shape), matrix)]
    return PackedValues(shape, columns, matrix.shape[1])


def build_string_series(words: Words) -> pl.Series:
    return build_series((words.view(np.uint64) >> 16).view(np.int64), words & library.MAX_STRING_BYTES)
