"""Executes `try` and `raise`. A record whose exception reaches no compiled handler is abandoned."""

import ast
from collections.abc import Callable

from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend.expressions import ExpressionEvaluator
from tidegate.compiler.frontend.predicates import FALSE
from tidegate.compiler.frontend.scopes import UNBOUND
from tidegate.compiler.frontend.tracer import Handler
from tidegate.compiler.frontend.values import NONE_VALUE, Constant, Opaque, Struct, Value

_EXCEPTION = Opaque("using an exception object")


def execute_try(frame: ExpressionEvaluator, node: ast.Try, execute_block: Callable[[list[ast.stmt]], Value]) -> None:
    tracer = frame.tracer
    if not tracer.compiles_handlers:
        execute_block([*node.body, *node.orelse])
        return
    tracer.has_handlers = True
    handlers = [
        Handler(_list_exception_types(frame.evaluate_expression(clause.type)) if clause.type else (BaseException,))
        for clause in node.handlers
    ]
    with tracer.use_handlers((*handlers, *tracer.handlers)):
        execute_block(node.body)
    execute_block(node.orelse)
    exit_predicates = [tracer.predicate]
    for handler, clause in zip(handlers, node.handlers):
        tracer.predicate = FALSE
        tracer.join_jumps(handler, NONE_VALUE)
        if clause.name and tracer.predicate:
            frame.scope.write_variable(clause.name, _EXCEPTION)
        execute_block(clause.body)
        if clause.name and tracer.predicate:
            frame.scope.write_variable(clause.name, UNBOUND)
        exit_predicates.append(tracer.predicate)
    tracer.predicate = tracer.predicates.unite_paths(*exit_predicates)


def _list_exception_types(value: Value) -> tuple[type, ...]:
    if isinstance(value, Struct) and value.type is tuple:
        types = tuple(item.value if isinstance(item, Constant) else None for item in value.fields.values())
    else:
        constant = value.value if isinstance(value, Constant) else None
        types = constant if type(constant) is tuple else (constant,)
    if not all(type(item) is type and issubclass(item, BaseException) for item in types):
        raise UnsupportedCodeError("an except clause needs constant exception classes")
    return types  # type: ignore[return-value]


def execute_raise(frame: ExpressionEvaluator, node: ast.Raise) -> None:
    tracer = frame.tracer
    call = node.exc if isinstance(node.exc, ast.Call) else None
    callee = call.func if call else node.exc
    if tracer.handlers and callee and not (node.cause or frame.scope.is_library or (call and call.keywords)):
        exception = frame.evaluate_expression(callee)
        if isinstance(exception, Constant) and _is_plain_exception(exception.value):
            for argument in call.args if call else ():
                frame.evaluate_expression(argument)
            tracer.raise_exception(exception.value)
    tracer.abandon_path()


def _is_plain_exception(value: object) -> bool:
    """Return whether `value` is an exception class whose constructor takes any arguments and runs no Python code."""
    if not isinstance(value, type) or not issubclass(value, Exception):
        return False
    special_types = StopIteration, OSError, SyntaxError, UnicodeError, ExceptionGroup
    classes = [base for base in value.__mro__ if base.__module__ != "builtins"]
    return not issubclass(value, special_types) and not any(
        vars(base).keys() & {"__new__", "__init__"} for base in classes
    )
