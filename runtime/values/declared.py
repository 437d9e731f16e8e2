"""The `types=` argument of sources and sinks."""

from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from enum import Enum
from types import NoneType
from typing import Any, Union, get_args, get_origin, get_type_hints
from uuid import UUID

import polars as pl

from tidegate.runtime.column_names import find_column
from tidegate.runtime.errors import PlanError
from tidegate.runtime.values.from_python import to_series
from tidegate.runtime.values.records import get_field_attributes

type Types = Mapping[str, Any] | type[str] | None

_DTYPE_BY_TYPE: dict[Any, pl.DataType] = {
    int: pl.Int64(),
    float: pl.Float64(),
    bool: pl.Boolean(),
    str: pl.String(),
    bytes: pl.Binary(),
    datetime: pl.Datetime(),
    date: pl.Date(),
    time: pl.Time(),
    timedelta: pl.Duration(),
    UUID: pl.String(),
}


class DeclaredTypes:
    """A validated `types=` argument: a type for each named column, or `str` for all columns."""

    def __init__(self, types: Types) -> None:
        if types is not None and types is not str and not isinstance(types, Mapping):
            raise PlanError(f'types must be a dict such as {{"zip": str}}, or str for all columns, not {types!r}.')
        self._default = pl.String() if types is str else None
        self.by_name = {name: resolve_dtype(name, t) for name, t in types.items()} if isinstance(types, Mapping) else {}

    def get_dtype(self, name: str) -> pl.DataType | None:
        declared_name = find_column(name, self.by_name)
        return self._default if declared_name is None else self.by_name[declared_name]


def resolve_dtype(name: str, declared_type: Any) -> pl.DataType:
    """Return the Polars type for the Python or Polars type that was declared for the column `name`.

    >>> resolve_dtype("tags", list[str] | None), resolve_dtype("counts", dict[str, int])
    (List(String), Map(String, Int64))
    """
    origin, arguments = get_origin(declared_type), [t for t in get_args(declared_type) if t is not NoneType]
    match declared_type:
        case pl.Struct():
            return pl.Struct({f.name: resolve_dtype(f"{name}.{f.name}", f.dtype) for f in declared_type.fields})
        case pl.List():
            return pl.List(resolve_dtype(name, declared_type.inner))
        case pl.Map():
            return pl.Map(resolve_dtype(name, declared_type.key), resolve_dtype(name, declared_type.value))
        case pl.DataType() if not isinstance(declared_type, pl.Object | pl.BaseExtension):
            return declared_type
        case _ if origin is Union and len(arguments) == 1:
            return resolve_dtype(name, arguments[0])
        case _ if origin is list and arguments:
            return pl.List(resolve_dtype(name, arguments[0]))
        case _ if origin is dict and arguments:
            return pl.Map(*(resolve_dtype(name, argument) for argument in arguments))
        case type() if declared_type in _DTYPE_BY_TYPE:
            return _DTYPE_BY_TYPE[declared_type]
        case type() if issubclass(declared_type, Enum):
            return to_series(name, list(declared_type)).dtype
        case type() if issubclass(declared_type, pl.DataType):
            if not declared_type.is_nested() and declared_type not in (pl.Decimal, pl.Enum, pl.Object):
                return declared_type()
        case type() if fields := get_field_attributes(declared_type):
            hints = get_type_hints(declared_type)
            return pl.Struct({field: resolve_dtype(f"{name}.{field}", hints.get(field)) for field in fields})
    raise PlanError(
        f"The type of {name!r} must be int, float, str, bool, bytes, datetime, date, time, timedelta, UUID, list[T], "
        f"dict[K, V], an enum, a dataclass, or a Polars type such as pl.Decimal(18, 2), not {declared_type!r}."
    )
