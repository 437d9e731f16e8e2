"""Python values of one shape, stored as one column for each word. Conversions in both directions are exact."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import cache, partial
from itertools import islice, repeat
from operator import attrgetter, itemgetter
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from tidegate.compiler import shapes
from tidegate.compiler.deques import Deque, get_deque_type
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.shapes import (
    NONE,
    STR,
    OpaqueShape,
    ScalarShape,
    Shape,
    SingletonShape,
    StructShape,
    UnionShape,
    iter_words,
    list_alternatives,
)

type Words = NDArray[np.int64]
type Column = Words | pl.Series  # Strings are a Series without nulls.

_DATE_RANGE = range(-719162, 2932897)  # The days since the epoch of the years 1 to 9999.
_MICROSECONDS_PER_DAY = 86_400_000_000


@dataclass(frozen=True)
class PackedValues:
    """A sequence of Python values in columns.

    >>> pack_values([("a", 1), ("b", None), ("c", 2.5)])[1:].to_list()
    [('b', None), ('c', 2.5)]
    """

    shape: Shape
    columns: Sequence[Column]
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, rows: slice | Words) -> PackedValues:
        length = len(range(self.length)[rows]) if isinstance(rows, slice) else len(rows)
        return PackedValues(self.shape, [column[rows] for column in self.columns], length)

    def split_parts(self) -> list[PackedValues]:
        """Return the fields of a struct, or the alternatives of a union. Each has a row for every value."""
        assert isinstance(self.shape, StructShape | UnionShape)
        is_struct = isinstance(self.shape, StructShape)
        columns = iter(self.columns if is_struct else self.columns[1:])
        parts = self.shape.fields if isinstance(self.shape, StructShape) else self.shape.alternatives
        return [PackedValues(part, list(islice(columns, shapes.count_words(part))), self.length) for part in parts]

    def iter_alternatives(self) -> Iterator[tuple[Words, PackedValues]]:
        """Yield the row indices and the values of each alternative that occurs in a union."""
        for tag, part in enumerate(self.split_parts()):
            if len(rows := np.flatnonzero(self.columns[0] == tag)):
                yield rows, part if len(rows) == self.length else part[rows]

    def to_list(self) -> list[Any]:
        """Return new Python objects."""
        match self.shape:
            case ScalarShape(timezone=timezone) if timezone is UTC:  # Polars would return another `tzinfo`.
                return list(map(self.shape.from_word, np.asarray(self.columns[0]).tolist()))
            case ScalarShape():
                return self.to_series().to_list()
            case SingletonShape(value=value):
                return [value] * self.length
            case StructShape(type=struct_type, names=names):
                return build_structs(struct_type, names, [part.to_list() for part in self.split_parts()], self.length)
        values = np.empty(self.length, object)
        for rows, part in self.iter_alternatives():
            values[rows] = np.fromiter(part.to_list(), object, len(rows))
        return values.tolist()

    def to_series(self) -> pl.Series:
        """Return scalars of one type, some of which may be None. Raise UnsupportedCodeError for other values."""
        if self.shape == NONE:
            return pl.repeat(None, self.length, eager=True)
        if isinstance(self.shape, UnionShape):
            tags, parts = np.asarray(self.columns[0]), self.split_parts()
            used_tags = [tag for tag, part in enumerate(parts) if part.shape != NONE and (tags == tag).any()]
            if not used_tags:
                return pl.repeat(None, self.length, eager=True)
            if len(used_tags) == 1:
                series, is_null = parts[used_tags[0]].to_series(), tags != used_tags[0]
                return series.clone().set(pl.Series(is_null), None) if is_null.any() else series
        if not isinstance(self.shape, ScalarShape):
            raise UnsupportedCodeError("the values do not have one scalar type")
        if isinstance(column := self.columns[0], pl.Series):
            return column
        if self.shape.type is float:
            return pl.Series(column.view(np.float64))
        timezone = "UTC" if self.shape.timezone else None
        dtypes = {bool: pl.Boolean(), datetime: pl.Datetime("us", timezone), date: pl.Date(), timedelta: pl.Duration()}
        return pl.Series(column) if self.shape.type is int else pl.Series(column).cast(dtypes[self.shape.type])

    def widen_to(self, shape: Shape) -> PackedValues:
        """Return the same values in the layout of `shape`, which must include `self.shape`."""
        if shape == self.shape:
            return self
        if isinstance(shape, StructShape):
            fields = map(PackedValues.widen_to, self.split_parts(), shape.fields)
            return PackedValues(shape, [column for field in fields for column in field.columns], self.length)
        is_union = isinstance(self.shape, UnionShape)
        parts = {shapes.get_signature(part.shape): part for part in (self.split_parts() if is_union else [self])}
        signatures = list(map(shapes.get_signature, list_alternatives(shape)))
        new_tags = np.array([signatures.index(signature) for signature in parts], np.int64)
        columns: list[Column] = [new_tags[self.columns[0]] if is_union else new_tags.repeat(self.length)]
        for signature, alternative in zip(signatures, list_alternatives(shape)):
            part = parts.get(signature)
            columns += (
                part.widen_to(alternative) if part is not None else create_zeros(alternative, len(self))
            ).columns
        return PackedValues(shape, columns, self.length)


def create_zeros(shape: Shape, length: int) -> PackedValues:
    columns: list[Column] = [
        pl.repeat("", length, eager=True) if word == STR else np.zeros(length, np.int64) for word in iter_words(shape)
    ]
    return PackedValues(shape, columns, length)


def pack_integers(integers: Words) -> PackedValues:
    return PackedValues(shapes.INT, [integers], len(integers))


def pack_struct(struct_type: type, names: Sequence[Any], fields: Sequence[PackedValues], length: int) -> PackedValues:
    shape = StructShape(struct_type, tuple(names), tuple(field.shape for field in fields))
    return PackedValues(shape, [column for field in fields for column in field.columns], length)


def concat_packed_values(parts: Sequence[PackedValues]) -> PackedValues:
    shape = shapes.unify_shapes(part.shape for part in parts)
    columns: list[Column] = [
        pl.concat([chunk.alias("") for chunk in chunks]) if isinstance(chunks[0], pl.Series) else np.concatenate(chunks)
        for chunks in zip(*(part.widen_to(shape).columns for part in parts))
    ]
    return PackedValues(shape, columns, sum(map(len, parts)))


def pack_series(series: pl.Series) -> PackedValues:
    """Return the values that `series.to_list()` has. They are opaque if no shape represents them."""
    length, dtype = len(series), series.dtype
    if series.null_count() == length:
        return PackedValues(NONE, [], length)
    if isinstance(dtype, pl.Struct):
        fields = list(map(pack_series, series.struct.unnest()))
        values = pack_struct(dict, series.struct.fields, fields, length)
    elif packed := _pack_scalar_series(series):
        values = PackedValues(packed[0], [packed[1]], length)
    else:
        return PackedValues(OpaqueShape(f"the column {series.name!r} of type {dtype}"), [], length)
    if not series.has_nulls():
        return values
    tags = series.is_null().to_numpy().astype(np.int64)
    return PackedValues(UnionShape((values.shape, NONE)), [tags, *values.columns], length)


def _pack_scalar_series(series: pl.Series) -> tuple[ScalarShape, Column] | None:
    def to_array(numbers: pl.Series, array_type: type = np.int64) -> Words:
        filled = numbers.fill_null(strategy="zero") if numbers.has_nulls() else numbers
        return filled.to_numpy().astype(array_type, copy=False).view(np.int64)

    dtype = series.dtype
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        strings = series if dtype == pl.String else series.cast(pl.String)
        return STR, strings.fill_null("") if series.has_nulls() else strings
    if dtype in (pl.Float64, pl.Float32):
        return shapes.FLOAT, to_array(series, np.float64)
    if dtype == pl.Boolean:
        return shapes.BOOL, to_array(series)
    if dtype.is_integer():
        integers = series if dtype == pl.Int64 else series.cast(pl.Int64, strict=False)
        return (shapes.INT, to_array(integers)) if integers.null_count() == series.null_count() else None
    if dtype == pl.Date:
        shape, scale, units_per_day = ScalarShape(date), 1, 1
    elif isinstance(dtype, pl.Datetime | pl.Duration) and getattr(dtype, "time_zone", None) in (None, "UTC"):
        timezone = ZoneInfo("UTC") if getattr(dtype, "time_zone", None) else None
        shape = ScalarShape(datetime if dtype == pl.Datetime else timedelta, timezone)
        scale = 1000 if dtype.time_unit == "ms" else 1
        units_per_day = _MICROSECONDS_PER_DAY // scale
    else:
        return None
    words = to_array(series.to_physical())
    if getattr(dtype, "time_unit", None) == "ns":
        if (words % 1000).any():
            return None
        words = words // 1000
    is_in_range = all(int(bound) // units_per_day in _DATE_RANGE for bound in (words.min(), words.max()))
    return (shape, words * scale) if is_in_range else None


def pack_values(values: Sequence[Any], mutable_ids: set[int] | None = None, depth: int = 0) -> PackedValues:
    """Return `values` in columns, or raise UnsupportedCodeError.

    If `mutable_ids` is given, it collects the id of each mutable object, and an object that occurs twice is an error.
    """
    if depth > shapes.MAX_DEPTH:
        raise UnsupportedCodeError(f"a value has more than {shapes.MAX_DEPTH} levels of nesting")
    if not values:
        return create_zeros(shapes.EMPTY_UNION, 0)
    first, length = values[0], len(values)
    value_type: Any = type(first)
    if len(set(map(type, values))) > 1:
        return _pack_union(values, list(map(type, values)), mutable_ids, depth)
    if value_type is deque:
        return _pack_deques(values, mutable_ids, depth)
    if value_type in shapes.SCALAR_TYPES and value_type is not datetime:
        return _pack_scalars(ScalarShape(value_type), values)
    is_struct = value_type is not datetime and not shapes.is_singleton(first)
    if is_struct and not shapes.is_struct_type(value_type):
        raise UnsupportedCodeError(f"a value has the type {value_type.__name__}")
    get_variant: Callable[[Any], Any] = id
    if value_type is datetime:
        get_variant = shapes.get_scalar_shape
    elif is_struct:
        get_variant = (
            len if isinstance(first, tuple | list) else tuple if value_type is dict else shapes.get_field_names
        )
    if not isinstance(first, msgspec.Struct) and len(set(variants := list(map(get_variant, values)))) > 1:
        return _pack_union(values, variants, mutable_ids, depth)
    if value_type is datetime:
        if (shape := shapes.get_scalar_shape(first)) is None:
            raise UnsupportedCodeError("a datetime has a time zone other than UTC")
        return _pack_scalars(shape, values)
    if not is_struct:
        return PackedValues(SingletonShape(value_type, first), [], length)
    if not isinstance(first, tuple):
        _add_mutable_ids(values, mutable_ids)
    shapes.validate_field_names(names := shapes.get_field_names(first))
    if value_type is dict and not all(type(name) is str for name in names):
        for value in values:
            shapes.validate_field_names(tuple(value))
    getter: Any = itemgetter if isinstance(first, tuple | list | dict) else attrgetter
    fields = [pack_values(list(map(getter(name), values)), mutable_ids, depth + 1) for name in names]
    return pack_struct(value_type, names, fields, length)


def _add_mutable_ids(values: Sequence[Any], mutable_ids: set[int] | None) -> None:
    if mutable_ids is not None:
        expected_count = len(mutable_ids) + len(values)
        mutable_ids.update(map(id, values))
        if len(mutable_ids) < expected_count:
            raise UnsupportedCodeError(f"a {type(values[0]).__name__} is referenced twice")


def _pack_deques(values: Sequence[Any], mutable_ids: set[int] | None, depth: int) -> PackedValues:
    _add_mutable_ids(values, mutable_ids)
    stand_ins = [get_deque_type(value.maxlen)(list(value)) for value in values]
    packed = pack_values(stand_ins, mutable_ids, depth)
    if mutable_ids is not None:  # Other objects can reuse the ids of these temporary ones.
        mutable_ids.difference_update(map(id, stand_ins), (id(stand_in._items) for stand_in in stand_ins))
    return packed


def _pack_scalars(shape: ScalarShape, values: Sequence[Any]) -> PackedValues:
    column: Column
    try:
        if shape == STR:
            "".join(values).encode()  # Raises for a lone surrogate.
            column = pl.Series(values, dtype=pl.String)
        else:
            numbers = values if shape.type in (int, float, bool) else map(shape.to_word, values)
            column = np.fromiter(numbers, np.float64 if shape.type is float else np.int64, len(values)).view(np.int64)
    except OverflowError, UnicodeError:
        raise UnsupportedCodeError("an integer exceeds 64 bits, or a str is not valid Unicode") from None
    return PackedValues(shape, [column], len(values))


def _pack_union(values: Sequence[Any], variants: list[Any], mutable_ids: set[int] | None, depth: int) -> PackedValues:
    tag_by_variant = {variant: tag for tag, variant in enumerate(dict.fromkeys(variants))}
    if len(tag_by_variant) > shapes.MAX_ALTERNATIVES:
        raise UnsupportedCodeError(f"a value has more than {shapes.MAX_ALTERNATIVES} types or lengths")
    tags = np.fromiter(map(tag_by_variant.__getitem__, variants), np.int64, len(values))
    groups = [np.flatnonzero(tags == tag) for tag in tag_by_variant.values()]
    parts = [pack_values(list(map(values.__getitem__, rows.tolist())), mutable_ids, depth) for rows in groups]
    positions = np.empty(len(values), np.int64)
    positions[np.concatenate(groups)] = np.arange(len(values))
    return concat_packed_values(parts)[positions]


def build_structs(struct_type: Any, names: tuple[Any, ...], fields: list[list[Any]], length: int) -> list[Any]:
    """Create instances without calling user code, because their constructor has already run in a kernel."""
    rows = zip(*fields) if fields else repeat((), length)
    if struct_type is tuple:
        return list(rows)
    if struct_type is list:
        return list(map(list, rows))
    if issubclass(struct_type, tuple):
        return list(map(partial(tuple.__new__, struct_type), rows))
    if issubclass(struct_type, Deque):
        return list(map(deque, fields[0], repeat(struct_type.maxlen)))
    if struct_type is dict:
        return list(map(dict, map(zip, repeat(names), rows)))
    if issubclass(struct_type, msgspec.Struct):
        if fields and _has_positional_fields(struct_type):
            return list(map(struct_type, *fields))
        return [struct_type(**dict(zip(names, row))) for row in rows]
    instances = list(map(object.__new__, repeat(struct_type, length)))
    for name, field in zip(names, fields):
        deque(map(object.__setattr__, instances, repeat(name), field), maxlen=0)
    return instances


@cache
def _has_positional_fields(struct_type: type[msgspec.Struct]) -> bool:
    return struct_type.__match_args__ == struct_type.__struct_fields__
