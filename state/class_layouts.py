"""The fields of the user's classes in state, and the edits to them that saved objects survive."""

import dataclasses
from typing import Any, Literal

import msgspec

from tidegate.state.signatures import SignatureChange

type ClassKind = Literal["dataclass", "NamedTuple", "msgspec.Struct", "class"]

# These are pickled as constructor arguments, and the other kinds as attributes.
_POSITIONAL_KINDS = "NamedTuple", "msgspec.Struct"


class ClassLayout(msgspec.Struct, frozen=True):
    kind: ClassKind = "class"  # Only the other kinds can fill in a default.
    fields: list[str] = []  # Empty for a class that declares none, or that pickles itself.
    defaulted_fields: list[str] = []


type SavedClasses = dict[str, ClassLayout]  # By "module:qualified name".


def format_class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def describe_class(cls: Any) -> ClassLayout:
    if dataclasses.is_dataclass(cls):
        hooks = (getattr(cls, name, None) for name in ("__setstate__", "__reduce__", "__reduce_ex__"))
        if any(getattr(hook, "__module__", None) not in (None, "dataclasses") for hook in hooks):
            return ClassLayout()
        fields = dataclasses.fields(cls)
        defaulted = [f.name for f in fields if not (f.default is f.default_factory is dataclasses.MISSING)]
        return ClassLayout("dataclass", [field.name for field in fields], defaulted)
    if issubclass(cls, msgspec.Struct):
        names = list(cls.__struct_fields__)
        return ClassLayout("msgspec.Struct", names, names[len(names) - len(cls.__struct_defaults__) :])
    if issubclass(cls, tuple) and hasattr(cls, "_field_defaults"):
        return ClassLayout("NamedTuple", list(cls._fields), list(cls._field_defaults))
    attrs_names = [attribute.name for attribute in getattr(cls, "__attrs_attrs__", ())]
    return ClassLayout("class", sorted(attrs_names or getattr(cls, "__pydantic_fields__", [])))


def compare_class(name: str, saved_layout: ClassLayout, layout: ClassLayout | None) -> SignatureChange:
    """Return what a restore does with objects that were saved with `saved_layout`. None is a missing class."""
    name = name.replace(":", ".")
    if layout is None:
        return SignatureChange([f"Its state has objects of the class {name}, which this job does not define."], [])
    if saved_layout.kind != layout.kind and (
        saved_layout.kind in _POSITIONAL_KINDS or layout.kind in _POSITIONAL_KINDS
    ):
        return SignatureChange(
            [f"The class {name} was saved as a {saved_layout.kind}, and is now a {layout.kind}."], []
        )
    if not (saved_fields := saved_layout.fields) or not layout.fields or saved_fields == layout.fields:
        return SignatureChange([], [])
    added = [field for field in layout.fields if field not in saved_fields]
    removed = [field for field in saved_fields if field not in layout.fields]
    is_appended = layout.fields[: len(saved_fields)] == saved_fields
    if layout.kind == "class":
        reason = "Only a dataclass, a NamedTuple or a msgspec.Struct can gain a field."
    elif layout.kind in _POSITIONAL_KINDS and not is_appended:
        reason = "This class can gain fields only at its end."
    elif added and removed:
        reason = "A renamed field would lose its value. Add fields in one edit, and remove fields in another."
    elif required := [field for field in added if field not in layout.defaulted_fields]:
        reason = f"Give the field {required[0]!r} a default."
    else:
        changes = [f"adds {name}.{field}" for field in added] + [f"removes {name}.{field}" for field in removed]
        return SignatureChange([], changes)
    saved, current = ", ".join(saved_fields), ", ".join(layout.fields)
    return SignatureChange(
        [f"The class {name} was saved with the fields ({saved}), and now has ({current}). {reason}"], []
    )
