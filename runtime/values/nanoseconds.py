"""Subclasses of `datetime`, `time` and `timedelta` for the values that have a sub-microsecond part.

Pickled records refer to `attach_nanoseconds` by its module and name.
"""

import operator
import re
from collections.abc import Callable
from datetime import datetime, time, timedelta
from typing import Any


def get_nanoseconds(value: Any) -> int:
    """Return the sub-microsecond part of `value`, from 0 to 999. The attribute names are those of pandas."""
    return getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0)


def attach_nanoseconds(value: Any, nanoseconds: int) -> Any:
    """Return the `datetime`, `time` or `timedelta` that is `nanoseconds` (0 to 999) after `value`.

    >>> instant = attach_nanoseconds(datetime(2026, 3, 4), 7)
    >>> str(instant), instant > datetime(2026, 3, 4), str(instant - datetime(2026, 3, 4))
    ('2026-03-04 00:00:00.000000007', True, '0:00:00.000000007')
    """
    if not nanoseconds:
        return value
    subclass = next(subclass for base, subclass in _SUBCLASSES.items() if isinstance(value, base))
    result = _convert_class(value, subclass)
    result.nanosecond = nanoseconds
    return result


def truncate_nanoseconds(value: Any) -> Any:
    """Return the value of the standard library's class that is at most 999 nanoseconds before `value`."""
    return next((_convert_class(value, base) for base in _SUBCLASSES if isinstance(value, base)), value)


def _convert_class(value: Any, cls: Any) -> Any:
    if isinstance(value, timedelta):
        return cls(value.days, value.seconds, value.microseconds)
    date_fields = (value.year, value.month, value.day) if isinstance(value, datetime) else ()
    return cls(*date_fields, value.hour, value.minute, value.second, value.microsecond, value.tzinfo, fold=value.fold)


def _define_comparison(compare: Callable[[Any, Any], bool]) -> Any:
    def compare_values(left: Any, right: Any) -> bool:
        return compare(*((truncate_nanoseconds(value), get_nanoseconds(value)) for value in (left, right)))

    return compare_values


def _define_arithmetic(apply: Callable[[Any, Any], Any]) -> Any:
    def apply_to_values(left: Any, right: Any) -> Any:
        carry, nanoseconds = divmod(apply(get_nanoseconds(left), get_nanoseconds(right)), 1000)
        result = apply(truncate_nanoseconds(left), truncate_nanoseconds(right)) + timedelta(microseconds=carry)
        return attach_nanoseconds(result, nanoseconds)

    return apply_to_values


class _NanosecondMixin:
    nanosecond = 0

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(
        _define_comparison, (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
    )
    __add__ = __radd__ = _define_arithmetic(operator.add)
    __sub__ = _define_arithmetic(operator.sub)
    __rsub__ = _define_arithmetic(lambda right, left: left - right)

    def __hash__(self) -> int:
        return hash(truncate_nanoseconds(self)) ^ self.nanosecond

    def get_hash_key(self) -> Any:
        """Return the value that determines the key group. Format 1 hashed nanosecond columns in microseconds."""
        return truncate_nanoseconds(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return attach_nanoseconds, (truncate_nanoseconds(self), self.nanosecond)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def _append_digits(self, text: str) -> str:
        """Extend the seconds in `text` to nine decimal places."""
        return re.sub(
            r"(:\d\d:\d\d)(\.\d{6})?",
            lambda match: f"{match[1]}{match[2] or '.000000'}{self.nanosecond:03}",
            text,
            count=1,
        )


class NanoDatetime(_NanosecondMixin, datetime):
    def isoformat(self, sep: str = "T", timespec: str = "auto") -> str:
        text = super().isoformat(sep, timespec)
        return self._append_digits(text) if timespec == "auto" else text

    def astimezone(self, tz: Any = None) -> Any:
        return attach_nanoseconds(truncate_nanoseconds(self).astimezone(tz), self.nanosecond)

    def replace(self, *args: Any, **fields: Any) -> Any:
        result = truncate_nanoseconds(self).replace(*args, **fields)
        return result if "microsecond" in fields else attach_nanoseconds(result, self.nanosecond)


class NanoTime(_NanosecondMixin, time):
    def isoformat(self, timespec: str = "auto") -> str:
        text = super().isoformat(timespec)
        return self._append_digits(text) if timespec == "auto" else text


class NanoTimedelta(_NanosecondMixin, timedelta):
    def __str__(self) -> str:
        return self._append_digits(super().__str__())

    def __bool__(self) -> bool:
        return True

    def __neg__(self) -> Any:
        return timedelta() - self

    def __abs__(self) -> Any:
        return max(self, -self)

    def get_hash_key(self) -> Any:
        return truncate_nanoseconds(self) if self.days >= 0 else -truncate_nanoseconds(-self)  # As Polars truncates.

    def total_seconds(self) -> float:
        return super().total_seconds() + self.nanosecond / 1e9


_SUBCLASSES = {datetime: NanoDatetime, time: NanoTime, timedelta: NanoTimedelta}
