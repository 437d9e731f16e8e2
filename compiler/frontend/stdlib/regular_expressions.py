"""Searches with `re`. CPython searches once, and returns all groups in one string."""

import re
from functools import partial
from typing import Any

from tidegate.compiler.frontend.intrinsics import (
    call_at_compile_time,
    call_native,
    call_python,
    is_constant,
    reject_code,
    require_type,
)
from tidegate.compiler.frontend.stdlib.strings import DeferredList, partition_string
from tidegate.compiler.frontend.values import LibraryObject
from tidegate.compiler.shapes import STR

_TERMINATOR, _UNMATCHED = "\0", "\1"  # A match in a text with one of them abandons the record.


class PatternMatch(LibraryObject):
    def __init__(self, pattern: re.Pattern[str], encoded_groups: str) -> None:
        self._pattern, self._encoded_groups = pattern, encoded_groups

    def group(self, *keys: Any) -> Any:
        return tuple([self[key] for key in keys]) if len(keys) > 1 else self[keys[0] if keys else 0]

    def groups(self, default: Any = None) -> tuple[Any, ...]:
        return tuple([self._get_group(index + 1, default) for index in range(self._pattern.groups)])

    def groupdict(self, default: Any = None) -> dict[str, Any]:
        named_indices = call_at_compile_time(_list_named_groups, self._pattern)
        return {name: self._get_group(index, default) for name, index in named_indices}

    def __getitem__(self, key: Any) -> Any:
        is_name = type(require_type("a group", key, int, str)) is str
        index = call_at_compile_time(_find_group_index, self._pattern, key) if is_name else key
        assert 0 <= index <= self._pattern.groups
        return self._get_group(index, None)

    def _get_group(self, index: int, default: Any) -> Any:
        rest = call_native("skip_fields", STR, self._encoded_groups, _TERMINATOR, index)
        return default if (text := partition_string(rest, _TERMINATOR)[0]) == _UNMATCHED else text


def _list_named_groups(pattern: re.Pattern[str]) -> tuple[tuple[str, int], ...]:
    return tuple(pattern.groupindex.items())


def _find_group_index(pattern: re.Pattern[str], name: str) -> int:
    return pattern.groupindex.get(name, -1)


def _encode_groups(search: Any, text: str) -> str | None:
    if (match := search(text)) is None:
        return ""
    if _TERMINATOR in text or _UNMATCHED in text:
        return None
    return _TERMINATOR.join((match[0], *match.groups(_UNMATCHED), ""))


def _bind_search(pattern: re.Pattern[str], method_name: str) -> Any:
    return partial(_encode_groups, getattr(pattern, method_name))


def search_text(method_name: str, pattern: Any, string: Any, flags: Any = 0) -> Any:
    if not (is_constant(pattern) and is_constant(flags)):
        reject_code("a regular expression is not a constant")
    compiled = call_at_compile_time(re.compile, pattern, flags)
    encoded_groups = call_python(call_at_compile_time(_bind_search, compiled, method_name), STR, string)
    return PatternMatch(compiled, encoded_groups) if encoded_groups else None


def _search_with_pattern(method_name: str, pattern: Any, string: Any) -> Any:
    return search_text(method_name, pattern, string)


IMPLEMENTATIONS: dict[Any, Any] = {
    **{getattr(re, name): partial(search_text, name) for name in ("match", "search", "fullmatch")},
    **{getattr(re.Pattern, name): partial(_search_with_pattern, name) for name in ("match", "search", "fullmatch")},
    re.compile: lambda pattern, flags=0: call_at_compile_time(re.compile, pattern, flags),
    re.findall: lambda pattern, text, /: DeferredList(re.findall, pattern, text),
    re.Pattern.findall: lambda pattern, text, /: DeferredList(re.findall, pattern, text),
    re.split: lambda pattern, text, /: DeferredList(re.split, pattern, text),
    re.Pattern.split: lambda pattern, text, /: DeferredList(re.split, pattern, text),
}
