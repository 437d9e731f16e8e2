"""Reversibly escapes text that a spreadsheet would evaluate as a formula."""

import re

import polars as pl

# Leading apostrophes are included so that "'=1" is escaped too, and stays distinct from the escaped "=1".
_FORMULA = r"'*[=+\-@\t\r\n\uff1d\uff0b\uff0d\uff20](?s:.)"  # The last four are full-width forms of the first four.
_SIGNED_NUMBER = r"^[+-][0-9.,]+(?:[eE][+-]?[0-9]+)?%?$"


def escape_formulas(values: pl.Series) -> pl.Series:
    """Prefix an apostrophe to each formula.

    >>> escape_formulas(pl.Series(["=1+1", "'=1", "-5", "-5+A1", "-", None])).to_list()
    ["'=1+1", "''=1", '-5', "'-5+A1", '-', None]
    """
    is_formula = values.str.contains(f"^{_FORMULA}")
    if not is_formula.any():
        return values
    return ("'" + values).zip_with(is_formula & ~values.str.contains(_SIGNED_NUMBER), values).alias(values.name)


def unescape_formulas(values: pl.Series) -> pl.Series:
    return values.str.replace(f"^'({_FORMULA})", "${1}") if values.str.starts_with("'").any() else values


def unescape_formula(value: str) -> str:
    return re.sub(f"^'(?={_FORMULA})", "", value)
