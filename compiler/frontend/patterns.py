"""Executes `match` statements."""

import ast
import dataclasses
import operator
from collections.abc import Callable, Iterable
from functools import partial

from tidegate.compiler import shapes
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend import attributes, containers
from tidegate.compiler.frontend.built_ins import get_exact_type, is_instance
from tidegate.compiler.frontend.comparisons import compare_identity, compare_values, evaluate_truth
from tidegate.compiler.frontend.expressions import ExpressionEvaluator
from tidegate.compiler.frontend.scopes import UNBOUND
from tidegate.compiler.frontend.stdlib.strings import DeferredList, slice_string_list
from tidegate.compiler.frontend.values import NONE_VALUE, Constant, Value, describe_value, get_type

type Test = Callable[[], Value]

_TRUE, _FALSE = Constant(True), Constant(False)
_SELF_MATCHING_TYPES = (bool, dict, float, int, list, str, tuple)


def execute_cases(
    frame: ExpressionEvaluator,
    subject: Value,
    cases: list[ast.match_case],
    execute_block: Callable[[list[ast.stmt]], Value],
) -> Value:
    if not cases:
        return NONE_VALUE
    return frame.tracer.run_branches(
        evaluate_truth(frame.tracer, _CaseMatcher(frame, cases[0]).match_case(subject)),
        lambda: execute_block(cases[0].body),
        lambda: execute_cases(frame, subject, cases[1:], execute_block),
    )


class _CaseMatcher:
    """As in CPython, names are bound after the whole pattern has matched, and before the guard is evaluated."""

    def __init__(self, frame: ExpressionEvaluator, case: ast.match_case) -> None:
        self._frame, self._tracer, self._case = frame, frame.tracer, case
        names = (node.name for node in ast.walk(case.pattern) if isinstance(node, ast.MatchAs | ast.MatchStar))
        self._captures = {name: frame.tracer.create_cell(UNBOUND) for name in names if name}

    def match_case(self, subject: Value) -> Value:
        def bind_names() -> Value:
            for name, cell in self._captures.items():
                self._frame.scope.write_variable(name, cell.value)
            return self._frame.evaluate_expression(self._case.guard) if self._case.guard else _TRUE

        return self._test_all([partial(self._match_pattern, subject, self._case.pattern), bind_names])

    def _test_all(self, tests: Iterable[Test], *, stops_at: bool = False) -> Value:
        """Run `tests` until the truth value of one is `stops_at`."""
        if not (remaining := list(tests)):
            return Constant(not stops_at)
        branches = lambda: self._test_all(remaining[1:], stops_at=stops_at), lambda: Constant(stops_at)
        is_true = evaluate_truth(self._tracer, remaining[0]())
        return self._tracer.run_branches(is_true, *(branches[::-1] if stops_at else branches))

    def _capture_value(self, name: str | None, get_value: Test) -> Value:
        if name:
            self._tracer.write_cell(self._captures[name], get_value())
        return _TRUE

    def _match_pattern(self, subject: Value, pattern: ast.pattern) -> Value:
        tracer = self._tracer
        match pattern:
            case ast.MatchValue(expression):
                return compare_values(tracer, operator.eq, subject, self._frame.evaluate_expression(expression))
            case ast.MatchSingleton(value):
                return compare_identity(tracer, subject, Constant(value))
            case ast.MatchOr(patterns):
                return self._test_all((partial(self._match_pattern, subject, item) for item in patterns), stops_at=True)
            case ast.MatchAs(inner, name):
                tests: list[Test] = [partial(self._match_pattern, subject, inner)] if inner else []
                return self._test_all([*tests, lambda: self._capture_value(name, lambda: subject)])
            case ast.MatchSequence(patterns):
                return tracer.map_alternatives(partial(self._match_sequence, patterns), subject)
            case ast.MatchMapping(keys, patterns, None) if all(isinstance(key, ast.Constant) for key in keys):
                return tracer.map_alternatives(partial(self._match_mapping, keys, patterns), subject)
            case ast.MatchClass():
                expected = self._frame.evaluate_expression(pattern.cls)
                return tracer.map_alternatives(partial(self._match_class, pattern), subject, expected)
        raise UnsupportedCodeError(f"the pattern `{ast.unparse(pattern)[:60]}` is not supported")

    def _match_optional_part(self, get_part: Callable[[Value], Value], pattern: ast.pattern) -> Value:
        """`get_part` returns its argument if the part is absent."""
        absent = Constant(object())
        return self._tracer.map_alternatives(
            lambda part: _FALSE if part is absent else self._match_pattern(part, pattern), get_part(absent)
        )

    def _match_sequence(self, patterns: list[ast.pattern], subject: Value) -> Value:
        tracer, is_deferred = self._tracer, issubclass(get_type(subject), DeferredList)
        if not (is_deferred or containers.is_sequence(subject)):
            return _reject_unless_plain(subject)
        star = next((index for index, item in enumerate(patterns) if isinstance(item, ast.MatchStar)), len(patterns))
        operation, count = (operator.eq, star) if star == len(patterns) else (operator.ge, len(patterns) - 1)
        stop = star + 1 - len(patterns) or None

        def get_starred_items() -> Value:
            if is_deferred:
                return tracer.call_function(slice_string_list, subject, Constant(star), Constant(stop), NONE_VALUE)
            return containers.use_items(tracer, subject, lambda items: containers.create_list(tracer, items[star:stop]))

        def match_item(index: int, pattern: ast.pattern) -> Value:
            if isinstance(pattern, ast.MatchStar):
                return self._capture_value(pattern.name, get_starred_items)
            position = Constant(index if index < star else index - len(patterns))
            return self._match_pattern(containers.get_item(tracer, subject, position), pattern)

        tests = [partial(match_item, index, pattern) for index, pattern in enumerate(patterns)]
        length = tracer.call_function(len, subject)
        return self._test_all([lambda: compare_values(tracer, operation, length, Constant(count)), *tests])

    def _match_mapping(self, keys: list[ast.expr], patterns: list[ast.pattern], subject: Value) -> Value:
        if get_type(subject) is not dict:
            return _reject_unless_plain(subject)
        getters = [
            partial(self._tracer.call_function, dict.get, subject, self._frame.evaluate_expression(key)) for key in keys
        ]
        return self._test_all(map(partial(partial, self._match_optional_part), getters, patterns))

    def _match_class(self, pattern: ast.MatchClass, subject: Value, expected: Value) -> Value:
        tracer = self._tracer
        if not isinstance(expected, Constant) or not isinstance(expected.value, type):
            return tracer.abandon_path()
        tests: list[Test] = [lambda: is_instance(tracer, subject, expected)]
        names, patterns = pattern.kwd_attrs, pattern.kwd_patterns
        if expected.value in _SELF_MATCHING_TYPES and len(pattern.patterns) == 1:
            tests.append(partial(self._match_pattern, subject, pattern.patterns[0]))
        else:
            names = [*getattr(expected.value, "__match_args__", ())[: len(pattern.patterns)], *names]
            patterns = [*pattern.patterns, *patterns]
        # CPython reads all attributes before it matches one, which a property could detect.
        if len(set(names)) != len(patterns) or any(
            isinstance(getattr(get_type(subject), name, None), property) for name in names
        ):
            raise UnsupportedCodeError(f"the pattern `{ast.unparse(pattern)[:60]}` is not supported")
        getters = [partial(attributes.get_attribute, tracer, subject, name) for name in names]
        return self._test_all([*tests, *map(partial(partial, self._match_optional_part), getters, patterns)])


def _reject_unless_plain(subject: Value) -> Value:
    """Return False for a value whose type is known to be neither another sequence nor another mapping."""
    subject_type = get_exact_type(subject)
    is_plain = subject_type in (*shapes.SCALAR_TYPES, type(None), dict) or containers.is_sequence(subject)
    if not is_plain and not (dataclasses.is_dataclass(subject_type) and not hasattr(subject_type, "__getitem__")):
        raise UnsupportedCodeError(f"matching a {describe_value(subject)} as a container is not supported")
    return _FALSE
