"""Evaluates expressions, and assigns to targets."""

import ast
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend import attributes, built_ins, containers
from tidegate.compiler.frontend.arithmetic import apply_unary
from tidegate.compiler.frontend.comparisons import compare_identity, compare_values, evaluate_truth, negate_value
from tidegate.compiler.frontend.foreign_calls import are_immutable_constants
from tidegate.compiler.frontend.layout import get_contents
from tidegate.compiler.frontend.operators import BINARY_OPERATORS, COMPARISON_OPERATORS, apply_operator
from tidegate.compiler.frontend.scopes import UNBOUND, Scope
from tidegate.compiler.frontend.stdlib.iteration import slice_sequence
from tidegate.compiler.frontend.stdlib.strings import DeferredList, slice_string, slice_string_list
from tidegate.compiler.frontend.tracer import Tracer
from tidegate.compiler.frontend.values import (
    NONE_VALUE,
    UNREACHABLE,
    Constant,
    Generator,
    Struct,
    Value,
    build_tuple,
    get_type,
)

_UNARY_OPERATORS: dict[type, Any] = {ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert}
_CONVERSIONS = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


class ExpressionEvaluator:
    """Evaluates the expressions of one function call. `Frame` adds the statements."""

    def __init__(self, tracer: Tracer, scope: Scope, visit_yielded: Callable[[Value], None] | None = None) -> None:
        self.tracer, self.scope = tracer, scope
        self._visit_yielded = visit_yielded

    def create_closure(self, node: ast.Lambda | ast.FunctionDef) -> Value:
        raise NotImplementedError

    def evaluate_expression(self, node: ast.expr) -> Value:
        if not self.tracer.predicate:
            return UNREACHABLE
        self.tracer.count_step()
        try:
            return self._evaluate_node(node)
        except UnsupportedCodeError as error:
            self.scope.locate_error(error, node)
            raise

    def evaluate_condition(self, node: ast.expr) -> int:
        return evaluate_truth(self.tracer, self.evaluate_expression(node))

    def _evaluate_node(self, node: ast.expr) -> Value:
        tracer, evaluate_expression = self.tracer, self.evaluate_expression
        match node:
            case ast.Constant(value):
                return Constant(value)
            case ast.Name(name):
                return self.scope.read_variable(name)
            case ast.Attribute(ast.Call(ast.Name("super"), [], []), name) if self.scope.is_method_body:
                owner_class, instance = map(self.scope.read_variable, ("__class__", self.scope.first_parameter))
                return tracer.map_alternatives(
                    partial(attributes.get_super_method, tracer, name), owner_class, instance
                )
            case ast.Attribute(owner, name):
                return attributes.get_attribute(tracer, evaluate_expression(owner), name)
            case ast.Subscript(container, ast.Slice(lower, upper, step)):
                operands = [
                    NONE_VALUE if part is None else evaluate_expression(part)
                    for part in (container, lower, upper, step)
                ]
                return tracer.map_alternatives(self._slice_value, *operands)
            case ast.Subscript(container, index):
                return containers.get_item(tracer, evaluate_expression(container), evaluate_expression(index))
            case ast.BinOp(left, operation, right):
                return apply_operator(
                    tracer, BINARY_OPERATORS[type(operation)], evaluate_expression(left), evaluate_expression(right)
                )
            case ast.UnaryOp(ast.Not(), operand):
                return negate_value(tracer, evaluate_expression(operand))
            case ast.UnaryOp(operation, operand):
                return tracer.map_alternatives(
                    partial(apply_unary, tracer, _UNARY_OPERATORS[type(operation)]), evaluate_expression(operand)
                )
            case ast.BoolOp(operation, operands):
                return self._evaluate_boolean(isinstance(operation, ast.And), operands)
            case ast.Compare(left, operations, operands):
                return self._evaluate_comparison(evaluate_expression(left), operations, operands)
            case ast.IfExp(test, body, otherwise):
                return tracer.run_branches(
                    self.evaluate_condition(test),
                    lambda: evaluate_expression(body),
                    lambda: evaluate_expression(otherwise),
                )
            case ast.NamedExpr(target, expression):
                self.assign_target(target, result := evaluate_expression(expression))
                return result
            case ast.Tuple(items) | ast.List(items):
                sequence_type = tuple if isinstance(node, ast.Tuple) else list
                return self._use_items(items, lambda values: containers.create_list(tracer, values, sequence_type))
            case ast.Set(items) if are_immutable_constants(*(members := list(map(evaluate_expression, items)))):
                return Constant({member.value for member in members if isinstance(member, Constant)})
            case ast.Dict(keys, values):
                return self._evaluate_dict(keys, values)
            case ast.Call():
                return self._evaluate_call(node)
            case ast.JoinedStr(parts):
                text = evaluate_expression(parts[0]) if parts else Constant("")
                for part in parts[1:]:
                    text = apply_operator(tracer, operator.add, text, evaluate_expression(part))
                return text
            case ast.FormattedValue(expression, conversion, specification):
                result = evaluate_expression(expression)
                arguments = [evaluate_expression(specification)] if specification else []
                result = tracer.call_function(_CONVERSIONS[conversion], result) if conversion >= 0 else result
                return tracer.call_function(format, result, *arguments)
            case ast.Lambda():
                return self.create_closure(node)
            case ast.GeneratorExp():
                return self.create_generator(node)
            case ast.ListComp():
                return tracer.call_function(list, self.create_generator(node))
            case ast.DictComp(key, item, generators):
                result, pairs = (
                    self._evaluate_dict([], []),
                    ast.GeneratorExp(ast.Tuple([key, item], lineno=node.lineno), generators),
                )
                store_pair: Any = lambda pair: containers.set_item(tracer, result, *pair.fields.values())  # noqa: E731
                containers.iterate_value(tracer, self.create_generator(pairs), store_pair)
                return result
            case ast.Yield(expression) if self._visit_yielded:
                result = evaluate_expression(expression) if expression else NONE_VALUE
                if tracer.predicate:
                    self._visit_yielded(result)
                return NONE_VALUE
        raise UnsupportedCodeError(f"`{ast.unparse(node)[:60]}` is not supported")

    def _slice_value(self, container: Value, *bounds: Any) -> Value:
        if issubclass(get_type(container), DeferredList):
            return self.tracer.call_function(slice_string_list, container, *bounds)
        if are_immutable_constants(*bounds) and (isinstance(container, Constant) or get_type(container) is not str):
            return containers.get_item(self.tracer, container, Constant(slice(*(bound.value for bound in bounds))))
        if get_type(container) is str:
            return self.tracer.call_function(slice_string, container, *bounds)
        if get_type(container) in (list, tuple) and containers.is_choice_of(self.tracer, bounds[2], type(None)):
            return self.tracer.call_function(slice_sequence, container, *bounds[:2])
        return self.tracer.reject_operands("a slice with variable bounds", container)

    def _evaluate_boolean(self, is_and: bool, operands: list[ast.expr]) -> Value:
        first = self.evaluate_expression(operands[0])
        if len(operands) == 1:
            return first
        branches = (lambda: self._evaluate_boolean(is_and, operands[1:]), lambda: first)
        return self.tracer.run_branches(evaluate_truth(self.tracer, first), *(branches if is_and else branches[::-1]))

    def _evaluate_comparison(self, left: Value, operations: list[ast.cmpop], operands: list[ast.expr]) -> Value:
        tracer, operation, right = self.tracer, operations[0], self.evaluate_expression(operands[0])
        if isinstance(operation, ast.Is | ast.IsNot):
            result = compare_identity(tracer, left, right)
        elif isinstance(operation, ast.In | ast.NotIn):
            result = containers.contains_item(tracer, right, left)
        else:
            result = compare_values(tracer, COMPARISON_OPERATORS[type(operation)], left, right)
        result = negate_value(tracer, result) if isinstance(operation, ast.IsNot | ast.NotIn) else result
        if len(operations) == 1:
            return result
        evaluate_rest = partial(self._evaluate_comparison, right, operations[1:], operands[1:])
        return tracer.run_branches(evaluate_truth(tracer, result), evaluate_rest, lambda: result)

    def _use_items(self, nodes: list[ast.expr], use_list: Callable[[list[Value]], Value]) -> Value:
        """Evaluate `nodes`, which may be starred, and call `use_list` once for each length of the result."""
        values: list[Value] = []
        for index, node in enumerate(nodes, 1):
            if isinstance(node, ast.Starred):
                return containers.use_items(
                    self.tracer,
                    self.evaluate_expression(node.value),
                    lambda items, rest=nodes[index:]: self._use_items(
                        rest, lambda tail: use_list([*values, *items, *tail])
                    ),  # type: ignore[misc]
                )
            values.append(self.evaluate_expression(node))
        return use_list(values) if self.tracer.predicate else UNREACHABLE

    def _evaluate_dict(self, keys: list[ast.expr | None], values: list[ast.expr]) -> Value:
        result = self.tracer.create_object(Struct(dict, {}))
        for key, value in zip(keys, values):
            if key is None:
                self.tracer.map_alternatives(
                    partial(built_ins.copy_entries, self.tracer, result), self.evaluate_expression(value)
                )
            else:
                containers.set_item(self.tracer, result, self.evaluate_expression(key), self.evaluate_expression(value))
        return result

    def _evaluate_call(self, node: ast.Call) -> Value:
        tracer, callee = self.tracer, self.evaluate_expression(node.func)

        def add_keywords(arguments: list[Value], keywords: dict[str, Value], nodes: list[ast.keyword]) -> Value:
            def add_fields(fields: dict[Any, Value]) -> Value:
                if keywords.keys() & fields.keys() or not all(type(name) is str for name in fields):
                    return tracer.abandon_path()
                return add_keywords(arguments, keywords | fields, nodes[1:])

            if not nodes:
                return tracer.call_value(callee, arguments, keywords)
            if nodes[0].arg:
                return add_fields({nodes[0].arg: self.evaluate_expression(nodes[0].value)})
            mapping = self._evaluate_dict([None], [nodes[0].value])
            return tracer.map_alternatives(lambda struct: add_fields(struct.fields), get_contents(tracer, mapping))

        return self._use_items(node.args, lambda arguments: add_keywords(arguments, {}, node.keywords))

    def create_generator(self, node: ast.GeneratorExp | ast.ListComp) -> Value:
        tracer, outer_scope = self.tracer, self.scope
        first_iterable = self.evaluate_expression(node.generators[0].iter)

        def run_generator(visit_item: Callable[[Value], None]) -> None:
            targets = (name for clause in node.generators for name in ast.walk(clause.target))
            inner = self.create_child(
                outer_scope.create_child({name.id for name in targets if isinstance(name, ast.Name)})
            )

            def run_clause(clauses: list[ast.comprehension], iterable: Value) -> None:
                def run_conditions(conditions: list[ast.expr]) -> Value:
                    if conditions:
                        condition = inner.evaluate_condition(conditions[0])
                        return tracer.run_branches(
                            condition, lambda: run_conditions(conditions[1:]), lambda: NONE_VALUE
                        )
                    result = inner.evaluate_expression(clauses[1].iter if clauses[1:] else node.elt)
                    if tracer.predicate:
                        run_clause(clauses[1:], result) if clauses[1:] else visit_item(result)
                    return NONE_VALUE

                def bind_item(item: Value) -> None:
                    inner.assign_target(clauses[0].target, item)
                    run_conditions(clauses[0].ifs)

                containers.iterate_value(tracer, iterable, bind_item)

            run_clause(node.generators, first_iterable)

        # CPython creates the first iterator immediately, which raises if the value is not iterable.
        tracer.map_alternatives(self._validate_iterable, first_iterable)
        return Generator(run_generator)

    def _validate_iterable(self, value: Value) -> Value:
        is_iterable = isinstance(value, Generator) or hasattr(get_type(value), "__iter__")
        return NONE_VALUE if is_iterable else self.tracer.reject_operands("iteration", value)

    def create_child(self, scope: Scope) -> ExpressionEvaluator:
        raise NotImplementedError

    def assign_target(self, target: ast.expr, value: Value) -> None:
        match target:
            case _ if not self.tracer.predicate:
                pass
            case ast.Name(name):
                self.scope.write_variable(name, value)
            case ast.Attribute(owner, name):
                attributes.set_attribute(self.tracer, self.evaluate_expression(owner), name, value)
            case ast.Subscript(container, index):
                containers.set_item(
                    self.tracer, self.evaluate_expression(container), self.evaluate_expression(index), value
                )
            case ast.Tuple(targets) | ast.List(targets):
                items = self.tracer.map_alternatives(partial(self._unpack_value, targets), value)
                for item_target, item in zip(targets, items.fields.values() if isinstance(items, Struct) else ()):
                    self.assign_target(item_target.value if isinstance(item_target, ast.Starred) else item_target, item)
            case _:
                raise UnsupportedCodeError(f"assigning to `{ast.unparse(target)[:60]}` is not supported")

    def _unpack_value(self, targets: list[ast.expr], value: Value) -> Value:
        """Return a tuple with one item for each of `targets`."""
        tracer = self.tracer
        star = next((index for index, target in enumerate(targets) if isinstance(target, ast.Starred)), None)
        if issubclass(get_type(value), DeferredList) and star is None:
            has_length = compare_values(tracer, operator.eq, tracer.call_function(len, value), Constant(len(targets)))
            return tracer.run_branches(
                evaluate_truth(tracer, has_length),
                lambda: build_tuple([containers.get_item(tracer, value, Constant(n)) for n in range(len(targets))]),
                partial(tracer.raise_exception, ValueError),
            )

        def group_items(items: list[Value]) -> Value:
            if star is None or len(items) < len(targets) - 1:
                return build_tuple(items) if len(items) == len(targets) else tracer.abandon_path()
            stop = len(items) - (len(targets) - star - 1)
            return build_tuple([*items[:star], containers.create_list(tracer, items[star:stop]), *items[stop:]])

        return containers.use_items(tracer, value, group_items)

    def delete_target(self, target: ast.expr) -> None:
        match target:
            case ast.Name(name):
                self.scope.read_variable(name)
                self.scope.write_variable(name, UNBOUND)
            case ast.Subscript(container, ast.Slice(lower, upper, step)):
                operands = [
                    self.evaluate_expression(part) if part else NONE_VALUE for part in (container, lower, upper, step)
                ]
                self.tracer.map_alternatives(partial(containers.delete_slice, self.tracer), *operands)
            case ast.Subscript(container, index):
                owner, key = self.evaluate_expression(container), self.evaluate_expression(index)
                if not containers.is_choice_of(self.tracer, owner, list, dict):
                    raise UnsupportedCodeError("del is supported only for lists and dicts")
                self.tracer.call_value(attributes.get_attribute(self.tracer, owner, "pop"), [key])
            case _:
                raise UnsupportedCodeError(f"deleting `{ast.unparse(target)[:60]}` is not supported")
