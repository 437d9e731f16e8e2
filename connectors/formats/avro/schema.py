"""Parses Avro schemas into a tree of types, each of which has one Polars type."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import polars as pl

from tidegate.runtime.errors import DataError, truncate_repr
from tidegate.runtime.values.dtypes import MAX_DECIMAL_PRECISION

MAX_DEPTH = 64
MAX_TYPE_COUNT = 20_000  # After named types are expanded.
NO_DEFAULT: Any = object()

_DTYPE_BY_KIND: dict[str, pl.DataType] = {
    "null": pl.Null(),
    "boolean": pl.Boolean(),
    "int": pl.Int32(),
    "long": pl.Int64(),
    "float": pl.Float32(),
    "double": pl.Float64(),
    "bytes": pl.Binary(),
    "string": pl.String(),
}


class TemporalType(NamedTuple):
    kind: str
    dtype: pl.DataType
    tick_nanos: int
    min_value: int = -(2**63)
    max_value: int = 2**63 - 1


def _define_timestamp(unit: Any, zone: str | None, tick_nanos: int) -> TemporalType:
    """The range is that of Python's datetime, the years 1 to 9999."""
    low, high = (seconds * 10**9 // tick_nanos for seconds in (-62_135_596_800, 253_402_300_800))
    return TemporalType("long", pl.Datetime(unit, zone), tick_nanos, max(low, -(2**63)), min(high, 2**63) - 1)


_UNITS: Any = (("millis", "ms", 10**6), ("micros", "us", 10**3), ("nanos", "ns", 1))
TEMPORAL_TYPES = {
    "date": TemporalType("int", pl.Date(), 86_400 * 10**9, -719_162, 2_932_896),
    "time-millis": TemporalType("int", pl.Time(), 10**6, 0, 86_400 * 10**3 - 1),
    "time-micros": TemporalType("long", pl.Time(), 10**3, 0, 86_400 * 10**6 - 1),
    **{f"timestamp-{name}": _define_timestamp(unit, "UTC", nanos) for name, unit, nanos in _UNITS},
    **{f"local-timestamp-{name}": _define_timestamp(unit, None, nanos) for name, unit, nanos in _UNITS},
    # Avro has no type for an elapsed time. Other readers ignore these logical types, and see a long.
    **{f"duration-{name}": TemporalType("long", pl.Duration(unit), nanos) for name, unit, nanos in _UNITS[1:]},
}
DURATION_DTYPE = pl.Struct(dict.fromkeys(("months", "days", "milliseconds"), pl.UInt32))


class AvroSchemaError(DataError):
    """A schema is invalid or unsupported, or a writer's schema does not match the reader's."""


class AvroField(NamedTuple):
    name: str
    type: AvroType
    default: Any = NO_DEFAULT  # As JSON.
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class AvroType:
    kind: str
    name: str = ""  # Without the namespace.
    aliases: tuple[str, ...] = ()
    logical_type: str | None = None
    size: int = 0
    precision: int = 0
    scale: int = 0
    symbols: tuple[str, ...] = ()
    fields: tuple[AvroField, ...] = ()
    children: tuple[AvroType, ...] = ()  # The branches of a union, or the item type of an array or map.
    attributes: dict[str, Any] = field(default_factory=dict)  # The type's JSON object.

    def __str__(self) -> str:
        if self.kind == "union":
            return f"[{', '.join(map(str, self.children))}]"
        if self.logical_type == "decimal":
            return f"decimal({self.precision}, {self.scale})"
        return self.logical_type or f"{self.kind} {self.name}".strip()

    @cached_property
    def value_branches(self) -> dict[str, AvroType]:
        """The branches of a union other than null. If there are several, they are the fields of a struct."""
        branches = [branch for branch in self.children if branch.kind != "null"]
        names = [branch.name or branch.kind for branch in branches]
        return {n if names.count(n) == 1 else f"{n}_{i}": branch for i, (n, branch) in enumerate(zip(names, branches))}

    @cached_property
    def depth_and_count(self) -> tuple[int, int]:
        parts = [child.depth_and_count for child in (*self.children, *(field.type for field in self.fields))]
        return 1 + max((depth for depth, _ in parts), default=0), 1 + sum(count for _, count in parts)

    @cached_property
    def dtype(self) -> pl.DataType:
        if self.logical_type in TEMPORAL_TYPES:
            return TEMPORAL_TYPES[self.logical_type].dtype
        match self.logical_type or self.kind:
            case "decimal" if self.precision <= MAX_DECIMAL_PRECISION:
                return pl.Decimal(self.precision, self.scale)
            case "decimal" | "uuid" | "enum":
                return pl.String()
            case "duration":
                return DURATION_DTYPE
            case "fixed":
                return pl.Binary()
            case "array":
                return pl.List(self.children[0].dtype)
            case "map":
                return pl.Map(pl.String, self.children[0].dtype)
            case "record":
                return pl.Struct({field.name: field.type.dtype for field in self.fields})
            case "union":
                dtypes = {name: branch.dtype for name, branch in self.value_branches.items()}
                return pl.Struct(dtypes) if len(dtypes) > 1 else next(iter(dtypes.values()), pl.Null())
        return _DTYPE_BY_KIND[self.kind]


def parse_schema(text: str | bytes, referenced_texts: Iterable[str] = ()) -> AvroType:
    """`referenced_texts` define the named types that `text` uses, each after those that it uses itself.

    >>> parse_schema('{"type": "array", "items": ["null", {"type": "int", "logicalType": "date"}]}').dtype
    List(Date)
    """
    named_types: dict[str, AvroType | None] = {}
    try:
        for referenced_text in referenced_texts:
            _parse_type(json.loads(referenced_text), "", named_types)
        return _parse_type(json.loads(text), "", named_types)
    except KeyError as error:
        raise AvroSchemaError(f"The Avro schema has a type or field without the attribute {error}.") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise AvroSchemaError(f"The Avro schema is not valid: {error}.") from None
    except RecursionError:
        raise AvroSchemaError(f"The Avro schema is nested deeper than the limit of {MAX_DEPTH} levels.") from None


def _parse_type(schema: Any, namespace: str, named_types: dict[str, AvroType | None]) -> AvroType:
    match schema:
        case str() if schema in _DTYPE_BY_KIND:
            return AvroType(schema)
        case str():
            return _find_named_type(schema, namespace, named_types)
        case list():
            result = AvroType("union", children=tuple(_parse_type(item, namespace, named_types) for item in schema))
            kinds = [branch.kind for branch in result.children]
            if "union" in kinds or kinds.count("null") > 1:
                raise ValueError("a union contains another union, or null twice")
        case {"type": "array" | "map" as kind}:
            item_type = _parse_type(schema["items" if kind == "array" else "values"], namespace, named_types)
            result = AvroType(kind, children=(item_type,), attributes=schema)
        case {"type": "record" | "error" | "enum" | "fixed"}:
            result = _parse_named_type(schema, namespace, named_types)
        case {"type": inner}:
            result = _parse_type(inner, namespace, named_types)
            is_primitive = isinstance(inner, str) and inner in _DTYPE_BY_KIND
            result = _add_logical_type(replace(result, attributes=schema)) if is_primitive else result
        case _:
            raise ValueError(f"{truncate_repr(schema)} is not a type")
    depth, type_count = result.depth_and_count
    if depth > MAX_DEPTH or type_count > MAX_TYPE_COUNT:
        raise AvroSchemaError(f"The Avro schema exceeds the limit of {MAX_DEPTH} levels or {MAX_TYPE_COUNT:,} types.")
    return result


def _find_named_type(name: str, namespace: str, named_types: dict[str, AvroType | None]) -> AvroType:
    full_name = f"{namespace}.{name}" if f"{namespace}.{name}" in named_types else name
    if full_name not in named_types:
        raise ValueError(f"the type {name!r} is not defined")
    if (named_type := named_types[full_name]) is None:
        raise AvroSchemaError(
            f"The Avro record {name!r} contains itself, and a column cannot have a recursive type. "
            "Decode such messages with a function as format=."
        )
    return named_type


def _parse_named_type(schema: dict[str, Any], namespace: str, named_types: dict[str, AvroType | None]) -> AvroType:
    qualifier, _, name = schema["name"].rpartition(".")
    namespace = qualifier or schema.get("namespace", namespace) or ""
    full_name = f"{namespace}.{name}".removeprefix(".")
    aliases = tuple(alias.rpartition(".")[2] for alias in schema.get("aliases", ()))
    result, named_types[full_name] = AvroType(schema["type"], name, aliases, attributes=schema), None
    if result.kind == "enum":
        result = replace(result, symbols=tuple(map(str, schema["symbols"])))
    elif result.kind == "fixed":
        if not 0 <= (size := int(schema["size"])) < 2**31:
            raise ValueError(f"the size of {name!r} is {size}")
        result = _add_logical_type(replace(result, size=size))
    else:
        fields = tuple(
            AvroField(
                item["name"],
                _parse_type(item["type"], namespace, named_types),
                item.get("default", NO_DEFAULT),
                tuple(item.get("aliases", ())),
            )
            for item in schema["fields"]
        )
        if len({field.name for field in fields}) < len(fields):
            raise ValueError(f"the record {name!r} has two fields with the same name")
        result = replace(result, kind="record", fields=fields)
    named_types[full_name] = result
    return result


def _add_logical_type(base: AvroType) -> AvroType:
    """As the specification requires, an unknown or invalid logical type is ignored."""
    name, precision, scale = (base.attributes.get(key, 0) for key in ("logicalType", "precision", "scale"))
    if name == "decimal" and base.kind in ("bytes", "fixed"):
        is_valid = type(precision) is type(scale) is int and 0 <= scale <= precision and 0 < precision <= 1000
        return replace(base, logical_type=name, precision=precision, scale=scale) if is_valid else base
    is_temporal = name in TEMPORAL_TYPES and TEMPORAL_TYPES[name].kind == base.kind
    is_valid = is_temporal or (name, base.kind, base.size) in (("uuid", "fixed", 16), ("duration", "fixed", 12))
    return replace(base, logical_type=name) if is_valid else base
