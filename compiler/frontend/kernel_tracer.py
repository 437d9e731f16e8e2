"""Turns a function into the IR of a kernel. The function uses the intrinsics of this module for input and output."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

from tidegate.compiler import shapes
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend import layout
from tidegate.compiler.frontend.captures import Captures
from tidegate.compiler.frontend.foreign_calls import Intrinsic
from tidegate.compiler.frontend.statements import FunctionTracer
from tidegate.compiler.frontend.values import NONE_VALUE, Cell, Constant, Mutable, Value, get_type
from tidegate.compiler.ir import Node, Program
from tidegate.compiler.shapes import EMPTY_UNION, Shape

_MAX_PASSES = 2 * shapes.MAX_ALTERNATIVES
_PASSES_BEFORE_PROBE = 3


@dataclass(frozen=True)
class Signature:
    """The shapes of a kernel's variables. The words of each group are consecutive, in the order of its dict."""

    inputs: Mapping[str, Shape]
    state: Mapping[str, Shape]  # Variables in the record's row of a `StateTable`.
    outputs: Mapping[str, Shape]


@dataclass(frozen=True)
class TracedKernel:
    program: Program
    signature: Signature
    captures: Captures


def trace_kernel(
    function: Callable[[], Any],
    inputs: Mapping[str, Shape],
    state: Mapping[str, Shape],
    overrides: Mapping[Any, Any],
    captures: Captures,
) -> TracedKernel:
    """Evaluate `function` until the shapes of its state and outputs no longer widen. It fills `captures`."""
    signature, compiles_handlers = Signature(inputs, state, {}), True
    for pass_index in range(_MAX_PASSES):
        tracer = KernelTracer(signature, overrides, captures, compiles_handlers)
        try:
            tracer.trace_record(function)
        except UnsupportedCodeError:
            if not tracer.has_handlers:
                raise
            signature, compiles_handlers = Signature(inputs, state, {}), False  # A handler may be the only obstacle.
            continue
        is_stable = tracer.state_shapes == signature.state and not tracer.has_outdated_output
        signature = Signature(inputs, tracer.state_shapes, tracer.output_shapes)
        if is_stable:
            return TracedKernel(tracer.program, signature, captures)
        if pass_index == _PASSES_BEFORE_PROBE:
            signature = replace(signature, state=_probe_state_shapes(function, tracer, overrides, compiles_handlers))
    raise UnsupportedCodeError("the state has no fixed size")


def _probe_state_shapes(
    function: Callable[[], Any], tracer: KernelTracer, overrides: Mapping[Any, Any], compiles_handlers: bool
) -> dict[str, Shape]:
    """Return state shapes that later passes would reach. Each pass here starts from only the newest alternatives.

    A list that grows gains one length in each pass, so passes over all of its lengths take cubic time in total.
    """
    inputs, known_shapes, reached_shapes = tracer.signature.inputs, tracer.signature.state, tracer.state_shapes
    for _ in range(_MAX_PASSES):
        new_shapes = {name: shapes.subtract_shape(shape, known_shapes[name]) for name, shape in reached_shapes.items()}
        tracer = KernelTracer(Signature(inputs, new_shapes, {}), overrides, Captures(), compiles_handlers)
        try:
            tracer.trace_record(function)
        except UnsupportedCodeError:
            break
        known_shapes = reached_shapes
        reached_shapes = {
            name: shapes.unify_shapes([shape, tracer.state_shapes[name]]) for name, shape in known_shapes.items()
        }
        if reached_shapes == known_shapes:
            break
    return reached_shapes


class KernelTracer(FunctionTracer):
    def __init__(
        self, signature: Signature, overrides: Mapping[Any, Any], captures: Captures, compiles_handlers: bool
    ) -> None:
        super().__init__(overrides, captures, compiles_handlers)
        self.signature = signature
        self.state_shapes, self.output_shapes = dict(signature.state), dict(signature.outputs)
        self.emitted_names = set[str]()
        self.has_outdated_output = False  # An output has widened after a value was emitted in its narrower layout.
        self.inputs = self.load_variables("input", signature.inputs)
        self._initial_state = self.load_variables("load_state", signature.state)
        self.state_cells: dict[str, Cell] = {
            name: self.create_cell(value) for name, value in self._initial_state.items()
        }

    def load_variables(self, operation: str, variables: Mapping[str, Shape], *arguments: Node) -> dict[str, Value]:
        words = (self.program.add_node(operation, "i64", *arguments, attribute=index) for index in count())
        return {name: layout.decode_value(self, shape, words) for name, shape in variables.items()}

    def trace_record(self, function: Callable[[], Any]) -> None:
        try:
            self.call_function(function)
        except RecursionError:
            raise UnsupportedCodeError("the function is nested too deeply") from None
        if not self.predicate:
            raise UnsupportedCodeError("the function raises an exception for every record of this type")
        self._store_state()

    def _store_state(self) -> None:
        """Write the state after the last guard, so that an abandoned record has no effect."""
        for name, cell in self.state_cells.items():
            shape = layout.infer_shape(self, cell.value, self.predicate)
            self.state_shapes[name] = shapes.unify_shapes([self.state_shapes[name], shape])
        layout.reject_aliases(self, [cell.value for cell in self.state_cells.values()])
        if self.state_shapes == self.signature.state:
            indices = count()
            for name, shape in self.state_shapes.items():
                words = layout.encode_value(self, self.state_cells[name].value, shape, self.predicate)
                for word, index in zip(words, islice(indices, len(words))):
                    if (word.operation, word.attribute) != ("load_state", index):
                        self.program.add_effect("store_state", "void", word, attribute=index)


@Intrinsic
def read_input(tracer: KernelTracer, name: Constant) -> Value:
    if name.value not in tracer.inputs:
        raise UnsupportedCodeError(f"the {name.value} is not available to compiled code")
    return tracer.inputs[name.value]


@Intrinsic
def read_constant_input(tracer: KernelTracer, name: Constant) -> Value:
    """Like `read_input`, but a function that modifies the value is unsupported."""
    for _, instance in layout.iter_objects(tracer, tracer.inputs[name.value], tracer.predicate):
        if isinstance(instance, Mutable):
            instance.is_captured = True
    return tracer.inputs[name.value]


@Intrinsic
def read_state(tracer: KernelTracer, name: Constant) -> Value:
    return _get_state_cell(tracer, name).value


@Intrinsic
def read_state_at(tracer: KernelTracer, name: Constant, slot: Value) -> Value:
    """Return the value that the variable `name` had in the row `slot` before the current record."""
    valid_slot = tracer.apply("select", tracer.get_predicate_node(), tracer.to_node(slot), 0)
    return tracer.load_variables("load_state_at", tracer.signature.state, valid_slot)[name.value]


@Intrinsic
def write_state(tracer: KernelTracer, name: Constant, value: Value) -> Value:
    tracer.write_cell(_get_state_cell(tracer, name), value)
    return NONE_VALUE


def _get_state_cell(tracer: KernelTracer, name: Constant) -> Cell:
    if name.value not in tracer.state_cells:
        raise UnsupportedCodeError("a state is used that does not belong to the step")
    return tracer.state_cells[name.value]


@Intrinsic
def emit_value(tracer: KernelTracer, name: Constant, value: Value) -> Value:
    """Append a copy of `value` to the output `name`."""
    known_shape = tracer.output_shapes.get(name.value, EMPTY_UNION)
    shape = shapes.unify_shapes([known_shape, layout.infer_shape(tracer, value, tracer.predicate)])
    tracer.has_outdated_output |= name.value in tracer.emitted_names and shape != known_shape
    tracer.output_shapes[name.value] = shape
    tracer.emitted_names.add(name.value)
    layout.reject_aliases(tracer, [value], allows_captured=True)
    words = layout.encode_value(tracer, value, shape, tracer.predicate)
    tracer.program.add_effect("emit", "void", tracer.get_predicate_node(), *words, attribute=name.value)
    return NONE_VALUE


@Intrinsic
def call_for_iteration(tracer: KernelTracer, function: Value, *arguments: Value) -> Value:
    """Call `function`, whose result the caller iterates at once and without effects. None becomes an empty list."""
    outer_depth, tracer.lazy_result_depth = tracer.lazy_result_depth, tracer.call_depth + 1
    result = tracer.call_value(function, list(arguments))
    tracer.lazy_result_depth = outer_depth
    return tracer.map_alternatives(
        lambda item: tracer.call_function(list) if get_type(item) is type(None) else item, result
    )
