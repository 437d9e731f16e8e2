"""Parses dates, times and durations from text, at the precision of their declared type."""

import polars as pl

from tidegate.runtime.errors import DataError
from tidegate.runtime.time.datetime_parsing import parse_datetimes

_NANOSECONDS_BY_UNIT = {"ms": 10**6, "us": 10**3, "ns": 1}
_ISO_DURATION = r"^(-)?P(?:(\d+)D)?(?:T(?:(\d+)H)?(?:(\d+)M)?(?:(\d+)(?:\.(\d{1,9}))?S)?)?$"


def parse_temporal_values(texts: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Return null for a value that is invalid, or is more precise than `dtype`. A date ignores a time of day."""
    if dtype == pl.Time:
        return texts.str.replace(r"^\d\d?:\d\d$", "${0}:00").str.to_time("%H:%M:%S%.f", strict=False)
    if isinstance(dtype, pl.Duration):
        return _cast_nanoseconds(texts.name, _parse_durations(texts), dtype)
    if not isinstance(dtype, pl.Datetime):  # Drop the UTC offset, to keep the local date.
        texts = texts.str.replace(r"(:\d\d(?:[.,]\d+)?) ?[-+]\d\d(?::?\d\d)?$", "${1}")
        return _parse_microseconds(texts, None).cast(pl.Datetime("us")).cast(dtype)
    microseconds = _parse_microseconds(texts, dtype.time_zone)
    may_have_nanoseconds = texts.str.contains(r"[.,][0-9]{7}").any()
    if dtype.time_unit == "us" and not may_have_nanoseconds:
        return microseconds.cast(dtype)
    remainders = _parse_fraction(pl.lit(texts).str.extract(r"[.,][0-9]{6}([0-9]{1,3})"), 3)
    return _cast_nanoseconds(texts.name, pl.lit(microseconds).cast(pl.Int128) * 1000 + remainders, dtype)


def _parse_microseconds(texts: pl.Series, time_zone: str | None) -> pl.Series:
    try:
        return parse_datetimes(texts, time_zone)[0].alias(texts.name)
    except DataError as error:
        raise DataError(f"{error} That option belongs to job.read, so remove {texts.name!r} from types=.") from None


def _parse_durations(texts: pl.Series) -> pl.Expr:
    """Parse ISO 8601 durations to nanoseconds."""
    sign, *counts, fraction = map(pl.lit, texts.str.extract_groups(_ISO_DURATION).struct.unnest())
    total = _parse_fraction(fraction, 9)
    for count, seconds in zip(counts, (86_400, 3600, 60, 1)):
        total += count.fill_null("0").cast(pl.Int64, strict=False).cast(pl.Int128) * (seconds * 10**9)
    return pl.when(texts.str.contains(_ISO_DURATION)).then(total * pl.when(sign.is_null()).then(1).otherwise(-1))


def _parse_fraction(digits: pl.Expr, digit_count: int) -> pl.Expr:
    return digits.fill_null("").str.pad_end(digit_count, "0").cast(pl.Int128)


def _cast_nanoseconds(name: str, nanoseconds: pl.Expr, dtype: pl.Datetime | pl.Duration) -> pl.Series:
    divisor = _NANOSECONDS_BY_UNIT[dtype.time_unit]
    counts = pl.when(nanoseconds % divisor == 0).then(nanoseconds // divisor).cast(pl.Int64, strict=False)
    return pl.select(counts.cast(dtype).alias(name)).to_series()
