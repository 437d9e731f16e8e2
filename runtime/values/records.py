"""The fields of a record, whatever its class: a mapping, dataclass, named tuple, struct, pydantic model or tuple."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any

from tidegate.runtime.values.scalars import SCALAR_TYPES, is_scalar


def cache_by_type[T](function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Memoize a function of a class. The bound lets classes that are no longer used be collected."""
    return lru_cache(4096)(function)


@cache_by_type
def get_field_attributes(record_type: Any) -> dict[str, str]:
    """Return the attribute that holds each field, or an empty dict if `record_type` does not declare its fields."""
    if hasattr(record_type, "__struct_fields__") and hasattr(record_type, "_attributes"):  # A `Row`.
        return dict(record_type._attributes)
    if dataclasses.is_dataclass(record_type):
        return {field.name: field.name for field in dataclasses.fields(record_type)}
    if hasattr(record_type, "__attrs_attrs__"):
        return {field.name: field.name for field in record_type.__attrs_attrs__}
    declarations = (getattr(record_type, name, ()) for name in ("__struct_fields__", "__pydantic_fields__", "_fields"))
    return {name: name for name in next(filter(None, declarations), ())}


def has_named_fields(record_type: type) -> bool:
    return issubclass(record_type, Mapping) or bool(get_field_attributes(record_type))


def record_to_dict(record: Any) -> dict[Any, Any]:
    """Return a record's fields by name."""
    if isinstance(record, Mapping):
        return dict(record)
    if attributes := get_field_attributes(type(record)):
        fields = {name: getattr(record, attribute) for name, attribute in attributes.items()}
        return fields | record.model_extra if _allows_extra_fields(type(record)) else fields
    if isinstance(record, tuple | list):
        return {f"column_{position}": value for position, value in enumerate(record)}
    return dict(vars(record)) if getattr(record, "__dict__", None) and not is_scalar(record) else {"value": record}


def to_columns(records: Sequence[Any]) -> dict[str, Sequence[Any]]:
    """Return each field's values, with None where a record lacks the field."""
    record_types = set(map(type, records))
    if len(record_types) == 1:
        first = records[0]
        if isinstance(first, dict):
            return {str(name): [r.get(name) for r in records] for name in dict.fromkeys(chain.from_iterable(records))}
        if (attributes := get_field_attributes(type(first))) and not _allows_extra_fields(type(first)):
            return {name: list(map(attrgetter(attribute), records)) for name, attribute in attributes.items()}
        if isinstance(first, tuple | list) and len(set(map(len, records))) == 1:
            return {f"column_{position}": values for position, values in enumerate(zip(*records))}
    if record_types <= SCALAR_TYPES:
        return {"value": records} if records else {}
    return to_columns(list(map(record_to_dict, records)))


@cache_by_type
def _allows_extra_fields(record_type: Any) -> bool:
    return (
        hasattr(record_type, "__pydantic_fields__") and getattr(record_type, "model_config", {}).get("extra") == "allow"
    )
