"""Parses a column of texts with native code, if all of them have the plain spelling of its type."""

from typing import Any

import numpy as np
import polars as pl

from tidegate.compiler.backend import text_parsing
from tidegate.compiler.backend.jit import compile_native_function
from tidegate.compiler.backend.library import MAX_STRING_BYTES
from tidegate.compiler.columns import Words
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.memory import get_address, to_words

_KIND_BY_DTYPE = {
    pl.Int64(): text_parsing.INTEGER,
    pl.Float64(): text_parsing.FLOAT,
    pl.Boolean(): text_parsing.BOOLEAN,
    pl.Datetime("us"): text_parsing.LOCAL_DATETIME,
    pl.Datetime("us", "UTC"): text_parsing.ZONED_DATETIME,
}


def parse_plain_datetimes(texts: pl.Series, dtype: pl.Datetime) -> pl.Series | None:
    buffers: list[Any] = []
    try:
        return parse_plain_values(to_words(texts.fill_null(""), buffers), dtype)
    except UnsupportedCodeError:
        return None


def parse_plain_values(texts: Words, dtype: pl.DataType) -> pl.Series | None:
    """An empty text becomes null. `text_parsing.parse_texts` states where `texts` may point."""
    if (kind := _KIND_BY_DTYPE.get(dtype)) is None:
        return None
    words = np.empty(len(texts), np.int64)
    parse_texts = compile_native_function(text_parsing.parse_texts)
    if (empty_count := parse_texts(kind, get_address(texts), len(texts), get_address(words))) < 0:
        return None
    values = pl.Series(words.view(np.float64)) if dtype.is_float() else pl.Series(words).cast(dtype)
    return values.set(pl.Series(texts & MAX_STRING_BYTES == 0), None) if empty_count else values
