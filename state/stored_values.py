"""Pickles of state, which a later version of the job or of Tidegate reads. docs/formats.md describes them."""

import copyreg
import dataclasses
import importlib
import io
import pickle
import pkgutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from operator import methodcaller
from typing import Any

from tidegate.state import pickling
from tidegate.state.class_layouts import ClassLayout, SavedClasses, compare_class, describe_class, format_class_name
from tidegate.state.errors import RestoreError

# A pickle's reference to Tidegate is resolved by its tag, which is the name, and never by the stored module path.
# Public names are tags too. To move one of these, change its entry.
_MODULES_BY_TAG = {
    "Row_": "tidegate.runtime.rows",  # A prefix, which is followed by the encoded column names.
    "attach_nanoseconds": "tidegate.runtime.values.nanoseconds",
    "expand_entries": "tidegate.runtime.compiled.snapshots",
    "shipped_class": "tidegate.state.pickling",
}
_LIBRARY_PACKAGES = {"tidegate", "numpy", "pandas", "polars", *sys.stdlib_module_names}
_reduce_object = methodcaller("__reduce_ex__", 5)


class _RecordingDispatchTable(dict[type, Callable[[Any], Any]]):
    """Collects the classes of the pickled objects, at one Python call per class."""

    def __missing__(self, cls: type) -> Callable[[Any], Any]:
        if issubclass(cls, type):
            raise KeyError(cls)
        return self.setdefault(cls, copyreg.dispatch_table.get(cls, _reduce_object))


def serialize_state(value: Any) -> tuple[bytes, SavedClasses]:
    """Return the pickle of `value`, and the layouts of the user's classes in it."""
    classes = _RecordingDispatchTable()
    try:
        pickler = pickle.Pickler(file := io.BytesIO(), protocol=5)
        pickler.dispatch_table = classes
        pickler.dump(value)
        content = file.getvalue()
    except pickle.PicklingError:
        content = pickling.serialize_recording_classes(value, all_classes := set[type]())
        classes.update(dict.fromkeys(all_classes, _reduce_object))
    return content, {format_class_name(cls): describe_class(cls) for cls in classes if _is_user_class(cls)}


def _is_user_class(cls: type) -> bool:
    package = cls.__module__.partition(".")[0]
    is_registered = pickling.find_registered_class(cls.__module__, cls.__qualname__) is cls
    # A class that cannot be found, such as that of a NumPy data type, is not pickled by name.
    is_named = is_registered or pickling.is_importable(cls)
    return is_named and package not in _LIBRARY_PACKAGES


def find_class_layout(name: str) -> ClassLayout | None:
    """Describe the class that workers would find under `name`. Of the script, they have only the job's classes."""
    module, _, qualified_name = name.partition(":")
    cls: Any = pickling.find_registered_class(module, qualified_name)
    if cls is None and module != "__main__":
        try:
            cls = pkgutil.resolve_name(name)
        except ImportError, AttributeError, ValueError:
            return None
    return describe_class(cls) if isinstance(cls, type) else None


def deserialize_state(content: bytes, saved_classes: SavedClasses) -> Any:
    with ExitStack() as class_patches:
        return _StateUnpickler(content, saved_classes, class_patches).load()


class _StateUnpickler(pickle.Unpickler):
    def __init__(self, content: bytes, saved_classes: SavedClasses, class_patches: ExitStack) -> None:
        super().__init__(io.BytesIO(content))
        self._saved_classes, self._class_patches = saved_classes, class_patches

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "tidegate":
            module = _MODULES_BY_TAG.get("Row_" if name.startswith("Row_") else name) or (
                "tidegate" if name in importlib.import_module("tidegate").__all__ else module
            )
        found = super().find_class(module, name)
        if found is pickling.shipped_class:
            return lambda *arguments: self._adapt_class(found(*arguments))
        return self._adapt_class(found) if isinstance(found, type) and _is_user_class(found) else found

    def _adapt_class(self, cls: type) -> type:
        """Until the pickle is loaded, make `cls` accept the fields that it had when it was saved."""
        layout = describe_class(cls)
        saved_layout = self._saved_classes.get(name := format_class_name(cls), ClassLayout(layout.kind))
        if conflicts := compare_class(name, saved_layout, layout).conflicts:
            raise RestoreError(f"{conflicts[0]} Revert the change, or discard the state with --drop-state STEP.")
        # The options `slots` and `frozen` change the pickled form, and their saved values are not recorded.
        if layout.kind == "dataclass" and (saved_layout.fields != layout.fields or _has_slots_or_is_frozen(cls)):
            if original := vars(cls).get("__setstate__"):
                self._class_patches.callback(setattr, cls, "__setstate__", original)
            else:
                self._class_patches.callback(delattr, cls, "__setstate__")
            # Format 1 did not record fields, so any new ones are assumed to be last.
            setattr(cls, "__setstate__", _build_state_setter(saved_layout.fields or layout.fields))  # noqa: B010
        return cls


def _has_slots_or_is_frozen(dataclass_type: Any) -> bool:
    return "__slots__" in vars(dataclass_type) or dataclass_type.__dataclass_params__.frozen


def _build_state_setter(saved_fields: list[str]) -> Callable[[Any, Any], None]:
    def set_state(instance: Any, state: Any) -> None:
        match state:
            case list():  # A frozen dataclass with slots.
                values = dict(zip(saved_fields, state))
            case (attributes, slots):
                values = (attributes or {}) | slots
            case _:
                values = dict(state)
        set_value, fields = partial(object.__setattr__, instance), dataclasses.fields(instance)
        for removed_name in {*saved_fields} - {field.name for field in fields}:
            values.pop(removed_name, None)
        for name, value in values.items():
            set_value(name, value)
        for field in (field for field in fields if field.name not in values):
            if field.default_factory is not dataclasses.MISSING:
                set_value(field.name, field.default_factory())
            elif field.default is not dataclasses.MISSING:
                set_value(field.name, field.default)

    return set_state
