"""Converts columns of text to other types. A value that does not convert exactly becomes null, and is described."""

import json
import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import chain
from typing import Any, Literal

import polars as pl

from tidegate.connectors.formats.temporal_text import parse_temporal_values
from tidegate.connectors.formats.type_inference import (
    DEFAULT_NULL_VALUES,
    GROUP_SEPARATORS,
    IDENTIFIER_PATTERN,
    MAX_SAFE_INTEGER,
    NUMBER_PATTERNS,
    is_number,
)
from tidegate.runtime.errors import truncate_repr
from tidegate.runtime.values.casts import create_null_series
from tidegate.runtime.values.dtypes import is_string_dtype
from tidegate.runtime.values.nested import build_lists, build_maps, build_structs

_BOOLEAN_LITERALS = {"true": True, "false": False}
_DECLARED_BOOLEAN_LITERALS = (
    _BOOLEAN_LITERALS | dict.fromkeys(("1", "t", "y", "yes"), True) | dict.fromkeys(("0", "f", "n", "no"), False)
)


def set_null(values: pl.Series, mask: pl.Series) -> pl.Series:
    return values.set(mask.fill_null(False), None) if mask.any() else values


def select_values(texts: pl.Series, dtype: pl.DataType, nulls: Sequence[str] | None) -> pl.Series:
    """Prepare `texts` for conversion to `dtype`: strip them, and replace those that denote null."""
    if is_string_dtype(dtype) or dtype == pl.Binary:
        return set_null(texts, texts.is_in(nulls)) if nulls else texts
    texts = texts.str.strip_chars()
    return set_null(texts, texts.is_in(["", *(DEFAULT_NULL_VALUES if nulls is None else nulls)]))


def convert_declared_values(
    texts: pl.Series, dtype: Any, decimal: str | None, bytes_encoding: Literal["hex", "base64"] = "hex"
) -> pl.Series:
    """Convert `texts` to the `dtype` that `types=` states. `decimal` is the decimal separator, if known."""
    if dtype == pl.Boolean:
        return _parse_booleans(texts, _DECLARED_BOOLEAN_LITERALS)
    if dtype.is_temporal():
        return parse_temporal_values(texts, dtype)
    if dtype.is_nested():
        return _parse_nested_values(texts, dtype)
    if dtype == pl.Binary:
        return texts.str.decode(bytes_encoding, strict=False)
    if not dtype.is_numeric():
        return texts.cast(dtype, strict=False)
    if isinstance(dtype, pl.Decimal):
        return _parse_decimals(_normalize_numbers(texts, decimal), dtype)
    if (values := _cast_plain_numbers(texts, dtype, decimal)) is not None:
        return values
    numbers = _normalize_numbers(texts, decimal)
    return (numbers.str.replace(r"\.0*$", "") if dtype.is_integer() else numbers).cast(dtype, strict=False)


def convert_inferred_values(
    texts: pl.Series, dtype: pl.DataType, decimal: str | None, allows_comma_groups: bool
) -> pl.Series:
    """Convert stripped `texts` to the inferred `dtype`. Integers widen to floats if no value is rounded."""
    if dtype == pl.Boolean:
        return _parse_booleans(texts, _BOOLEAN_LITERALS)
    texts = set_null(texts, texts.str.contains(IDENTIFIER_PATTERN))
    if dtype.is_float() and (texts.str.len_bytes() >= len(str(MAX_SAFE_INTEGER))).any():
        integers = texts.cast(pl.Int128, strict=False)
        texts = set_null(texts, integers.cast(dtype).cast(pl.Int128, strict=False) != integers)
    if (values := _cast_plain_numbers(texts, dtype, decimal)) is not None:
        return values
    if dtype.is_integer() and decimal == "." and not allows_comma_groups:
        texts = set_null(texts, texts.str.contains("^[^.]*,[^.]*$"))  # "101,102" may be a list.
    numbers = _normalize_numbers(texts, decimal)
    values, is_fraction = numbers.cast(dtype, strict=False), numbers.str.contains("(?i)[.en]")
    if dtype.is_float() or not is_fraction.any() or (values.abs() > MAX_SAFE_INTEGER).any():
        return values
    return set_null(numbers.cast(pl.Float64, strict=False), ~is_fraction & values.is_null())


def _parse_booleans(texts: pl.Series, literals: dict[str, bool]) -> pl.Series:
    return texts.str.to_lowercase().replace_strict(literals, default=None, return_dtype=pl.Boolean)


def _cast_plain_numbers(texts: pl.Series, dtype: pl.DataType, decimal: str | None) -> pl.Series | None:
    """Return None unless all `texts` are in Python syntax."""
    if decimal != "." and not dtype.is_integer():
        return None
    values = texts.cast(dtype, strict=False)
    return values if values.null_count() == texts.null_count() else None


def _normalize_numbers(texts: pl.Series, decimal: str | None) -> pl.Series:
    """Normalize numbers to Python syntax. If `decimal` is None, those with "." or "," become null."""
    is_valid = texts.str.contains(f"^(?:{NUMBER_PATTERNS[decimal or '.']})$")
    if decimal is None:
        is_valid &= ~texts.str.contains("[.,]")
    digits = set_null(texts, ~is_valid).str.replace_all(f"[{GROUP_SEPARATORS[decimal or '.']}]", "")
    return digits.str.replace_many([",", "\u2212"], [".", "-"])


def _parse_decimals(numbers: pl.Series, dtype: pl.Decimal) -> pl.Series:
    """Polars would round the digits beyond the scale."""
    if len(rows := numbers.str.contains("[eE].{1,3}$").arg_true()):
        numbers = numbers.scatter(rows, [f"{Decimal(number):f}" for number in numbers.gather(rows)])
    return set_null(numbers, numbers.str.contains(rf"[eE]|\.[0-9]{{{dtype.scale}}}0*[1-9]")).cast(dtype, strict=False)


def _parse_nested_values(texts: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Parse JSON texts, and bisect them to find those that do not match `dtype`."""
    try:
        values = [None if text is None else json.loads(text, parse_int=str, parse_float=str) for text in texts]
        return _build_nested_series(texts.name, values, dtype)
    except ValueError, RecursionError:
        if len(texts) == 1:
            return create_null_series(texts.name, dtype, 1)
    middle = len(texts) // 2
    return _parse_nested_values(texts[:middle], dtype).append(_parse_nested_values(texts[middle:], dtype))


def _build_nested_series(name: str, values: list[Any], dtype: Any) -> pl.Series:
    """Convert JSON values whose numbers are still text. Raise `ValueError` if any does not match `dtype`."""
    present = [value for value in values if value is not None]
    container_type = dict if isinstance(dtype, pl.Struct | pl.Map) else list if dtype.is_nested() else None
    if not all(
        type(value) is container_type if container_type else isinstance(value, str | bool | float) for value in present
    ):
        raise ValueError(name)
    if container_type is None:
        texts = pl.Series(
            name, [value if value is None or type(value) is str else json.dumps(value) for value in values], pl.String
        )
        if (leaves := convert_declared_values(texts, dtype, ".", "base64")).count() < len(present):
            raise ValueError(name)
        return leaves
    if isinstance(dtype, pl.Struct):
        schema = dtype.to_schema()
        if any(value.keys() - schema.keys() for value in present):
            raise ValueError(name)
        fields = [_build_nested_series(key, [(v or {}).get(key) for v in values], t) for key, t in schema.items()]
        return build_structs(name, fields, pl.Series([value is not None for value in values], dtype=pl.Boolean))
    lengths = pl.Series([None if value is None else len(value) for value in values], dtype=pl.Int64)
    if isinstance(dtype, pl.Map):
        entries = [{"key": key, "value": item} for value in present for key, item in value.items()]
        entry_dtype = pl.Struct({"key": dtype.key, "value": dtype.value})
        return build_maps(_build_nested_series(name, entries, entry_dtype), lengths)
    if isinstance(dtype, pl.Array) and (lengths != dtype.size).any():
        raise ValueError(name)
    return build_lists(_build_nested_series(name, list(chain(*present)), dtype.inner), lengths).cast(dtype)


def describe_mismatches(texts: pl.Series, values: pl.Series, decimal: str | None, is_declared: bool) -> dict[int, str]:
    """Return an error message for each row of `texts` that became null in `values`."""
    if values.null_count() == texts.null_count():
        return {}
    rows = (values.is_null() & texts.is_not_null()).arg_true()
    return {row: _describe_mismatch(texts.name, texts[row], values.dtype, decimal, is_declared) for row in rows}


def _describe_mismatch(name: str, text: str, dtype: pl.DataType, decimal: str | None, is_declared: bool) -> str:
    prefix, string_hint = f"The column {name!r} contains {truncate_repr(text)}", f'pass types={{"{name}": str}}'
    if dtype.is_numeric() and is_number(text):
        if re.match(IDENTIFIER_PATTERN, text) and not is_declared:
            lost = "plus sign" if text.startswith("+") else "leading zeros"
            return f"{prefix}, which would lose its {lost} as a number. For text, {string_hint}; for a number, int."
        fits_decimal = decimal and re.fullmatch(NUMBER_PATTERNS[decimal], text) and (is_declared or decimal in text)
        if re.search("[.,]", text) and not fits_decimal:
            return (
                f'{prefix}, whose decimal separator is ambiguous. Pass decimal="." or decimal=",". '
                f"For text, {string_hint}."
            )
        if not is_declared:
            return (
                f"{prefix}, and no numeric type represents all its values exactly. To keep the digits, {string_hint}."
            )
    expected = "a number" if dtype.is_float() or (dtype.is_numeric() and not is_declared) else f"of the type {dtype}"
    return f"{prefix}, which is not {expected}. If it denotes null, list it in nulls=. For text, {string_hint}."
