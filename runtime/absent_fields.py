"""Distinguishes a field that a record lacks from a null field, which the columns of a frame alone cannot do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tidegate.runtime.rows import Row, get_row_type
from tidegate.runtime.source import Source

ABSENT_COLUMN = "__tg_absent"  # List(String): the columns that are null because the row's input lacks them.


class SparseSource(ABC):
    """A tabular source whose input may omit fields."""

    @abstractmethod
    def copy_with_absent_column(self) -> Source[Any]:
        """Return a copy of this source whose frames may have `ABSENT_COLUMN`."""


class SparseSink:
    """A sink that treats an absent field differently from a null one."""

    accepts_absent_column = False


@dataclass(frozen=True)
class SparseFunction:
    """Hides `ABSENT_COLUMN` from a user's function, and adds it to each dict or row that replaces the record."""

    function: Callable[[Any], Any]
    method: str  # "filter", "map" or "flat_map".

    @property
    def __self__(self) -> object:
        """The object whose `open` and `close` the step calls."""
        return getattr(self.function, "__self__", self.function)

    def __call__(self, record: Any) -> Any:
        if not (isinstance(record, dict | Row) and ABSENT_COLUMN in record):
            return self.function(record)
        absent_names = (fields := dict(record)).pop(ABSENT_COLUMN)
        result = self.function(_replace_fields(record, fields))
        if absent_names and self.method == "map":
            return _add_absent_names(result, absent_names)
        if absent_names and self.method == "flat_map" and isinstance(result, list | tuple | Iterator):
            return (_add_absent_names(each, absent_names) for each in result)
        return result


def _add_absent_names(record: Any, absent_names: list[str]) -> Any:
    if type(record) is not dict and not isinstance(record, Row):
        return record
    return _replace_fields(record, {**record, ABSENT_COLUMN: absent_names})


def _replace_fields(record: dict[str, Any] | Row, fields: dict[str, Any]) -> dict[str, Any] | Row:
    return get_row_type(tuple(fields))(*fields.values()) if isinstance(record, Row) else fields
