"""Loops whose iteration count is unknown at compile time."""

from collections.abc import Callable, Iterable

from tidegate.compiler import shapes
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend.layout import decode_value, encode_value, infer_shape, iter_objects
from tidegate.compiler.frontend.predicates import FALSE
from tidegate.compiler.frontend.tracer import Tracer
from tidegate.compiler.frontend.values import Cell, Mutable, Opaque, Value
from tidegate.compiler.shapes import Shape

# A record that needs more iterations runs in CPython, where other threads can run and an endless loop is reported.
_MAX_ITERATIONS = 1 << 20
_MAX_PASSES = 6
_MAX_UNROLLED_ITERATIONS = 16
_LOOP_VARIABLE = Opaque("a container or object that changes in a loop of variable length")


def trace_loop(tracer: Tracer, run_iteration: Callable[[], None]) -> None:
    """Repeat `run_iteration` until it jumps out of the loop.

    The variables that an iteration changes are kept in registers. Their shapes are found by evaluating the iteration
    until no shape widens. The last iteration's values remain valid after the loop. If no registers can hold
    them, as for a list that grows, the loop is unrolled, and a record that needs more iterations is abandoned.
    """
    entry_predicate, entry_jumps = tracer.predicate, list(tracer.jumps)
    entry_values = {cell: cell.value for cell in tracer.cells}
    carried: dict[Cell, Shape | None] = {}
    for _ in range(_MAX_PASSES):
        first_index = len(tracer.program.nodes)
        try:
            widened = _trace_pass(tracer, run_iteration, entry_values, carried)
        except UnsupportedCodeError:
            if None not in carried.values():
                raise
            widened = None
        if widened == carried:
            return
        tracer.predicate, tracer.jumps = entry_predicate, list(entry_jumps)
        tracer.program.discard_effects(first_index)
        for cell, value in entry_values.items():
            cell.value = value
        if widened is None:
            break
        carried = widened
    for _ in range(_MAX_UNROLLED_ITERATIONS + 1):  # The last one can only leave the loop.
        if tracer.predicate != FALSE:
            run_iteration()
    tracer.abandon_path()


def _trace_pass(
    tracer: Tracer, run_iteration: Callable[[], None], cells: Iterable[Cell], carried: dict[Cell, Shape | None]
) -> dict[Cell, Shape | None]:
    """Return the shapes of those of `cells` that an iteration changes. If they equal `carried`, the loop is done."""
    entry_predicate, loop_id = tracer.predicate, object()
    _store_registers(tracer, carried, loop_id)
    tracer.program.add_effect("store_register", "void", tracer.program.add_constant(0), attribute=loop_id)
    tracer.program.add_effect("loop", "void", attribute=loop_id)
    for cell, shape in carried.items():
        cell.value = _LOOP_VARIABLE if shape is None else _load_registers(tracer, cell, shape, loop_id)
    start_values = {cell: cell.value for cell in cells}
    run_iteration()
    widened = dict(carried)
    for cell, value in start_values.items():
        if cell.value is not value and tracer.predicate != FALSE:
            known = carried[cell] if cell in carried else _infer_carried_shape(tracer, value, entry_predicate)
            new = _infer_carried_shape(tracer, cell.value, tracer.predicate)
            widened[cell] = known and new and shapes.unify_shapes([known, new])
    if widened == carried:
        _store_registers(tracer, carried, loop_id)
        count = tracer.apply("add", tracer.program.add_effect("load_register", "i64", attribute=loop_id), 1)
        tracer.program.add_effect("store_register", "void", count, attribute=loop_id)
        tracer.abandon_if(tracer.apply("icmp sgt", count, _MAX_ITERATIONS))
        tracer.program.add_effect("end_loop", "void", tracer.get_predicate_node(), attribute=loop_id)
        tracer.predicate = FALSE
    return widened


def _infer_carried_shape(tracer: Tracer, value: Value, predicate: int) -> Shape | None:
    """Return None if registers cannot hold `value`, because they would lose the identity of an object in it."""
    try:
        shape = infer_shape(tracer, value, predicate)
    except UnsupportedCodeError:
        return None
    return None if any(iter_objects(tracer, value, predicate)) else shape


def _store_registers(tracer: Tracer, carried: dict[Cell, Shape | None], loop_id: object) -> None:
    for cell, shape in carried.items():
        for index, word in enumerate(encode_value(tracer, cell.value, shape, tracer.predicate) if shape else ()):
            tracer.program.add_effect("store_register", "void", word, attribute=(loop_id, cell, index))


def _load_registers(tracer: Tracer, cell: Cell, shape: Shape, loop_id: object) -> Value:
    words = [
        tracer.program.add_effect("load_register", "i64", attribute=(loop_id, cell, index))
        for index in range(shapes.count_words(shape))
    ]
    # A struct of a mutable type is the contents of the object that owns `cell`, and not a new object.
    loaded = tracer.map_alternatives(
        lambda value: value.cell.value if isinstance(value, Mutable) else value,
        decode_value(tracer, shape, iter(words)),
    )
    # Paths that do not enter the loop keep the value that they had.
    skipped = tracer.predicates.subtract_paths(cell.predicate, tracer.predicate)
    return tracer.merge_values([(skipped, cell.value), (tracer.predicate, loaded)])
