"""`str`, its methods, and formatting."""

import re
from collections.abc import Iterator
from enum import Enum
from typing import Any

from tidegate.compiler.frontend.intrinsics import (
    apply_float_intrinsic,
    call_at_compile_time,
    call_native,
    call_python,
    call_without_handlers,
    has_type,
    is_constant,
    mark_pure,
    raise_exception,
    require_type,
)
from tidegate.compiler.frontend.stdlib.iteration import is_any_true, resolve_bound
from tidegate.compiler.frontend.values import LibraryObject
from tidegate.compiler.shapes import BOOL, INT, STR


def convert_to_str(value: Any = "", /) -> Any:
    if type(value) is str:
        return value
    if has_type(value, Enum):
        return call_without_handlers(call_at_compile_time, _format_member, value, None)
    return call_native("format_integer", STR, value) if type(value) is int else call_python(str, STR, value)


def format_value(value: Any, specification: str = "", /) -> Any:
    if type(specification) is str and not specification and (type(value) is str or type(value) is int):
        return convert_to_str(value)
    if has_type(value, Enum):
        return call_without_handlers(call_at_compile_time, _format_member, value, specification)
    if is_constant(specification) and type(specification) is str:
        kind, size = call_at_compile_time(_parse_specification, specification)
        if kind == "d" and type(value) is int and value >= 0:
            return _pad_with_zeros(str(value), size)
        if kind == "f" and type(value) is float and 0 < abs(value) < 1e14:
            scaled = abs(value) * float(10**size)
            nearest = apply_float_intrinsic("llvm.roundeven", scaled)
            if scaled < 1e15 and abs(scaled - nearest) != 0.5:  # As in `round_number`.
                digits = _pad_with_zeros(str(int(nearest)), size + 1)
                point = _count_bytes(digits) - size
                text = _slice_bytes(digits, 0, point) + "." + _slice_bytes(digits, point, 0xFFFF)
                return "-" + text if value < 0 else text
    return call_python(format, STR, value, specification)


def _format_member(member: Enum, specification: str | None) -> str:
    """It raises, which abandons the record, if user code would run."""
    methods = (getattr(type(member), name) for name in ("__str__", "__repr__", "__format__"))
    assert all(getattr(method, "__module__", "enum") == "enum" for method in methods)
    return str(member) if specification is None else format(member, specification)


def _parse_specification(specification: str) -> tuple[str, int]:
    """Return ("d", the width) for zero padding, ("f", the precision) for fixed-point notation, or ("", 0)."""
    match = re.fullmatch(r"0([1-9]|1[0-9])d?|\.([1-9])f", specification)
    return ("", 0) if not match else ("d", int(match[1])) if match[1] else ("f", int(match[2]))


def _pad_with_zeros(digits: str, width: int) -> Any:
    return digits if _count_bytes(digits) >= width else _slice_bytes("0" * width, _count_bytes(digits), width) + digits


def contains_substring(text: str, part: Any, /) -> Any:
    return call_native("find_bytes", INT, text, require_type("in", part, str)) >= 0


def has_prefix(text: str, prefix: Any, /, *bounds: Any) -> Any:
    if type(prefix) is str and not bounds:
        return _slice_bytes(text, 0, _count_bytes(prefix)) == prefix
    return call_python(str.startswith, BOOL, text, prefix, *bounds)


def slice_string(text: str, start: Any, stop: Any, step: Any) -> Any:
    length = len(text)
    if step is not None or length != _count_bytes(text):
        return call_python(_slice_in_python, STR, text, start, stop, step)
    return _slice_bytes(
        text,
        0 if start is None else resolve_bound(start, length),
        length if stop is None else resolve_bound(stop, length),
    )


def _slice_in_python(text: str, start: Any, stop: Any, step: Any) -> str:
    return text[start:stop:step]


def index_string(text: str, index: Any, /) -> Any:
    if not -len(text) <= require_type("an index", index, int, bool) < len(text):
        raise_exception(IndexError)
    return slice_string(text, index, None if index == -1 else index + 1, None)


def iter_characters(text: str, /) -> Iterator[str]:
    while text:
        byte_count = call_native("get_first_character_size", INT, text)
        yield _slice_bytes(text, 0, byte_count)
        text = _slice_bytes(text, byte_count, 0xFFFF)


def _count_bytes(text: str) -> Any:
    return call_native("get_byte_count", INT, text)


def _slice_bytes(text: str, start: int, stop: int) -> Any:
    return call_native("slice_bytes", STR, text, start, stop)


def partition_string(text: str, separator: Any, /) -> tuple[str, str, str]:
    if not require_type("partition", separator, str):
        raise ValueError
    if (offset := call_native("find_bytes", INT, text, separator)) < 0:
        return text, "", ""
    return _slice_bytes(text, 0, offset), separator, _slice_bytes(text, offset + _count_bytes(separator), 0xFFFF)


def call_and_index(function: Any, index: int, *arguments: Any) -> Any:
    return function(*arguments)[index]


def _call_and_count(function: Any, *arguments: Any) -> int:
    return len(function(*arguments))


class DeferredList(LibraryObject):
    """The list of strings that a pure function returns. Reading an item repeats the call in CPython."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._function, self._arguments = mark_pure(function), arguments
        self._length = call_python(_call_and_count, INT, self._function, *arguments)

    def __len__(self) -> int:
        return self._length  # type: ignore[no-any-return]

    def __getitem__(self, index: int) -> Any:
        return call_python(call_and_index, STR, self._function, require_type("an index", index, int), *self._arguments)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(self._length))


def _slice_list(function: Any, start: Any, stop: Any, step: Any, *arguments: Any) -> Any:
    return function(*arguments)[start:stop:step]


def slice_string_list(items: Any, start: Any, stop: Any, step: Any) -> Any:
    return DeferredList(_slice_list, items._function, start, stop, step, *items._arguments)


def _join_list(separator: str, function: Any, *arguments: Any) -> str:
    return separator.join(function(*arguments))


def join_strings(separator: str, items: Any, /) -> Any:
    if has_type(items, DeferredList):
        return call_python(_join_list, STR, separator, items._function, *items._arguments)
    text, is_first = "", True
    for item in items:
        text, is_first = (text if is_first else text + separator) + require_type("join", item, str), False
    return text


def _normalize_whitespace(text: str) -> str:
    return " ".join(text.split())


class SplitResult(DeferredList):
    """The list that `str.split` returns. Its items are computed natively."""

    def __init__(self, text: str, /, sep: Any = None, maxsplit: int = -1) -> None:
        self._function, self._arguments = mark_pure(str.split), (text, sep, maxsplit)
        if sep is None:
            text = call_python(_normalize_whitespace, STR, text)
        elif not require_type("split", sep, str):
            raise ValueError
        self._text, self._separator = text, " " if sep is None else sep
        count = call_native("count_occurrences", INT, text, self._separator)
        is_limited = 0 <= require_type("split", maxsplit, int) < count
        self._length = 0 if sep is None and not text else (maxsplit if is_limited else count) + 1

    def __getitem__(self, index: int) -> str:
        if not -self._length <= require_type("an index in a split", index, int, bool) < self._length:
            raise_exception(IndexError)
        position = index + self._length if index < 0 else index
        rest: str = call_native("skip_fields", STR, self._text, self._separator, position)
        return rest if position == self._length - 1 else partition_string(rest, self._separator)[0]

    def __iter__(self) -> Iterator[str]:
        rest, remaining_count = self._text, self._length
        while remaining_count:
            field, _, next_rest = partition_string(rest, self._separator)
            yield rest if remaining_count == 1 else field
            rest, remaining_count = next_rest, remaining_count - 1

    def __contains__(self, item: Any) -> bool:
        return is_any_true(field == item for field in self)


IMPLEMENTATIONS: dict[Any, Any] = {
    str: convert_to_str,
    format: format_value,
    str.__contains__: contains_substring,
    str.__getitem__: index_string,
    str.__iter__: iter_characters,
    str.startswith: has_prefix,
    str.partition: partition_string,
    str.split: lambda text, /, sep=None, maxsplit=-1: (
        DeferredList(str.split, text, sep, maxsplit)
        if sep is None and maxsplit != -1
        else SplitResult(text, sep, maxsplit)
    ),
    str.rsplit: lambda text, /, sep=None, maxsplit=-1: DeferredList(str.rsplit, text, sep, maxsplit),
    str.splitlines: lambda text, /: DeferredList(str.splitlines, text),
    str.rpartition: lambda text, sep, /: tuple(
        call_python(call_and_index, STR, mark_pure(str.rpartition), n, text, sep) for n in range(3)
    ),
    str.join: join_strings,
}
