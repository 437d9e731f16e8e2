"""Functions that only compiled code can call. The `stdlib` package is written with them."""

from typing import Any

from tidegate.compiler import shapes
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend import arithmetic, foreign_calls, layout
from tidegate.compiler.frontend.foreign_calls import Intrinsic
from tidegate.compiler.frontend.tracer import Tracer, get_shape
from tidegate.compiler.frontend.values import Constant, Generator, Scalar, Value, get_type


@Intrinsic
def call_native(tracer: Tracer, name: Constant, shape: Constant, *arguments: Value) -> Value:
    return foreign_calls.call_native(tracer, name.value, shape.value, *arguments)


@Intrinsic
def call_python(tracer: Tracer, function: Constant, shape: Constant, /, *arguments: Value, **keywords: Value) -> Value:
    return foreign_calls.call_python(tracer, function.value, shape.value, *arguments, **keywords)


@Intrinsic
def mark_pure(tracer: Tracer, function: Constant) -> Value:
    return Constant(foreign_calls.PureFunction(function.value))


@Intrinsic
def apply_float_intrinsic(tracer: Tracer, name: Constant, number: Value) -> Value:
    """Apply the LLVM intrinsic `name` to a float."""
    return Scalar(shapes.FLOAT, tracer.apply(name.value, tracer.to_node(number)))


@Intrinsic
def truncate_float(tracer: Tracer, number: Value) -> Value:
    node = tracer.to_node(number)
    tracer.abandon_if(tracer.apply("fcmp uge", tracer.apply("llvm.fabs", node), 2.0**63))
    return Scalar(shapes.INT, tracer.program.add_node("llvm.fptosi.sat.i64.f64", "i64", node))


@Intrinsic
def to_word(tracer: Tracer, time: Value) -> Value:
    """Return the integer that represents a datetime, date or timedelta."""
    return Scalar(shapes.INT, tracer.to_node(time))


@Intrinsic
def from_word(tracer: Tracer, shape: Constant, word: Value) -> Value:
    """Return the datetime, date or timedelta of `shape` that the integer `word` represents."""
    return tracer.map_alternatives(
        lambda number: arithmetic.create_time(tracer, shape.value, tracer.to_node(number)), word
    )


@Intrinsic
def get_time_shape(tracer: Tracer, time: Value) -> Value:
    return Constant(get_shape(time))


@Intrinsic
def get_datetime_shape(tracer: Tracer, timezone: Value) -> Value:
    """Return the shape of datetimes in `timezone`."""
    constant: Any = timezone
    if not isinstance(timezone, Constant) or not (constant.value is None or shapes.is_utc(constant.value)):
        raise UnsupportedCodeError("a datetime has a time zone other than UTC")
    return Constant(shapes.ScalarShape(shapes.EPOCH.__class__, constant.value))


@Intrinsic
def require_type(tracer: Tracer, description: Constant, value: Value, *types: Constant) -> Value:
    """Return `value` if it has one of `types`. `description` names the operation that needs it."""
    return tracer.map_alternatives(
        lambda item: (
            item
            if any(get_type(item) is expected.value for expected in types)
            else tracer.reject_operands(description.value, item)
        ),
        value,
    )


@Intrinsic
def call_at_compile_time(tracer: Tracer, function: Constant, *arguments: Value) -> Value:
    """Call a pure function whose arguments are constants."""
    for argument in arguments:
        if not isinstance(argument, Constant):
            raise UnsupportedCodeError("a name or pattern is not a constant")
        tracer.captures.watch_container(argument.value)
    return foreign_calls.fold_constants(tracer, function.value, *arguments)


@Intrinsic
def force_attribute(tracer: Tracer, target: Value, name: Constant, value: Value) -> Value:
    """Replace an existing field of an object, even a frozen one."""

    def replace_field(fields: dict[Any, Value]) -> Value:
        if name.value not in fields:
            raise UnsupportedCodeError(f"{name.value} is not a field")
        fields[name.value] = value
        return value

    return tracer.map_alternatives(lambda instance: tracer.modify_object(instance, replace_field), target)


@Intrinsic
def copy_value(tracer: Tracer, value: Value) -> Value:
    """Return a deep copy of `value`."""
    return layout.copy_value(tracer, value)


@Intrinsic
def has_type(tracer: Tracer, value: Value, classes: Constant) -> Value:
    """Like `isinstance`, but false for a generator or another value whose type the compiler does not model."""
    return tracer.map_alternatives(lambda item: Constant(issubclass(get_type(item), classes.value)), value)


@Intrinsic
def is_generator(tracer: Tracer, value: Value) -> Value:
    return tracer.map_alternatives(lambda item: Constant(isinstance(item, Generator)), value)


@Intrinsic
def is_iterator(tracer: Tracer, value: Value) -> Value:
    return tracer.map_alternatives(lambda item: Constant(isinstance(item, Generator) and not item.is_view), value)


@Intrinsic
def reject_code(tracer: Tracer, reason: Constant) -> Value:
    """Make the function unsupported if this call is reachable."""
    raise UnsupportedCodeError(reason.value)


@Intrinsic
def raise_exception(tracer: Tracer, exception_type: Constant) -> Value:
    """Raise what CPython raises here. A `raise` statement outside the user's code only abandons the record."""
    return tracer.raise_exception(exception_type.value)


@Intrinsic
def call_without_handlers(tracer: Tracer, function: Value, /, *arguments: Value, **keywords: Value) -> Value:
    """Call `function`, and abandon the record if it raises."""
    with tracer.use_handlers(()):
        return tracer.call_value(function, list(arguments), keywords)


@Intrinsic
def is_constant(tracer: Tracer, value: Value) -> Value:
    return Constant(isinstance(value, Constant))
