"""State outlives edits to the user's classes, and moves of Tidegate's own."""

import copy
import pickle
import sys
from collections import namedtuple
from dataclasses import astuple, field, make_dataclass
from decimal import Decimal
from types import ModuleType

import msgspec
import numpy as np
import pytest

import tidegate as tg
from tidegate.runtime.rows import get_row_type
from tidegate.state.errors import RestoreError
from tidegate.state.stored_values import deserialize_state, serialize_state

DATACLASS_OPTIONS = [{}, {"slots": True}, {"frozen": True}, {"frozen": True, "slots": True}]


@pytest.fixture
def define_class(monkeypatch):
    """Return a function that makes a class the current `models.Profile`."""
    monkeypatch.setitem(sys.modules, "models", module := ModuleType("models"))

    def set_class(cls):
        cls.__module__, module.Profile = "models", cls
        return cls

    return set_class


@pytest.mark.parametrize("options", DATACLASS_OPTIONS)
def test_dataclass_gains_and_loses_fields_at_any_position(define_class, options):
    saved = serialize_state([define_class(make_dataclass("Profile", ["count", "total"], **options))(2, 5)])
    fields = ["count", ("refunds", int, 0), ("total", int, 0), ("recent", list, field(default_factory=list))]
    new_class = define_class(make_dataclass("Profile", fields, **options))

    [profile] = deserialize_state(*saved)

    assert astuple(profile) == (2, 0, 5, [])
    assert copy.copy(profile) == profile == new_class(2, 0, 5)
    assert define_class(make_dataclass("Profile", ["total"], **options))(5) == deserialize_state(*saved)[0]


@pytest.mark.parametrize("saved_options", DATACLASS_OPTIONS[:3])
@pytest.mark.parametrize("options", DATACLASS_OPTIONS)
def test_dataclass_options_can_change(define_class, saved_options, options):
    saved = serialize_state(define_class(make_dataclass("Profile", ["count", "total"], **saved_options))(2, 5))

    assert define_class(make_dataclass("Profile", ["count", "total"], **options))(2, 5) == deserialize_state(*saved)


@pytest.mark.parametrize(
    ("fields", "message"),
    [(["count", "total", "refunds"], "Give the field 'refunds' a default"), (["count", ("sum", int, 0)], "renamed")],
)
def test_dataclass_edit_that_would_lose_or_invent_values_is_refused(define_class, fields, message):
    saved = serialize_state(define_class(make_dataclass("Profile", ["count", "total"]))(1, 5))
    define_class(make_dataclass("Profile", fields))

    with pytest.raises(RestoreError, match=message):
        deserialize_state(*saved)


@pytest.mark.parametrize("step", [1, -1])
def test_change_between_dataclass_and_named_tuple_is_refused(define_class, step):
    old_class, new_class = [make_dataclass("Profile", ["count"]), namedtuple("Profile", ["count"])][::step]
    saved = serialize_state(define_class(old_class)(1))
    define_class(new_class)

    with pytest.raises(RestoreError, match=r"models\.Profile was saved as a \w+, and is now a"):
        deserialize_state(*saved)


@pytest.mark.parametrize(
    "create_class",
    [
        lambda names: namedtuple("Profile", names, defaults=[0] * len(names)),
        lambda names: msgspec.defstruct("Profile", [(name, int, 0) for name in names]),
    ],
)
def test_positional_class_gains_fields_only_at_its_end(define_class, create_class):
    saved = serialize_state(define_class(create_class(["number", "total"]))(1, 5))

    assert define_class(create_class(["number", "total", "refunds"]))(1, 5, 0) == deserialize_state(*saved)
    define_class(create_class(["number", "refunds", "total"]))
    with pytest.raises(RestoreError, match="only at its end"):
        deserialize_state(*saved)


def test_library_values_are_stored_as_by_pickle_and_are_not_recorded():
    value = [..., Decimal(1), np.float64(2), 1j, int, len, tg.Window(0, 1), get_row_type(("a",))(1)]

    assert serialize_state(value) == (pickle.dumps(value, protocol=5), {})


def test_tidegate_classes_are_found_by_tag_whatever_module_is_stored():
    value = [tg.Window(0, 1), get_row_type(("a",))(1)]
    content = serialize_state(value)[0]

    assert b"tidegate.runtime." in content
    assert deserialize_state(content.replace(b"tidegate.runtime.", b"tidegate.renamed."), {}) == value
