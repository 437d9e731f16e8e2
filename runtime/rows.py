"""Records as Python objects, and conversion to and from Polars frames."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, cast

import msgspec
import polars as pl
from msgspec.structs import astuple

from tidegate.runtime.column_names import find_column
from tidegate.runtime.values.casts import cast_series
from tidegate.runtime.values.from_python import to_series
from tidegate.runtime.values.records import to_columns
from tidegate.runtime.values.to_python import series_to_list

type Records = pl.DataFrame | list[Any]

# Pickled rows refer to their type by this prefix and this module's name, so neither may change.
_ROW_TYPE_PREFIX = "Row_"


class Row(msgspec.Struct):
    """One row of a table. Read it as `row.price`, `row["price"]`, `row[0]` or `dict(row)`."""

    _columns: ClassVar[tuple[str, ...]] = ()
    _attributes: ClassVar[dict[str, str]] = {}  # By column name, which need not be an identifier.

    def keys(self) -> list[str]:
        return list(self._attributes)

    def get(self, column: str, default: Any = None) -> Any:
        """Return the value of `column`, or `default` if the column is absent or null."""
        return default if (value := getattr(self, self._attributes.get(column, column), None)) is None else value

    def __getitem__(self, column: str | int) -> Any:
        if not isinstance(column, str):
            return astuple(self)[column]
        return getattr(self, self._attributes.get(column) or self._resolve_attribute(column, KeyError))

    def __getattr__(self, column: str) -> Any:
        return getattr(self, self._resolve_attribute(column, AttributeError))

    def _resolve_attribute(self, column: str, error_type: type[Exception]) -> str:
        """Return the attribute for `column`, ignoring case, spaces and underscores, or raise `error_type`."""
        if column.startswith("_") or (name := find_column(column, self._attributes)) is None:
            raise error_type(f"There is no column {column!r}. The columns are: {', '.join(self._attributes)}.")
        return self._attributes[name]

    def __setitem__(self, column: str, value: Any) -> None:
        setattr(self, self._attributes[column], value)

    def __contains__(self, column: object) -> bool:
        return column in self._attributes

    def __iter__(self) -> Iterator[Any]:
        return iter(astuple(self))

    def __len__(self) -> int:
        return len(self._attributes)

    def __hash__(self) -> int:
        return hash(astuple(self))

    def __repr__(self) -> str:
        return f"Row({', '.join(f'{name}={value!r}' for name, value in zip(self._attributes, self))})"

    if TYPE_CHECKING:

        def __setattr__(self, column: str, value: Any) -> None: ...


def list_field_names(records: Records) -> list[str] | None:
    """Return the fields of a frame, or of the first record if it is a row or a mapping. Otherwise return None."""
    if isinstance(records, pl.DataFrame):
        return records.columns if len(records) else None
    return list(map(str, records[0].keys())) if records and isinstance(records[0], Row | Mapping) else None


@cache
def get_row_type(columns: tuple[str, ...]) -> type[Row]:
    attributes = {
        name: name
        if name.isidentifier() and name not in ("keys", "get") and not name.startswith("_")
        else f"_{position}"
        for position, name in enumerate(columns)
    }
    namespace = {"_attributes": attributes, "_columns": columns}
    row_class = msgspec.defstruct("Row", attributes.values(), bases=(Row,), module=__name__, namespace=namespace)
    row_class.__qualname__ = _ROW_TYPE_PREFIX + msgspec.json.encode(columns).hex()
    return cast("type[Row]", row_class)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> type[Row]:
        """Resolve a row type from the columns encoded in `name`, so any process can unpickle rows with no hook."""
        if not name.startswith(_ROW_TYPE_PREFIX):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return get_row_type(tuple(msgspec.json.decode(bytes.fromhex(name.removeprefix(_ROW_TYPE_PREFIX)))))


def to_rows(records: Records) -> list[Any]:
    if isinstance(records, list):
        return records
    if not isinstance(records, pl.DataFrame):
        return records.to_list()  # Packed records.
    row_class = get_row_type(tuple(records.columns))
    if not records.width:
        return [row_class() for _ in range(records.height)]
    return list(map(row_class, *map(series_to_list, records.get_columns())))


def iter_rows(records: Records) -> Iterator[Any]:
    """Create rows lazily, so that the working set stays in the CPU cache if the consumer discards each row."""
    if isinstance(records, list):
        return iter(records)
    return chain.from_iterable(map(to_rows, records.iter_slices(1024)))


def slice_records(records: Records, start: int, stop: int) -> Records:
    """Return `records[start:stop]`, which in Polars has no rows if the frame has no columns."""
    return records.slice(start, max(0, stop - start)) if isinstance(records, pl.DataFrame) else records[start:stop]


def to_frame(records: Records) -> pl.DataFrame:
    """Return records as a table, without changing any value.

    >>> to_frame([{"a": 1}, {"a": 1.5, "b": "x"}]).rows(), to_frame([("x", 1)]).columns, to_frame([7]).columns
    ([(1.0, None), (1.5, 'x')], ['column_0', 'column_1'], ['value'])
    """
    if isinstance(records, pl.DataFrame):
        return records
    columns = [to_series(name, values) for name, values in to_columns(records).items()]
    return pl.DataFrame(columns or None, height=len(records))


def to_typed_frame(records: Records, get_dtype: Callable[[str], pl.DataType | None]) -> pl.DataFrame:
    """Return records as a table in which each column has the type that `get_dtype` returns for it, if any."""
    if isinstance(records, pl.DataFrame):
        return records.with_columns(
            cast_series(column, dtype) for column in records if (dtype := get_dtype(column.name))
        )
    columns = [to_series(name, values, get_dtype(name)) for name, values in to_columns(records).items()]
    return pl.DataFrame(columns or None, height=len(records))
