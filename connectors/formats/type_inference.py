"""Infers the type and the decimal separator of a column of text fields."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import polars as pl

MAX_SAFE_INTEGER = 2**53  # Float64 represents every integer up to this exactly.

# Applies only to columns that are not text. In a string column, "NA" may be a country code.
DEFAULT_NULL_VALUES = tuple(r"NA,N/A,n/a,na,#N/A,<NA>,NaN,nan,NULL,null,Null,None,\N,-".split(","))  # noqa: SIM905
# The types that inference can produce, keyed by the names stored in checkpoints.
DTYPE_BY_NAME = {"int": pl.Int64(), "float": pl.Float64(), "bool": pl.Boolean(), "str": pl.String(), "null": pl.Null()}
NAME_BY_DTYPE = {dtype: type_name for type_name, dtype in DTYPE_BY_NAME.items()}

GROUP_SEPARATORS = {".": ", \u00a0\u202f'\u2019", ",": ". \u00a0\u202f'\u2019"}  # By decimal separator.
NUMBER_PATTERNS = {
    decimal: (
        f"[-+\u2212]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}{indian_groups}(?:[{GROUP_SEPARATORS[decimal]}][0-9]{{3}})+)"
        f"(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?|[-+]?(?i:inf|infinity|nan)"
    )
    for decimal, indian_groups in ((".", "(?:,[0-9]{2})*"), (",", ""))  # As in 12,34,567.
}
IDENTIFIER_PATTERN = r"^(?:0[0-9]|\+[0-9]{10,15}$)"  # A number would lose the leading zero or the plus sign.

_NUMBER = {decimal: re.compile(pattern) for decimal, pattern in NUMBER_PATTERNS.items()}
_SMALL_INTEGERS = re.compile(r"(?:(?:0|-?[1-9][0-9]{0,14})\n)*+")
_GROUPED_IDENTIFIER = re.compile(r"[0-9]+(?:[ .][0-9]{3}){2,}")  # A telephone number, or an IP address.
# Text that belongs among numbers: the label of a totals row, an error such as #DIV/0!, or "(5)" and "about 5".
_MALFORMED_NUMBER = re.compile(r"(?i)(?:grand |sub)?totals?:?|#[a-z/0]+[!?]|(?![a-z0-9]+$)\D*+[\d.,\uff0e]*\d\D*")
_MIN_VALUES_PER_OUTLIER = 9


def normalize_null_values(nulls: str | Iterable[str] | None) -> list[str] | None:
    return None if nulls is None else [nulls] if isinstance(nulls, str) else list(map(str, nulls))


def is_number(text: str) -> bool:
    return any(map(str.isdigit, text[:3])) and any(pattern.fullmatch(text) for pattern in _NUMBER.values())


def find_decimal_separator(values: Iterable[str]) -> str | None:
    """Return the decimal separator that `values` contain, if the other one would not fit them all.

    >>> [find_decimal_separator(values) for values in (["1.234", "0,5"], ["1,234.5"], ["1,234"], ["104,105,106"])]
    [',', '.', None, None]
    """
    numbers = [value for value in set(values) if ("." in value or "," in value) and is_number(value)]
    mismatch_counts = {decimal: sum(not pattern.fullmatch(n) for n in numbers) for decimal, pattern in _NUMBER.items()}
    best = min(mismatch_counts, key=mismatch_counts.__getitem__)
    return best if mismatch_counts["."] != mismatch_counts[","] and any(best in number for number in numbers) else None


def infer_decimal_separators(columns: list[list[str]], separator: str, declared: str | None) -> tuple[str | None, ...]:
    """Return each column's decimal separator, or None if neither the column nor the others show it."""
    if declared:
        return (declared,) * len(columns)
    found = [find_decimal_separator(values) for values in columns]
    if separator != ";":  # "1,2" may be a list, unless the file has no decimal point, and a value that no list has.
        numbers = (value for values, decimal in zip(columns, found) if decimal == "," for value in values)
        if "." in found or (separator == "," and not any(re.search(r"^-|,0\d|\..*,", value) for value in numbers)):
            return (".",) * len(columns)
    distinct = set(found) - {None}
    default = distinct.pop() if len(distinct) == 1 else None if separator == ";" else "."
    return tuple(decimal or default for decimal in found)


def count_value_kinds(values: Iterable[str], nulls: Sequence[str] | None, decimal: str | None) -> Counter[str]:
    """Count `values` by apparent type. The counts of several samples can be summed."""
    occurrences = Counter(map(str.strip, values))
    for null_value in ("", *(DEFAULT_NULL_VALUES if nulls is None else nulls)):
        del occurrences[null_value]
    if _SMALL_INTEGERS.fullmatch("\n".join([*occurrences, ""])):
        return Counter(int=occurrences.total())
    if all(map(_GROUPED_IDENTIFIER.fullmatch, occurrences)):
        return Counter(identifier=occurrences.total())
    kinds = Counter[str]()
    for value, count in occurrences.items():
        kinds[_classify_value(value, decimal)] += count
    return kinds


def _classify_value(value: str, decimal: str | None) -> str:
    if not (_NUMBER[decimal].fullmatch(value) if decimal else any(p.fullmatch(value) for p in _NUMBER.values())):
        return (
            "bool"
            if value.lower() in ("true", "false")
            else "malformed"
            if _MALFORMED_NUMBER.fullmatch(value)
            else "str"
        )
    if re.match(IDENTIFIER_PATTERN, value):
        return "identifier"
    if (digits := value.lstrip("+-")).isdigit():
        return "int" if len(digits) < 16 else "long" if len(digits) < 20 and abs(int(value)) < 2**63 else "identifier"
    return "float" if re.search(f"(?i)[{decimal or '.,'}en]", value) else "list" if "," in value else "int"


def infer_type_name(kinds: Counter[str], allows_comma_groups: bool = False) -> str:
    """Return a column's type name. A few words among many numbers are bad rows, and leave the type numeric.

    >>> samples = ["1 2 NA", "1 1.5", "7 007", "1 2 XX", "1 " * 9 + "XX", "1 101,102", "1.5 1,234", "NA", "TRUE false"]
    >>> [infer_type_name(count_value_kinds(sample.split(), None, ".")) for sample in samples]
    ['int', 'float', 'str', 'str', 'int', 'str', 'float', 'null', 'bool']
    """
    if not kinds.total():
        return "null"
    if kinds["identifier"] or (kinds["long"] if kinds["float"] else kinds["list"] and not allows_comma_groups):
        return "str"
    number_count = kinds["int"] + kinds["long"] + kinds["float"] + kinds["list"]
    for type_name, count in ("float" if kinds["float"] else "int", number_count), ("bool", kinds["bool"]):
        if (
            count > kinds["malformed"]
            and count >= (kinds.total() - kinds["malformed"] - count) * _MIN_VALUES_PER_OUTLIER
        ):
            return type_name
    return "str"
