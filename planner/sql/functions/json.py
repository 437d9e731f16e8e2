"""JSON functions. A path is `$` followed by member names, array indices and wildcards."""

import re
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

import msgspec
import polars as pl

from tidegate.planner.sql.errors import SqlError
from tidegate.planner.sql.functions.registry import (
    ANY,
    BOOLEAN,
    TEXT,
    call_function,
    define_expression,
    define_function,
    define_macro,
)
from tidegate.planner.sql.values import Function, Value, build_constant
from tidegate.runtime.json_values import to_json_value
from tidegate.runtime.scalar_calls import call_python, map_distinct_texts, map_rows

_STEP = re.compile(r"""\.([^.\[\]*\s]+)|\.?\[(\d+)\]|\.?\['([^']*)'\]|\.?\["([^"]*)"\]|\.\*|\[\*\]""")
_DECODER = msgspec.json.Decoder(float_hook=Decimal)  # A number keeps its digits.
_ENCODER = msgspec.json.Encoder(decimal_format="number")
_STRING = pl.String()
_KINDS = {"VALUE": object, "OBJECT": dict, "ARRAY": list, "SCALAR": str | int | Decimal | None}


class _Path(NamedTuple):
    steps: list[Any]  # None is a wildcard.
    is_lax: bool = False  # A missing value is then EMPTY, and not an ERROR.

    def find_value(self, text: str) -> Any:
        """Return the value, or the exception that makes it an ERROR. With a wildcard, it is a list of all matches."""
        try:
            value = _DECODER.decode(text)
        except msgspec.DecodeError, RecursionError:
            return ValueError()
        matches = [value]
        for step in self.steps:
            matches = [child for parent in matches for child in _list_children(parent, step)]
        return matches if None in self.steps else matches[0] if matches else self.get_mismatch()

    def get_mismatch(self) -> LookupError | None:
        return None if self.is_lax else LookupError()


def _list_children(parent: Any, step: Any) -> list[Any]:
    if isinstance(parent, dict):
        return [parent[step]] if step in parent else list(parent.values()) if step is None else []
    if isinstance(parent, list) and not isinstance(step, str):
        return parent if step is None else parent[step : step + 1]
    return []


def _parse_path(path: Value) -> _Path:
    text = path.get_constant("The JSON path")
    if not (match := re.fullmatch(rf"\s*(?:(lax)\s+|strict\s+)?\$((?:{_STEP.pattern})*)\s*", text)):
        raise SqlError(f"The JSON path {text!r} is not supported. Use names, indices and *, as in '$.items[0].id'.")
    steps = [int(step[2]) if step[2] else step.lastindex and step[step.lastindex] for step in _STEP.finditer(match[2])]
    return _Path(steps, bool(match[1]))


def _map_documents(document: Value, function: Callable[[str], Any], dtype: pl.DataType) -> pl.Expr:
    def map_texts(texts: pl.Series) -> pl.Series:
        return map_rows(lambda text: None if text is None else function(text), dtype, texts.to_frame())

    return map_distinct_texts(document.expression, map_texts, dtype)


def _encode_json(value: Any) -> str:
    return _ENCODER.encode(value).decode()


def _find_scalar(path: _Path, text: str) -> Any:
    value = path.find_value(text)
    return path.get_mismatch() if isinstance(value, list | dict) else value


def _find_container(path: _Path, wrapper: str, text: str) -> Any:
    value = path.find_value(text)
    if value is None or isinstance(value, Exception):
        return value
    if wrapper == "UNCONDITIONAL" or (wrapper == "CONDITIONAL" and not isinstance(value, list)):
        return [value]
    return value if isinstance(value, list | dict) else path.get_mismatch()


def _format_result(value: Any) -> str | None:
    if value is None or isinstance(value, Exception):
        return None
    return value if isinstance(value, str) else _encode_json(value)


def _create_finder(path: Value, wrapper: Value | None) -> Callable[[str], Any]:
    """JSON_QUERY has a `wrapper`, and JSON_VALUE has none."""
    if wrapper is None:
        return partial(_find_scalar, _parse_path(path))
    return partial(_find_container, _parse_path(path), wrapper.constant)


@define_function("JSON TEXT", TEXT, TEXT, TEXT, optional=1)
def _query_text(document: Value, path: Value, wrapper: Value | None = None) -> pl.Expr:
    find_value = _create_finder(path, wrapper)
    return _map_documents(document, lambda text: _format_result(find_value(text)), _STRING)


@define_function("JSON ERROR", TEXT, TEXT, TEXT, optional=1)
def _detect_error(document: Value, path: Value, wrapper: Value | None = None) -> pl.Expr:
    find_value = _create_finder(path, wrapper)
    return _map_documents(document, lambda text: isinstance(find_value(text), Exception), pl.Boolean())


@define_function("JSON ELEMENTS", TEXT)
def _split_array(document: Value) -> pl.Expr:
    def list_elements(text: str) -> list[str | None] | None:
        return list(map(_format_result, value)) if isinstance(value := _Path([]).find_value(text), list) else None

    return _map_documents(document, list_elements, pl.List(_STRING))


@define_function("JSON_EXISTS", TEXT, TEXT, BOOLEAN)
def _test_path(document: Value, path: Value, result_on_error: Value) -> pl.Expr:
    find_value, default = _parse_path(path).find_value, result_on_error.constant

    def has_value(text: str) -> Any:
        return default if isinstance(value := find_value(text), Exception) else value is not None

    return _map_documents(document, has_value, pl.Boolean())


@define_function("IS JSON", TEXT, TEXT)
def _validate_json(document: Value, kind: Value) -> pl.Expr:
    value_type: Any = _KINDS[kind.constant]

    def is_valid(text: str) -> bool:
        return isinstance(value := _Path([]).find_value(text), value_type) and not isinstance(value, Exception)

    return _map_documents(document, is_valid, pl.Boolean()).fill_null(False)


def _unquote_text(text: str) -> str:
    return value if isinstance(value := _Path([]).find_value(text), str) else text


define_expression("JSON_QUOTE", lambda text: call_python(_encode_json, [text], _STRING), TEXT)
define_expression("JSON_UNQUOTE", lambda text: call_python(_unquote_text, [text], _STRING), TEXT)


@define_function("JSON_STRING", ANY, result_type=_STRING)
def _serialize_value(value: Value) -> pl.Expr:
    if value.dtype.is_decimal() or value.dtype.is_integer():
        return value.expression.cast(pl.String)
    return call_python(lambda item: _encode_json(to_json_value(item)), [value.expression], _STRING)


def serialize_member(value: Value, *, keeps_nulls: bool) -> Value:
    """Return the JSON text of `value`. That of a nested constructor is not quoted again."""
    text = value if value.operator == _ENCLOSE.name else call_function("JSON_STRING", value)
    return call_function("COALESCE", text, build_constant("null")) if keeps_nulls else text


def serialize_pair(key: Value, value: Value, *, keeps_nulls: bool) -> Value:
    name = call_function("JSON_QUOTE", TEXT.coerce_value(key, "A JSON key"))
    return call_function("CONCAT", name, build_constant(":"), serialize_member(value, keeps_nulls=keeps_nulls))


def enclose_members(brackets: str, *members: Value) -> Value:
    """Join the `members` that are not NULL with commas."""
    return _ENCLOSE(build_constant(brackets), *members)


def _build_enclosed(brackets: Value, *members: Value) -> pl.Expr:
    texts = [member.expression for member in members] or [pl.lit("")]
    body = pl.concat_str(texts, separator=",", ignore_nulls=True)
    return pl.concat_str(pl.lit(brackets.constant[0]), body, pl.lit(brackets.constant[1]))


_ENCLOSE = Function("JSON CONSTRUCTOR", _build_enclosed, result_type=_STRING, is_foldable=False)


@define_macro("JSON_ARRAY", BOOLEAN, ANY, optional=1, is_variadic=True)
def _build_array(keeps_nulls: Value, *elements: Value) -> Value:
    return enclose_members("[]", *(serialize_member(each, keeps_nulls=keeps_nulls.constant) for each in elements))


@define_macro("JSON_OBJECT", BOOLEAN, ANY, optional=1, is_variadic=True)
def _build_object(keeps_nulls: Value, *operands: Value) -> Value:
    """As in Flink, members are sorted by key."""
    members = {key.get_constant("A JSON key"): (key, value) for key, value in zip(operands[::2], operands[1::2])}
    pairs = (members[name] for name in sorted(members, key=str))
    return enclose_members("{}", *(serialize_pair(*pair, keeps_nulls=keeps_nulls.constant) for pair in pairs))
