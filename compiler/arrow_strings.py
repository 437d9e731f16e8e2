"""Exchanges strings with Polars through Arrow's C data interface, in which each string is a view of 16 bytes.

A view has the byte count and then the string itself, or its first 4 bytes, a buffer's index and an offset.
"""

import ctypes
import weakref
from typing import Any

import numpy as np
import polars as pl

from tidegate.compiler.backend.jit import compile_native_functions
from tidegate.compiler.backend.primitives import free, load_byte, load_word, malloc, memcpy, store_word
from tidegate.compiler.columns import Words

# The words of ArrowArray, ArrowSchema and ArrowArrayStream that are used here.
_LENGTH, _OFFSET, _BUFFER_COUNT, _BUFFERS, _ARRAY_RELEASE, _PRIVATE_DATA = 0, 2, 3, 5, 8, 9
_SCHEMA_RELEASE = 7
_GET_NEXT = 1
_MAX_INLINE_BYTES = 12
_MAX_BUFFER_BYTES = 2**31 - 1
_HEADER_BYTES = 48  # The addresses of the validity, views, data and sizes buffers, and the sizes buffer.

_Structure = ctypes.c_int64 * 10
_create_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_Release = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
_GetNext = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
_FORMATS = {pl.String: ctypes.create_string_buffer(b"vu"), pl.Binary: ctypes.create_string_buffer(b"vz")}


class BorrowedStrings:
    """The `addresses` and `byte_counts` of a series without nulls. They are valid for the lifetime of this object."""

    def __init__(self, series: pl.Series) -> None:
        self.addresses = self.byte_counts = np.zeros(0, np.int64)
        self.nbytes = 0  # The memory that this object keeps allocated.
        if series.is_empty():
            return
        capsule, array = series.rechunk().__arrow_c_stream__(), _Structure()
        stream = _get_capsule_pointer(capsule, b"arrow_array_stream")
        if _GetNext(_Structure.from_address(stream)[_GET_NEXT])(stream, array):
            raise RuntimeError(f"Polars could not export a column of the type {series.dtype}.")
        weakref.finalize(self, _Release(array[_ARRAY_RELEASE]), array)
        buffers = np.frombuffer((ctypes.c_int64 * array[_BUFFER_COUNT]).from_address(array[_BUFFERS]), np.int64)
        start, length = int(buffers[1]) + 16 * array[_OFFSET], array[_LENGTH]
        views = np.frombuffer((ctypes.c_uint32 * (4 * length)).from_address(start), np.uint32).reshape(-1, 4)
        self.addresses, self.byte_counts = np.arange(start + 4, start + 16 * length, 16), views[:, 0].astype(np.int64)
        sizes = (ctypes.c_int64 * (len(buffers) - 3)).from_address(int(buffers[-1]))
        self.nbytes = 2 * views.nbytes + sum(sizes)
        if (is_long := self.byte_counts > _MAX_INLINE_BYTES).any():
            np.copyto(self.addresses, buffers[2:].take(views[:, 2], mode="clip") + views[:, 3], where=is_long)


def build_series(addresses: Words, byte_counts: Words, dtype: Any = pl.String) -> pl.Series:
    """Return a copy of the strings, which must be valid UTF-8 unless `dtype` is Binary."""
    if not len(addresses):
        return pl.Series(dtype=dtype)
    if len(addresses) > 1 and byte_counts.sum() > _MAX_BUFFER_BYTES:
        halves = zip(np.array_split(addresses, 2), np.array_split(byte_counts, 2))
        return pl.concat([build_series(*half, dtype) for half in halves])
    return pl.Series(_ExportedStrings(np.ascontiguousarray(addresses), np.ascontiguousarray(byte_counts), dtype))


class _ExportedStrings:
    def __init__(self, addresses: Words, byte_counts: Words, dtype: Any) -> None:
        # Any thread of Polars can release the array, so that function is native code, which needs no interpreter lock.
        write, *releases = compile_native_functions(write_array, release_array, release_schema)
        self._array, self._schema = _Structure(), _Structure(ctypes.addressof(_FORMATS[dtype.base_type()]))
        self._array[_ARRAY_RELEASE], self._schema[_SCHEMA_RELEASE] = (
            ctypes.cast(release, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
            for release in releases
        )
        if not write(addresses.ctypes.data, byte_counts.ctypes.data, len(addresses), ctypes.addressof(self._array)):
            raise MemoryError

    def __arrow_c_array__(self, requested_schema: object = None) -> tuple[object, object]:
        return _create_capsule(self._schema, b"arrow_schema", None), _create_capsule(self._array, b"arrow_array", None)


# Native functions.


def write_array(addresses: int, byte_counts: int, length: int, array: int) -> int:
    """Return whether the allocation of the buffers succeeded."""
    data_bytes = 0
    index = 0
    while index < length:
        data_bytes += load_word(byte_counts, index) * (load_word(byte_counts, index) > _MAX_INLINE_BYTES)
        index += 1
    buffers = malloc(_HEADER_BYTES + 16 * length + data_bytes)
    if not buffers:
        return 0
    view = buffers + _HEADER_BYTES
    data = view + 16 * length
    store_word(buffers, 0, 0)
    store_word(buffers, 1, view)
    store_word(buffers, 2, data)
    store_word(buffers, 3, buffers + 32)
    store_word(buffers, 4, data_bytes)
    store_word(array, _LENGTH, length)
    store_word(array, _BUFFER_COUNT, 4)
    store_word(array, _BUFFERS, buffers)
    store_word(array, _PRIVATE_DATA, buffers)
    offset = 0
    index = 0
    while index < length:
        address = load_word(addresses, index)
        byte_count = load_word(byte_counts, index)
        prefix = load_bytes(address, byte_count)
        store_word(view, 0, prefix << 32 | byte_count)
        if byte_count > _MAX_INLINE_BYTES:
            store_word(view, 1, offset << 32)
            memcpy(data + offset, address, byte_count)
            offset += byte_count
        else:
            store_word(view, 1, prefix >> 32 | load_bytes(address + 8, byte_count - 8) << 32)
        view += 16
        index += 1
    return 1


def load_bytes(address: int, byte_count: int) -> int:
    """Return the first 8 of `byte_count` bytes, padded with zeros."""
    if byte_count <= 0:
        return 0
    if byte_count >= 8:
        return load_word(address, 0)
    if address & 4095 <= 4088:  # The word is within one page.
        return load_word(address, 0) & (1 << 8 * byte_count) - 1
    word = 0
    while byte_count:
        byte_count -= 1
        word = word << 8 | load_byte(address, byte_count)
    return word


def release_array(array: int) -> None:
    free(load_word(array, _PRIVATE_DATA))
    store_word(array, _ARRAY_RELEASE, 0)


def release_schema(schema: int) -> None:
    store_word(schema, _SCHEMA_RELEASE, 0)
