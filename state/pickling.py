"""Pickling of records and state. Classes are pickled by reference, so stored data contains no code."""

import io
import pickle
import sys
from typing import Any

from tidegate.state.errors import RestoreError

# Classes serialized with the job's plan. Some, such as those defined in a function, cannot be imported.
_registered_classes: dict[tuple[str, str], type] = {}


def register_class(cls: type) -> None:
    """Register `cls` so that pickles can refer to it by module and qualified name."""
    _registered_classes[cls.__module__, cls.__qualname__] = cls


def find_registered_class(module: str, name: str) -> type | None:
    return _registered_classes.get((module, name))


def shipped_class(module: str, name: str) -> type:
    if (module, name) not in _registered_classes:
        raise RestoreError(
            f"Cannot deserialize state: class `{module}.{name}` is not defined in this job. "
            "Define it under the same module and name."
        )
    return _registered_classes[module, name]


def is_importable(cls: type) -> bool:
    resolved: Any = sys.modules.get(cls.__module__)
    for part in cls.__qualname__.split("."):
        resolved = getattr(resolved, part, None)
    return resolved is cls


class _ClassReferencePickler(pickle.Pickler):
    classes: set[type]

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj.__module__ != "builtins":
            self.classes.add(obj)
            if not is_importable(obj):
                register_class(obj)
                return shipped_class, (obj.__module__, obj.__qualname__)
        return NotImplemented


def serialize_value(value: Any) -> bytes:
    try:
        return pickle.dumps(value, protocol=5)
    except pickle.PicklingError:
        return serialize_recording_classes(value, set())


def serialize_recording_classes(value: Any, classes: set[type]) -> bytes:
    """Pickle `value` and add its classes to `classes`. Supports non-importable classes, at a Python call per object."""
    file = io.BytesIO()
    pickler = _ClassReferencePickler(file, protocol=5)
    pickler.classes = classes
    pickler.dump(value)
    return file.getvalue()


deserialize_value = pickle.loads
