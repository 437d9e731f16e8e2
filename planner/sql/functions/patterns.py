"""LIKE, SIMILAR TO and regular expressions."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import polars as pl

from tidegate.planner.sql.errors import SqlError
from tidegate.planner.sql.functions.logic import propagate_nulls
from tidegate.planner.sql.functions.registry import INTEGER, TEXT, define_function
from tidegate.planner.sql.values import Value
from tidegate.runtime.scalar_calls import call_python, map_distinct_texts

_STRING = pl.String()
_JAVA_CLASSES = {"d": "[0-9]", "D": "[^0-9]", "w": "[0-9A-Za-z_]", "W": "[^0-9A-Za-z_]"}  # Only ASCII, unlike Polars.


def _translate_wildcards(pattern: str, escape: str | None, special_characters: str = "") -> str:
    """Return a regular expression for a LIKE pattern. `special_characters` keep their meaning in it."""
    if escape is not None and len(escape) != 1:
        raise SqlError(f"ESCAPE takes one character, not {escape!r}.")
    parts, characters = [], iter(pattern)
    for character in characters:
        if character == escape:
            if (escaped := next(characters, None)) is None:
                raise SqlError(f"The pattern {pattern!r} ends with its escape character.")
            parts.append(pl.escape_regex(escaped))
        elif character in special_characters:
            parts.append(character)
        else:
            parts.append({"%": ".*", "_": "."}.get(character) or pl.escape_regex(character))
    return f"(?s)^(?:{''.join(parts)})$"


@define_function("LIKE", TEXT, TEXT, TEXT, optional=1)
def _match_wildcards(text: Value, pattern: Value, escape: Value | None = None) -> pl.Expr:
    escape_character = escape.get_constant("The ESCAPE character") if escape else None
    if not isinstance(pattern.constant, str):
        regex = call_python(partial(_translate_wildcards, escape=escape_character), [pattern.expression], _STRING)
        return text.expression.str.contains(regex)
    if not escape and (match := re.fullmatch("(%?)([^%_]*)(%?)", pattern.constant)):
        match bool(match[1]), match[2], bool(match[3]):
            case True, literal, True:
                return text.expression.str.contains(literal, literal=True)
            case False, literal, True:
                return text.expression.str.starts_with(literal)
            case True, literal, False:
                return text.expression.str.ends_with(literal)
    return text.expression.str.contains(_translate_wildcards(pattern.constant, escape_character))


@define_function("SIMILAR TO", TEXT, TEXT, TEXT, optional=1)
def _match_similar(text: Value, pattern: Value, escape: Value | None = None) -> pl.Expr:
    escape_character = escape.get_constant("The ESCAPE character") if escape else None
    regex = _translate_wildcards(pattern.get_constant("The pattern"), escape_character, "|*+?{},()[]^-")
    return text.expression.str.contains(_validate_regex(regex))


def _validate_regex(regex: str) -> str:
    pl.Series([""]).str.contains(regex)  # An invalid expression would otherwise raise only on the first row.
    return regex


def _translate_for_polars(pattern: Value) -> str | None:
    """Return None if `pattern` is not a constant, or has a look-around or a back-reference."""
    if isinstance(pattern.constant, str):
        with suppress(pl.exceptions.ComputeError):
            return _validate_regex(re.sub(r"\\(.)", lambda m: _JAVA_CLASSES.get(m[1], m[0]), pattern.constant))
    return None


@lru_cache
def _compile_for_python(java_regex: str) -> re.Pattern[str]:
    return re.compile(re.sub(r"(?<!\\)\(\?<(?=\w)", "(?P<", java_regex), re.ASCII)


def _call_python_regex(function: Callable[..., Any], dtype: pl.DataType, pattern: Value, *others: Value) -> pl.Expr:
    """Return `function(compiled pattern, *others)`. As in Flink, an invalid pattern in a column gives NULL."""

    def call_on_row(java_regex: str, *arguments: Any) -> Any:
        try:
            return function(_compile_for_python(java_regex), *arguments)
        except re.PatternError, IndexError:
            return None

    if isinstance(pattern.constant, str):
        try:
            _compile_for_python(pattern.constant)
        except re.PatternError as error:
            raise SqlError(f"The regular expression {pattern.text} is not valid: {error}.") from None
    return call_python(call_on_row, [value.expression for value in (pattern, *others)], dtype)


@define_function("REGEXP", TEXT, TEXT)
def _search_regex(text: Value, pattern: Value) -> pl.Expr:
    if (regex := _translate_for_polars(pattern)) is None:
        return _call_python_regex(lambda regex, text: bool(regex.search(text)), pl.Boolean(), pattern, text)
    return text.expression.str.contains(regex)


@define_function("REGEXP_COUNT", TEXT, TEXT)
def _count_matches(text: Value, pattern: Value) -> pl.Expr:
    if (regex := _translate_for_polars(pattern)) is None:
        return _call_python_regex(lambda regex, text: len(regex.findall(text)), pl.Int32(), pattern, text)
    return text.expression.str.count_matches(regex).cast(pl.Int32)


@define_function("REGEXP_INSTR", TEXT, TEXT)
def _find_match(text: Value, pattern: Value) -> pl.Expr:
    def find_position(regex: re.Pattern[str], text: str) -> int:
        return match.start() + 1 if (match := regex.search(text)) else 0

    return _call_python_regex(find_position, pl.Int32(), pattern, text)


@define_function("REGEXP_EXTRACT, REGEXP_SUBSTR", TEXT, TEXT, INTEGER, optional=1)
def _extract_group(text: Value, pattern: Value, group: Value | None = None) -> pl.Expr:
    index = _get_group_index(group, 0)
    if (regex := _translate_for_polars(pattern)) is None:
        return _call_python_regex(lambda regex, text: (m := regex.search(text)) and m[index], _STRING, pattern, text)
    return map_distinct_texts(text.expression, lambda texts: texts.str.extract(regex, index), _STRING)


@define_function("REGEXP_EXTRACT_ALL", TEXT, TEXT, INTEGER, optional=1)
def _extract_all_groups(text: Value, pattern: Value, group: Value | None = None) -> pl.Expr:
    index = _get_group_index(group, 1)
    if (regex := _translate_for_polars(pattern)) is None or re.search(r"\\[bB]", regex):  # \b depends on the context.
        return _call_python_regex(
            lambda regex, text: [match[index] for match in regex.finditer(text)], pl.List(_STRING), pattern, text
        )
    return text.expression.str.extract_all(regex).list.eval(pl.element().str.extract(regex, index))


def _get_group_index(group: Value | None, default: int) -> int:
    if (index := group.get_constant("The group index") if group else default) < 0:
        raise SqlError(f"The group index must not be negative, but is {index}.")
    return int(index)


@define_function("REGEXP_REPLACE", TEXT, TEXT, TEXT)
def _replace_matches(text: Value, pattern: Value, replacement: Value) -> pl.Expr:
    """As in Flink, the replacement is literal text, so `$1` is not a group reference."""
    if (regex := _translate_for_polars(pattern)) is None:
        return _call_python_regex(
            lambda regex, text, new: regex.sub(lambda _: new, text), _STRING, pattern, text, replacement
        )
    if isinstance(replacement.constant, str):
        constant = replacement.constant.replace("$", "$$")
        return map_distinct_texts(text.expression, lambda texts: texts.str.replace_all(regex, constant), _STRING)
    escaped = replacement.expression.str.replace_all("$", "$$", literal=True)
    return propagate_nulls([escaped], text.expression.str.replace_all(regex, escaped))
