"""Parses date and time strings. Each value is parsed independently, so results do not depend on batch boundaries."""

import re

import polars as pl

from tidegate.compiler.warm_up import WarmUp
from tidegate.runtime.errors import DataError
from tidegate.runtime.udf_calls import extract_polars_message
from tidegate.runtime.zones import find_time_zone

_YEAR_1000 = -30_610_224_000_000_000  # In microseconds. %Y also accepts "26", as the year 26.
_ISO_DATE = r"[1-9][0-9]{3}-[0-9]{2}-[0-9]{2}"
_ISO_TIME = "[0-9]{2}:[0-9]{2}:[0-5][0-9]"
# Fast paths for ISO 8601: pattern to (format, has time zone). `_parse_with_pattern` gives the same results.
_ISO_FAST_PATHS = {
    f"^{_ISO_DATE}{between}{_ISO_TIME}{fraction}{zone}$": (f"%Y-%m-%d{between}%H:%M:%S{dot}{offset}", bool(zone))
    for between in "T "
    for fraction, dot in (("", ""), (r"\.[0-9]{1,9}", "%.f"))
    for zone, offset in (("Z", "Z"), ("", ""), ("[+-][01][0-9]:[0-5][0-9]", "%:z"))
}
_NATIVE_PARSER_WARM_UP = WarmUp(300_000)  # In values.

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:length]: n for n, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, 9)}
# UTC offsets in minutes. Ambiguous abbreviations, such as CST, IST and BST, are omitted.
_ZONES = dict.fromkeys(("z", "ut", "utc", "gmt"), 0) | {"cet": 60, "cest": 120, "est": -300, "edt": -240}
_ZONES |= {"cdt": -300, "mst": -420, "mdt": -360, "pst": -480, "pdt": -420}

_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_DAY = r"(?<day>[0-9]{1,2})(?:st|nd|rd|th)?"
_TIME_OF_DAY = (
    r"(?<hour>[0-9]{1,2})(?::(?<minute>[0-9]{2})(?::(?<second>[0-9]{2})(?:[.,](?<fraction>[0-9]+))?)?)?"
    r" ?(?:(?<half>[ap])\.?m\.?)?"
)
_COMPACT_TIME_OF_DAY = (
    r"(?<hour>[0-9]{2})(?<minute>[0-9]{2})(?<second>[0-9]{2})?(?:[.,](?<fraction>[0-9]+))?(?<half>~)?"
)
_ZONE = r" ?(?<zone>[a-z]{1,4})? ?(?:(?<sign>[+-])(?<hours>[01]?[0-9])(?::?(?<minutes>[0-5][0-9]))?)?"
_ZONE_ANNOTATION = r"(?<annotation> ?\([a-z ]+\)| ?\[[a-z0-9_/+-]+\])?"
_TIME = rf"(?:(?:t|,? (?:at )?|[:_]){_TIME_OF_DAY}{_ZONE})?{_ZONE_ANNOTATION}"
_DATETIME_PATTERNS = (
    rf"(?<year>[0-9]{{4}})[-/.](?<month>[0-9]{{1,2}}|[a-z]{{3}})[-/.]{_DAY}{_TIME}",
    rf"{_DAY}\. ?(?<month>[0-9]{{1,2}})\. ?(?<year>[0-9]{{4}}){_TIME}",
    rf"{_DAY}\.?[-/ ]?(?<month>[a-z]{{3,9}})[.,]?[-/ ]?(?<year>[0-9]{{4}}|[0-9]{{2}}){_TIME}",
    rf"(?<month>[a-z]{{3,9}})\.?[- ]{_DAY},?[- ](?<year>[0-9]{{4}}){_TIME}",
    rf"(?<month>[a-z]{{3}}) {_DAY} {_TIME_OF_DAY}{_ZONE} (?<year>[0-9]{{4}})",
    rf"(?<year>[0-9]{{4}})(?<month>[0-9]{{2}})(?<day>[0-9]{{2}})t{_COMPACT_TIME_OF_DAY}{_ZONE}",
)
_DIRECTIVE_PATTERNS = {f"%{letter}": "[0-9]{1,2}" for letter in "ymdHIMS"}
_DIRECTIVE_PATTERNS |= {"%Y": "[0-9]{4}", "%j": "[0-9]{1,3}", "%T": "[0-9]+:[0-9]+:[0-9]{2}", "%z": "[+Z-][0-9:]*"}
_AMBIGUOUS = r"^\s*[0-9]{1,2}(?:[-/][0-9]{1,2}[-/][0-9]{4}|[-/.][0-9]{1,2}[-/.][0-9]{2})(?:$|[\sT,])"


def parse_datetimes(texts: pl.Series, tz: str | None, format: str | None = None) -> tuple[pl.Series, bool]:
    """Return microseconds since the epoch (null where parsing fails), and whether any value has a time zone.

    >>> texts = pl.Series(["1970-01-01 00:00:01", "Jan 1, 1970 1:00 AM +01:00", "soon"])
    >>> micros, has_zone = parse_datetimes(texts, None)
    >>> micros.to_list(), has_zone
    ([1000000, 0, None], True)
    """
    if format is not None:
        return _parse_with_format(texts, format, tz)
    micros, has_zone = pl.repeat(None, len(texts), dtype=pl.Int64, eager=True), False
    first = texts.drop_nulls().first()
    if pattern := next((pattern for pattern in _ISO_FAST_PATHS if re.match(pattern, str(first))), None):
        format, has_zone = _ISO_FAST_PATHS[pattern]
        micros = _parse_iso_texts(texts, pattern, format, has_zone)
        micros = micros if has_zone else convert_local_to_utc(micros, tz)
    if micros.null_count() == texts.null_count():
        return micros, has_zone
    distinct = texts.filter(micros.is_null()).drop_nulls().unique(maintain_order=True)  # Values often repeat.
    parsed, parsed_has_zone = _parse_with_any_pattern(distinct, tz)
    return micros.fill_null(texts.replace_strict(distinct, parsed, default=None)), has_zone or parsed_has_zone


def _parse_iso_texts(texts: pl.Series, pattern: str, format: str, has_zone: bool) -> pl.Series:
    """Return null for a text that does not match `pattern`, unless native code can parse all of them."""
    if _NATIVE_PARSER_WARM_UP.add_work(len(texts)):
        from tidegate.compiler.plain_values import parse_plain_datetimes

        if (values := parse_plain_datetimes(texts, pl.Datetime("us", "UTC" if has_zone else None))) is not None:
            return values.to_physical()
    matches = texts.str.contains(pattern)
    return _parse_to_micros(texts if matches.all() else texts.set(~matches.fill_null(False), None), format)


def _parse_with_any_pattern(texts: pl.Series, tz: str | None) -> tuple[pl.Series, bool]:
    micros, has_zone = pl.repeat(None, len(texts), dtype=pl.Int64, eager=True), False
    remaining_indices = texts.is_not_null().arg_true()
    for pattern in _DATETIME_PATTERNS:
        parsed, parsed_has_zone = _parse_with_pattern(texts.gather(remaining_indices), pattern, tz)
        micros, has_zone = micros.scatter(remaining_indices, parsed), has_zone or parsed_has_zone
        if (remaining_indices := remaining_indices.filter(parsed.is_null())).is_empty():
            return micros, has_zone
    unparsed = texts.gather(remaining_indices)
    if example := unparsed.filter(unparsed.str.contains(_AMBIGUOUS)).first():
        raise _build_ambiguous_date_error(str(example))
    return micros, has_zone


def convert_local_to_utc(micros: pl.Series, tz: str | None) -> pl.Series:
    """Convert local times in `tz` to UTC. Ambiguous and nonexistent times use the offset before the transition."""
    if tz is None:
        return micros

    def apply_time_zone(local: pl.Series) -> pl.Series:
        localized = local.cast(pl.Datetime("us")).dt.replace_time_zone(tz, ambiguous="earliest", non_existent="null")
        return localized.to_physical()

    instants = apply_time_zone(micros)
    if instants.null_count() == micros.null_count():
        return instants
    lookback_micros = 2 * 86_400_000_000
    return instants.fill_null(apply_time_zone(micros - lookback_micros) + lookback_micros)


def _parse_to_micros(texts: pl.Series, format: str) -> pl.Series:
    return texts.str.to_datetime(format, time_unit="us", strict=False, cache=False).to_physical()


def _parse_with_format(texts: pl.Series, format: str, tz: str | None) -> tuple[pl.Series, bool]:
    if "%Z" in format:
        raise DataError(f"time_format={format!r}: %Z is not supported. Write the zone name literally, and pass tz=.")
    texts, translated = _normalize_fraction(texts.str.strip_chars(), format)
    translated = translated.replace("%z", "%#z")  # Polars' %z rejects "Z".
    try:
        micros = _parse_to_micros(texts, translated)
    except pl.exceptions.PolarsError as error:
        raise DataError(f"time_format={format!r} cannot be used: {extract_polars_message(error)}") from None
    micros = micros.set((micros < _YEAR_1000).fill_null(False), None)
    has_zone = bool(re.search(r"%[:#]*z|%[+s]|Z$", format))
    return micros if has_zone else convert_local_to_utc(micros, tz), has_zone


def _normalize_fraction(texts: pl.Series, format: str) -> tuple[pl.Series, str]:
    """Rewrite `texts` and `format` to use Polars' "%.f", because its "%f" is a count of nanoseconds."""
    tokens = re.findall(r"%[-_0:#.]*[0-9]?.|.", format, re.DOTALL)
    if "%f" not in tokens:
        return texts, format
    index = tokens.index("%f")
    prefix, suffix = tokens[:index], tokens[index + 1 :]
    separator = prefix.pop() if prefix[-1:] in (["."], [","]) else ""
    if separator != ".":
        before, after = ("".join(map(_translate_to_regex, part)) for part in (prefix, suffix))
        texts = texts.str.replace(f"^({before}){separator}([0-9]+{after})$", "${1}.${2}")
    return texts, "".join([*prefix, "%.f", *suffix])


def _translate_to_regex(token: str) -> str:
    """Return a pattern that matches at least what the directive or literal character `token` matches."""
    if len(token) == 1:
        return r"\s*" if token.isspace() else pl.escape_regex(token)
    return _DIRECTIVE_PATTERNS.get(token, ".+?")


def _parse_with_pattern(texts: pl.Series, pattern: str, tz: str | None) -> tuple[pl.Series, bool]:
    normalized = texts.str.to_lowercase().str.replace_all(r"\s+", " ").str.strip_chars()
    parts = normalized.str.extract_groups(f"^{_WEEKDAY}{pattern}$").struct.unnest()
    if parts["year"].null_count() == len(parts):
        return parts["year"].cast(pl.Int64), False

    def parse_group(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.Int64).fill_null(0)

    year, month, meridiem, zone, sign = map(pl.col, ("year", "month", "half", "zone", "sign"))
    century = pl.when(year.str.len_bytes() > 2).then(0).when(parse_group("year") < 69).then(2000).otherwise(1900)
    month = month.cast(pl.Int64, strict=False).fill_null(month.replace_strict(_MONTHS, default=None))
    day = pl.format("{}-{}-{}", parse_group("year") + century, month, "day").str.to_date("%Y-%m-%d", strict=False)
    hour = (
        pl.when(meridiem.is_null())
        .then(parse_group("hour"))
        .otherwise(parse_group("hour") % 12 + (meridiem == "p") * 12)
    )
    seconds = (hour * 60 + parse_group("minute")) * 60 + parse_group("second")
    fraction = pl.col("fraction").str.pad_end(6, "0").str.head(6).cast(pl.Int64).fill_null(0)
    zone_offset = zone.fill_null("z").replace_strict(_ZONES, default=None, return_dtype=pl.Int64)
    numeric_offset = (parse_group("hours") * 60 + parse_group("minutes")) * pl.when(sign == "-").then(-1).otherwise(1)
    valid = (
        (parse_group("minute") < 60)
        & (parse_group("second") <= 60)
        & (seconds <= 86_400)
        & (meridiem.is_null() | (parse_group("hour") <= 12))
        & (sign.is_null() | (zone_offset == 0))
    )
    local = (day.cast(pl.Int64) * 86_400 + seconds - (zone_offset + numeric_offset) * 60) * 1_000_000 + fraction
    micros, has_zone = parts.select(micros=pl.when(valid).then(local), has_zone=zone.is_not_null() | sign.is_not_null())
    instants = micros.zip_with(has_zone, convert_local_to_utc(micros, tz))
    if "annotation" in parts and (is_annotated := parts["annotation"].is_not_null() & ~has_zone).any():
        names = texts.str.extract(r"[(\[]([^(\[]+)[)\]]\s*$")
        for name in names.filter(is_annotated).unique():
            instants = _apply_named_zone(micros, name).zip_with(is_annotated & names.eq_missing(name), instants)
        has_zone |= is_annotated
    return instants, bool((has_zone & instants.is_not_null()).any())


def _apply_named_zone(micros: pl.Series, name: str) -> pl.Series:
    """Convert local times to UTC, given an abbreviation or an IANA name. Return nulls if `name` is neither."""
    if name.lower() in _ZONES:
        return micros - _ZONES[name.lower()] * 60_000_000
    return convert_local_to_utc(micros, name) if find_time_zone(name) else micros.clear(len(micros))


def _build_ambiguous_date_error(example: str) -> DataError:
    """Even 25/03/2026 is rejected: a job that accepted it would fail in the first twelve days of a month."""
    match = re.match(r"\s*(\d+)(\D)(\d+)\D(\d+)(.*)", example, re.DOTALL)
    assert match
    first, separator, second, year, suffix = match.groups()
    hour = "%I" if re.search("[AP]M", suffix, re.IGNORECASE) else "%H"
    suffix = re.sub(r"\d+:\d+(:\d+)?", lambda time_match: f"{hour}:%M" + ":%S" * bool(time_match[1]), suffix, count=1)
    suffix = ("%Y" if len(year) == 4 else "%y") + re.sub("(?i)[AP]M", "%p", re.sub(r"\.\d+", "%.f", suffix))
    orders = [order for order, month in ((f"%d{separator}%m", second), (f"%m{separator}%d", first)) if int(month) <= 12]
    formats = " or ".join(f'time_format="{order}{separator}{suffix}"' for order in orders) or "time_format="
    return DataError(f"Dates such as {example!r} may have the day or the month first. Specify {formats}.")
