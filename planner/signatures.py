"""The parts from which nodes build their state signatures. Their output is a stored format."""

import dis
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import polars as pl

from tidegate.planner.digests import compute_expression_digest, compute_function_digest
from tidegate.runtime.fields import Field
from tidegate.runtime.process.binding import StateBinder
from tidegate.runtime.process.states import State, StateScope
from tidegate.runtime.windows.folds import Fold
from tidegate.state.signatures import StateSignature

if TYPE_CHECKING:
    from tidegate.runtime.windows.aggregates import Aggregate


def describe_field(field: Field | None) -> Any:
    """A function is identified by its name, because its body may change.

    An expression's digest is stored under the Polars version, so after an upgrade only its columns are compared.
    """
    if field is None or not isinstance(field.spec, pl.Expr):
        return field and str(field)
    columns = ", ".join(field.spec.meta.root_names())
    return {"expression of": columns, f"Polars {pl.__version__}": compute_expression_digest(field.spec)}


def describe_aggregates(aggregates: Mapping[str, Aggregate]) -> StateSignature:
    return {
        name: {"function": type(aggregate).__name__, "field": describe_field(aggregate.field)}
        for name, aggregate in aggregates.items()
    }


def describe_accumulators(aggregates: Mapping[str, Aggregate]) -> StateSignature:
    """Add to `describe_aggregates` what a restore needs to match saved accumulators to edited `aggregates`."""
    descriptions = describe_aggregates(aggregates)
    for name, aggregate in aggregates.items():
        descriptions[name]["width"] = len(aggregate.accumulator_fields)
        if aggregate.field and not aggregate.field.columnar:
            descriptions[name]["code"] = compute_function_digest(aggregate.field.spec)
    return descriptions


def describe_fold(fold: Fold) -> StateSignature:
    return {"fold": repr(fold), "field": describe_field(getattr(fold, "_field", None))}


def describe_states(functions: Iterable[Any], prefix: str = "") -> dict[str, str]:
    """Return the type and scope of each state that the user's `functions` declare."""
    binder, declared = StateBinder(), dict[str, str]()
    for function in functions:
        binder.bind_function(function, {name: StateScope() for name in ("key", "window", "broadcast")})
        declared.update(_iter_states_declared_in_open(getattr(function, "__self__", function)))
    declared |= {name: type(state).__name__ for name, state in binder.states.items()}
    scopes = {name: f" per {state._scope_name}" for name, state in binder.states.items() if state._scope_name != "key"}
    return {prefix + name: type_name + scopes.get(name, "") for name, type_name in declared.items()}


def _iter_states_declared_in_open(function: Any) -> Iterator[tuple[str, str]]:
    """Find each `self.name = tg.ValueState(...)` in the bytecode, because only a worker may call `open`."""
    code = getattr(getattr(function, "open", None), "__code__", None)
    instructions: Iterable[dis.Instruction] = dis.get_instructions(code) if code else ()
    type_names, type_name = {state_type.__name__ for state_type in State.__subclasses__()}, None
    for instruction in instructions:
        if instruction.opname.startswith("STORE_"):
            if type_name and instruction.opname == "STORE_ATTR":
                yield instruction.argval, type_name
            type_name = None
        elif instruction.opname in ("LOAD_ATTR", "LOAD_GLOBAL") and instruction.argval in type_names:
            type_name = instruction.argval
