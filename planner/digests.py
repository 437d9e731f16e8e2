"""Digests of what a step computes. They are equal in every process, unlike a pickle or the `repr` of a set."""

import hashlib
import hmac
import io
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from functools import partial
from itertools import islice
from operator import attrgetter, itemgetter
from os import PathLike
from types import CodeType, FunctionType, MethodType
from typing import Any

import polars as pl

from tidegate.connectors.memory import ListSource
from tidegate.planner.logical import LogicalNode
from tidegate.runtime.sink import Sink
from tidegate.runtime.source import Source

_MAX_DEPTH = 6
_MAX_SETTINGS = 10_000  # A connector with more values than this holds data.
_SCALAR_TYPES = str, bytes, int, float, type(None)


def compute_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def compute_expression_digest(expression: pl.Expr) -> str:
    """It covers the options that `str` omits, but differs between Polars versions."""
    try:
        tree = json.loads(expression.meta.undo_aliases().meta.serialize(format="json"), object_hook=_normalize_function)
    except pl.exceptions.PolarsError:
        tree = str(expression)
    return compute_digest(tree)


def _normalize_function(tree: dict[str, Any]) -> dict[str, Any]:
    match tree:
        case {"function": list()}:  # A pickled Python function, whose body may change.
            return tree | {"function": None}
        case {"function": {"Boolean": {"IsIn": _}}, "input": [operand, {"Literal": {"Scalar": {"List": encoded}}}]}:
            members = pl.read_ipc_stream(io.BytesIO(bytes(encoded))).rows()  # They may come from a set.
            return tree | {"input": [operand, sorted(map(repr, members))]}
    return tree


def compute_node_digest(node: LogicalNode, *, includes_variables: bool) -> str:
    """`includes_variables` adds the scalars in Python functions' closures, defaults, globals and attributes."""
    ignored_names = "inputs", "name", "has_explicit_name", "splits"
    values = [getattr(node, field.name) for field in fields(node) if field.name not in ignored_names]
    return compute_digest([type(node).__name__, *_iter_contents(values, includes_variables, _MAX_DEPTH)])


def compute_function_digest(function: object) -> str:
    return compute_digest(list(_iter_contents(function, True, _MAX_DEPTH)))


def compute_connector_digest(connector: Source[Any] | Sink[Any], secret: bytes) -> str:
    """The settings can include a password, so the digest is keyed with the cluster's `secret`."""
    attributes = {} if isinstance(connector, ListSource) else vars(connector)  # Its attributes are its records.
    contents = [type(connector).__qualname__, *islice(_iter_contents(attributes, True, _MAX_DEPTH), _MAX_SETTINGS)]
    return hmac.new(secret, repr(contents).encode(), "sha256").hexdigest()[:16]


def _iter_contents(value: Any, includes_variables: bool, depth: int) -> Iterator[Any]:
    members: list[Any] = []
    if isinstance(value, _SCALAR_TYPES):
        yield value
    elif isinstance(value, attrgetter | itemgetter):
        yield repr(value)
    elif isinstance(value, PathLike):
        yield value.__fspath__()
    elif isinstance(value, pl.Expr):
        yield compute_expression_digest(value)
    elif isinstance(value, Source | Sink):
        yield value.describe()
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names
        members = list(value.co_consts)
    elif isinstance(value, FunctionType):
        members = [value.__code__, *(_list_variables(value) if includes_variables else ())]
    elif isinstance(value, MethodType):
        members = [value.__func__, value.__self__]
    elif isinstance(value, list | tuple):
        members = list(value)
    elif isinstance(value, dict):
        members = [*value, *value.values()]
    elif isinstance(value, partial):
        members = [value.func, *(_select_scalars([*value.args, *value.keywords.values()]) * includes_variables)]
    else:
        yield getattr(value, "__qualname__", type(value).__qualname__)
        attributes = list(getattr(value, "__dict__", {}).values())
        is_engine_object = type(value).__module__.startswith("tidegate.")
        members = attributes if is_engine_object else _select_scalars(attributes) * includes_variables
    for member in members if depth else ():
        yield from _iter_contents(member, includes_variables, depth - 1)


def _list_variables(function: FunctionType) -> list[Any]:
    values = [*(function.__defaults__ or ()), *map(function.__globals__.get, function.__code__.co_names)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable is not assigned yet.
            values.append(cell.cell_contents)
    return _select_scalars(values)


def _select_scalars(values: list[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, _SCALAR_TYPES)]
