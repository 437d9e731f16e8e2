"""Executes statements, and inlines calls to Python functions."""

import ast
import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend import attributes, containers, exceptions
from tidegate.compiler.frontend.calls import resolve_call
from tidegate.compiler.frontend.expressions import ExpressionEvaluator
from tidegate.compiler.frontend.layout import iter_objects
from tidegate.compiler.frontend.loops import trace_loop
from tidegate.compiler.frontend.operators import BINARY_OPERATORS, apply_operator
from tidegate.compiler.frontend.patterns import execute_cases
from tidegate.compiler.frontend.scopes import Scope
from tidegate.compiler.frontend.tracer import Tracer
from tidegate.compiler.frontend.values import (
    NONE_VALUE,
    UNREACHABLE,
    Constant,
    Function,
    Generator,
    Mutable,
    Struct,
    Value,
    build_tuple,
)
from tidegate.compiler.source import FunctionNode, analyze_scope, find_syntax_tree

_MAX_CALL_DEPTH = 24


class FunctionTracer(Tracer):
    """Evaluates calls. Each Python function is inlined."""

    call_depth = 0
    # A list comprehension that a function at this depth returns is not built, because the caller only iterates it.
    lazy_result_depth = -1

    def call_value(self, function: Value, arguments: list[Value], keywords: dict[str, Value] | None = None) -> Value:
        return self.map_alternatives(
            lambda callee: resolve_call(self, self._inline_function, callee, arguments, keywords or {}), function
        )

    def _inline_function(self, function: FunctionType, arguments: list[Value], keywords: dict[str, Value]) -> Value:
        code, defaults, keyword_defaults = (
            self.captures.read_variable(function, name, partial(getattr, function, name))
            for name in ("__code__", "__defaults__", "__kwdefaults__")
        )
        if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            raise UnsupportedCodeError(f"{function.__qualname__} is asynchronous")
        self.captures.watch_container(keyword_defaults)
        names = code.co_varnames[: code.co_argcount]
        default_values = dict(zip(reversed(names), reversed(defaults or ()))) | (keyword_defaults or {})
        constants: dict[str, Value] = {name: Constant(value) for name, value in default_values.items()}
        # Code that stands in for other code may raise other exceptions than that does.
        is_substitute = (module := str(function.__module__)).startswith("tidegate.") and ".stdlib." not in module
        with self.use_handlers(() if is_substitute else self.handlers):
            create_scope = partial(Scope, self, function)
            return self.run_function(find_syntax_tree(function), create_scope, constants, arguments, keywords)

    def run_function(
        self,
        node: FunctionNode,
        create_scope: Callable[[set[str]], Scope],
        defaults: dict[str, Value],
        arguments: list[Value],
        keywords: dict[str, Value],
    ) -> Value:
        if (parameters := _bind_parameters(self, node.args, defaults, arguments, keywords)) is None:
            raise UnsupportedCodeError(f"these arguments of {getattr(node, 'name', 'a lambda')} are not supported")
        local_names, is_generator = analyze_scope(node)

        def run_body(visit_yielded: Callable[[Value], None] | None) -> Any:
            if self.call_depth >= _MAX_CALL_DEPTH:
                raise UnsupportedCodeError("calls are recursive or nested too deeply")
            consumer_handlers = self.handlers

            def visit_in_consumer(item: Value) -> None:
                assert visit_yielded
                with self.use_handlers(consumer_handlers):
                    visit_yielded(item)

            frame = Frame(self, create_scope({*local_names, *parameters}), visit_yielded and visit_in_consumer)
            for name, value in parameters.items():
                frame.scope.write_variable(name, value)
            self.call_depth += 1
            frame.has_lazy_result = self.call_depth == self.lazy_result_depth and not is_generator
            try:
                if isinstance(node.body, list):
                    frame.execute_block(node.body)
                else:
                    frame.return_value(node.body)
            finally:  # A loop can be evaluated again after an error.
                self.call_depth -= 1
            return self.join_jumps(frame, NONE_VALUE)

        return Generator(run_body) if is_generator else run_body(None)


def _bind_parameters(
    tracer: Tracer,
    declared: ast.arguments,
    defaults: dict[str, Value],
    arguments: list[Value],
    keywords: dict[str, Value],
) -> dict[str, Value] | None:
    """Return each parameter's value, or None if the call would raise TypeError."""
    positional = [parameter.arg for parameter in (*declared.posonlyargs, *declared.args)]
    named = [parameter.arg for parameter in (*declared.args, *declared.kwonlyargs)]
    values = dict(zip(positional, arguments))
    extra_keywords = {name: value for name, value in keywords.items() if name not in named}
    has_surplus = (len(arguments) > len(positional) and not declared.vararg) or (extra_keywords and not declared.kwarg)
    if has_surplus or any(name in values for name in keywords if name in named):
        return None
    values = defaults | values | {name: value for name, value in keywords.items() if name in named}
    if declared.vararg:
        values[declared.vararg.arg] = build_tuple(arguments[len(positional) :])
    if declared.kwarg:
        values[declared.kwarg.arg] = tracer.create_object(Struct(dict, extra_keywords))
    return values if values.keys() >= {*positional, *named} else None


def _get_loaded_module(name: str) -> Value:
    if (module := sys.modules.get(name)) is None:
        raise UnsupportedCodeError(f"the module {name} has not been imported")
    return Constant(module)


class Frame(ExpressionEvaluator):
    """One call of a function. It is the jump target of the function's `return` statements."""

    tracer: FunctionTracer
    has_lazy_result = False
    _loop_targets: tuple[object, object] = (None, None)  # The jump targets of `break` and `continue`.

    def create_child(self, scope: Scope) -> ExpressionEvaluator:
        return Frame(self.tracer, scope)

    def create_closure(self, node: ast.Lambda | ast.FunctionDef) -> Value:
        declared = node.args
        positional = [*declared.posonlyargs, *declared.args]
        pairs = [
            *zip(positional[len(positional) - len(declared.defaults) :], declared.defaults),
            *zip(declared.kwonlyargs, declared.kw_defaults),
        ]
        defaults = {parameter.arg: self.evaluate_expression(default) for parameter, default in pairs if default}
        return Function(partial(self.tracer.run_function, node, self.scope.create_child, defaults))

    def return_value(self, node: ast.expr | None) -> None:
        if self.has_lazy_result and isinstance(node, ast.ListComp):
            self.tracer.add_jump(self, self._create_lazy_list(node))
        else:
            self.tracer.add_jump(self, self.evaluate_expression(node) if node else NONE_VALUE)

    def _create_lazy_list(self, node: ast.ListComp) -> Value:
        """The caller sees each item before the next is computed, so that computation must not modify it."""
        tracer, items = self.tracer, self.create_generator(node)

        def run_generator(visit_item: Callable[[Value], None]) -> None:
            first_values, objects = {cell: cell.value for cell in tracer.cells}, list[Mutable]()

            def record_and_visit(item: Value) -> None:
                visit_item(item)
                for _, instance in iter_objects(tracer, item, tracer.predicate):
                    if isinstance(instance, Mutable):
                        objects.append(instance)
                        first_values.setdefault(instance.cell, instance.cell.value)

            containers.iterate_value(tracer, items, record_and_visit)
            if any(instance.cell.value is not first_values[instance.cell] for instance in objects):
                raise UnsupportedCodeError("a list comprehension modifies its own items")

        return Generator(run_generator)

    def execute_block(self, statements: list[ast.stmt]) -> Value:
        for statement in statements:
            try:
                if self.tracer.predicate:
                    self._execute_statement(statement)
            except UnsupportedCodeError as error:
                self.scope.locate_error(error, statement)
                raise
        return NONE_VALUE

    def _execute_statement(self, statement: ast.stmt) -> None:
        tracer = self.tracer
        match statement:
            case ast.Expr(ast.YieldFrom(iterable)) if self._visit_yielded:
                containers.iterate_value(tracer, self.evaluate_expression(iterable), self._visit_yielded)
            case ast.Expr(expression):
                self.evaluate_expression(expression)
            case ast.Assign(targets, expression):
                value = self.evaluate_expression(expression)
                for target in targets:
                    self.assign_target(target, value)
            case ast.AnnAssign(target, _, ast.expr() as expression):
                self.assign_target(target, self.evaluate_expression(expression))
            case ast.AugAssign():
                self._execute_augmented_assignment(statement)
            case ast.Delete(targets):
                for target in targets:
                    self.delete_target(target)
            case ast.Return(expression):
                self.return_value(expression)
            case ast.If(test, body, otherwise):
                tracer.run_branches(
                    self.evaluate_condition(test),
                    lambda: self.execute_block(body),
                    lambda: self.execute_block(otherwise),
                )
            case ast.For() | ast.While():
                self._execute_loop(statement)
            case ast.Break() | ast.Continue():
                tracer.add_jump(self._loop_targets[isinstance(statement, ast.Continue)], NONE_VALUE)
            case ast.Match(subject, cases):
                execute_cases(self, self.evaluate_expression(subject), cases, self.execute_block)
            case ast.Raise():
                exceptions.execute_raise(self, statement)
            case ast.Assert(test):
                tracer.run_branches(self.evaluate_condition(test), lambda: NONE_VALUE, tracer.abandon_path)
            case ast.Try(finalbody=[]):
                exceptions.execute_try(self, statement, self.execute_block)
            case ast.FunctionDef(name, decorator_list=[]):
                self.scope.write_variable(name, self.create_closure(statement))
            case ast.Import(aliases):
                for alias in aliases:
                    module, package_name = _get_loaded_module(alias.name), alias.name.partition(".")[0]
                    value = module if alias.asname else _get_loaded_module(package_name)
                    self.scope.write_variable(alias.asname or package_name, value)
            case ast.ImportFrom(str(module_name), aliases, 0):
                for alias in aliases:
                    value = attributes.get_attribute(tracer, _get_loaded_module(module_name), alias.name)
                    self.scope.write_variable(alias.asname or alias.name, value)
            case ast.Pass() | ast.AnnAssign(ast.Name()):
                pass
            case _:
                raise UnsupportedCodeError(f"`{ast.unparse(statement).splitlines()[0][:60]}` is not supported")

    def _execute_augmented_assignment(self, statement: ast.AugAssign) -> None:
        tracer, operation = self.tracer, BINARY_OPERATORS[type(statement.op)]

        def compute_result(old: Value) -> Value:
            return apply_operator(tracer, operation, old, self.evaluate_expression(statement.value), in_place=True)

        match statement.target:
            case ast.Name(name):
                self.assign_target(statement.target, compute_result(self.scope.read_variable(name)))
            case ast.Attribute(expression, name):
                owner = self.evaluate_expression(expression)
                attributes.set_attribute(
                    tracer, owner, name, compute_result(attributes.get_attribute(tracer, owner, name))
                )
            case ast.Subscript(expression, index):
                owner, key = self.evaluate_expression(expression), self.evaluate_expression(index)
                containers.set_item(tracer, owner, key, compute_result(containers.get_item(tracer, owner, key)))

    def _execute_loop(self, loop: ast.For | ast.While) -> None:
        tracer, outer_targets = self.tracer, self._loop_targets
        break_target, continue_target, exit_target = object(), object(), object()

        def execute_body() -> None:
            self._loop_targets = break_target, continue_target
            self.execute_block(loop.body)
            self._loop_targets = outer_targets
            tracer.join_jumps(continue_target, NONE_VALUE)

        def exit_loop() -> Value:
            tracer.add_jump(exit_target, NONE_VALUE)
            return UNREACHABLE

        def run_while_iteration() -> None:
            assert isinstance(loop, ast.While)
            tracer.run_branches(self.evaluate_condition(loop.test), lambda: NONE_VALUE, exit_loop)
            execute_body()

        def run_for_iteration(item: Value) -> None:
            assert isinstance(loop, ast.For)
            self.assign_target(loop.target, item)
            execute_body()

        if isinstance(loop, ast.For):
            containers.iterate_value(tracer, self.evaluate_expression(loop.iter), run_for_iteration)
        else:
            trace_loop(tracer, run_while_iteration)
            tracer.join_jumps(exit_target, NONE_VALUE)
        self.execute_block(loop.orelse)
        tracer.join_jumps(break_target, NONE_VALUE)
