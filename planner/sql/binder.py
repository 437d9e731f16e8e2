"""Binds a scalar expression: resolves its names, checks its types, and builds its `Value`."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

import polars as pl
from sqlglot import exp

from tidegate.planner.sql.aggregate_functions import AGGREGATE_NAMES, WINDOW_FUNCTION_NAMES
from tidegate.planner.sql.casts import cast_value
from tidegate.planner.sql.errors import SqlError, locate_errors, suggest_name
from tidegate.planner.sql.functions import FUNCTIONS
from tidegate.planner.sql.functions.logic import negate_condition
from tidegate.planner.sql.functions.registry import BOOLEAN, call_function
from tidegate.planner.sql.functions.temporal import parse_interval
from tidegate.planner.sql.python_functions import call_user_function
from tidegate.planner.sql.scope import Environment, Scope
from tidegate.planner.sql.syntax import check_clauses, get_path, split_operands, strip_parentheses
from tidegate.planner.sql.types import MAX_PRECISION
from tidegate.planner.sql.values import Value, build_constant

COMPARISONS: dict[type, str] = {exp.EQ: "=", exp.NEQ: "<>", exp.LT: "<", exp.LTE: "<=", exp.GT: ">", exp.GTE: ">="}
_BINARY_OPERATORS: dict[type, str] = COMPARISONS | {
    exp.Add: "+",
    exp.Sub: "-",
    exp.Mul: "*",
    exp.Div: "/",
    exp.Mod: "MOD",
    exp.DPipe: "CONCAT",
    exp.NullSafeEQ: "IS NOT DISTINCT FROM",
    exp.Like: "LIKE",
    exp.SimilarTo: "SIMILAR TO",
}
# How to write the functions of other databases.
_REPLACEMENTS = {
    "NVL": "COALESCE(value, default)",
    "LENGTH": "CHAR_LENGTH(text)",
    "SPLIT_PART": "SPLIT_INDEX(text, separator, index from 0)",
    "DATE_TRUNC": "FLOOR(time TO HOUR)",
    "DATE": "CAST(time AS DATE)",
    "ANY_VALUE": "MIN(value)",
    "MEDIAN": "PERCENTILE(value, 0.5)",
    "COUNT_IF": "COUNT(*) FILTER (WHERE condition)",
    **dict.fromkeys(("DATEDIFF", "DATE_DIFF"), "TIMESTAMPDIFF(DAY, start, end)"),
    **dict.fromkeys(("DATEADD", "DATE_ADD", "DATE_SUB"), "TIMESTAMPADD(DAY, count, time)"),
    **dict.fromkeys(("TO_CHAR", "STRFTIME"), "DATE_FORMAT(time, 'yyyy-MM-dd')"),
    **dict.fromkeys(("STRING_AGG", "GROUP_CONCAT"), "LISTAGG(text, separator)"),
}

type Interceptor = Callable[[exp.Expr], Value | None]


@dataclass(frozen=True)
class Binder:
    """`interceptors` bind the nodes whose value depends on the clause: aggregates, group keys, OVER and subqueries."""

    scope: Scope
    environment: Environment
    interceptors: tuple[Interceptor, ...] = ()

    def bind(self, node: exp.Expr) -> Value:
        with locate_errors(node := strip_parentheses(node)):
            for intercept in self.interceptors:
                if value := intercept(node):
                    return value
            value = self._bind_node(node)
            return negate_condition(value) if node.args.get("negate") else value

    def bind_condition(self, node: exp.Expr) -> Value:
        with locate_errors(node):
            return BOOLEAN.coerce_value(self.bind(node), "A condition")

    def _call_on_nodes(self, name: str, *nodes: exp.Expr) -> Value:
        return call_function(name, *map(self.bind, nodes))

    def _bind_node(self, node: exp.Expr) -> Value:
        if path := get_path(node):
            return self._bind_path(path)
        match node:
            case exp.Literal():
                return build_constant(node.this, pl.String) if node.is_string else _parse_number(node.this)
            case exp.Boolean():
                return build_constant(node.this, pl.Boolean)
            case exp.Null():
                return build_constant(None)
            case exp.Placeholder():
                return self.environment.parameters[node.name]
            case exp.Anonymous():
                return self._bind_call(node)
            case exp.Cast():
                return self._bind_cast(node)
            case exp.Dot() if not isinstance(node.expression, exp.Star):
                return call_function("FIELD", self.bind(node.this), build_constant(node.expression.name))
            case exp.And() | exp.Or():
                return call_function(node.key.upper(), *map(self.bind_condition, split_operands(node, type(node))))
            case exp.Not():
                return negate_condition(self.bind_condition(node.this))
            case exp.Neg():
                return self._call_on_nodes("NEGATE", node.this)
            case exp.Tuple():
                return self._call_on_nodes("ROW", *node.expressions)
            case exp.Is():
                return self._bind_test(node)
            case exp.NullSafeNEQ():
                return negate_condition(self._call_on_nodes("IS NOT DISTINCT FROM", node.this, node.expression))
            case exp.Between():
                return self._bind_between(node)
            case exp.In() if not node.args.get("query"):
                check_clauses(node, "this", "expressions", "negate")
                if isinstance(strip_parentheses(node.this), exp.Tuple):
                    return call_function("OR", *(self._equate_rows(node.this, row) for row in node.expressions))
                return self._call_on_nodes("=" if len(node.expressions) == 1 else "IN", node.this, *node.expressions)
            case exp.EQ() if isinstance(node.this, exp.Tuple):
                return self._equate_rows(node.this, node.expression)
            case exp.Escape() if isinstance(match := node.this, exp.Like | exp.SimilarTo):
                value = self._call_on_nodes(
                    _BINARY_OPERATORS[type(match)], match.this, match.expression, node.expression
                )
                return negate_condition(value) if match.args.get("negate") else value
            case _ if name := _BINARY_OPERATORS.get(type(node)):
                return self._call_on_nodes(name, node.this, node.expression)
        raise SqlError(_describe_misplaced_node(node))

    def _bind_path(self, path: list[str]) -> Value:
        if (match := self.scope.find_column(path)) is None:
            raise SqlError(self.scope.describe_unknown_column(path))
        value, field_names = match
        for name in field_names:
            value = call_function("FIELD", value, build_constant(name))
        return value

    def _bind_call(self, node: exp.Anonymous) -> Value:
        name, arguments = node.name, node.expressions
        if name == "INTERVAL":
            return parse_interval(*(argument.this for argument in arguments))
        if function := self.environment.functions.get(name):
            values, cast_type = list(map(self.bind, arguments)), _get_enclosing_cast_type(node)
            return call_user_function(
                name, function, values, cast_type, allows_compilation=self.environment.allows_compilation
            )
        if name == "UNIX_TIMESTAMP" and not arguments:
            return self._call_on_nodes("CURRENT_UNIX_TIMESTAMP")
        if name in FUNCTIONS:
            return self._call_on_nodes(name, *arguments)
        if name in AGGREGATE_NAMES:
            raise SqlError(f"The aggregate {name} is not allowed here. Use it in SELECT or HAVING, and do not nest it.")
        if name in WINDOW_FUNCTION_NAMES:
            raise SqlError(f"{name} needs an OVER clause, as in {name}(...) OVER (PARTITION BY key ORDER BY time).")
        if name in _REPLACEMENTS:
            raise SqlError(f"Flink SQL has no function {name}. Write {_REPLACEMENTS[name]}.")
        names = [*FUNCTIONS, *AGGREGATE_NAMES, *WINDOW_FUNCTION_NAMES, *self.environment.functions]
        raise SqlError(f"There is no function {name}.{suggest_name(name, names)} `functions=` adds a Python function.")

    def _bind_cast(self, node: exp.Cast) -> Value:
        dtype, length = node.args["to"].meta["dtype"], node.args["to"].meta["length"]
        value = cast_value(self.bind(node.this), dtype, is_strict=not isinstance(node, exp.TryCast))
        if length is None:
            return value
        if dtype == pl.String:
            value = call_function("LEFT", value, size := build_constant(length))
            return call_function("RPAD", value, size, build_constant(" ")) if node.args["to"].name == "CHAR" else value
        if dtype == pl.Binary:
            raise SqlError("CAST to a binary type with a length is not supported. Use BYTES.", node.args["to"])
        return value if dtype.is_decimal() else call_function("TRUNCATE FRACTION", value, build_constant(length))

    def _bind_test(self, node: exp.Is) -> Value:
        match test := node.expression:
            case exp.Null():
                return self._call_on_nodes("IS NULL", node.this)
            case exp.Boolean():
                return self._call_on_nodes("IS TRUE" if test.this else "IS FALSE", node.this)
            case exp.JSON():
                check_clauses(test, "this")
                kind = str(test.this or "VALUE").upper()
                return call_function("IS JSON", self.bind(node.this), build_constant(kind))
        raise SqlError("IS takes NULL, TRUE, FALSE, UNKNOWN, JSON or DISTINCT FROM. Use = to compare two values.")

    def _bind_between(self, node: exp.Between) -> Value:
        value, low, high = (self.bind(node.args[name]) for name in ("this", "low", "high"))
        ranges = [
            call_function("AND", call_function(">=", value, lower), call_function("<=", value, upper))
            for lower, upper in [(low, high), (high, low)][: 2 if node.args.get("symmetric") else 1]
        ]
        return call_function("OR", *ranges) if len(ranges) > 1 else ranges[0]

    def _equate_rows(self, left: exp.Expr, right: exp.Expr) -> Value:
        left, right = strip_parentheses(left), strip_parentheses(right)
        if not isinstance(right, exp.Tuple) or len(left.expressions) != len(right.expressions):
            raise SqlError(f"This must be a row of {len(left.expressions)} values.", right)
        return call_function(
            "AND", *(self._call_on_nodes("=", *pair) for pair in zip(left.expressions, right.expressions))
        )


def _get_enclosing_cast_type(node: exp.Expr) -> pl.DataType | None:
    return node.parent.args["to"].meta["dtype"] if isinstance(node.parent, exp.Cast) else None


def _parse_number(text: str) -> Value:
    """As in Flink, a literal is a DOUBLE only with an exponent, and an INT if it fits."""
    try:
        number = Decimal(text)
    except ArithmeticError:
        raise SqlError(
            f"{text} is not a valid number. Put spaces around an operator that follows an exponent."
        ) from None
    if "e" in text.lower():
        return build_constant(float(number), pl.Float64)
    if text.isdigit() and number < 2**63:
        return build_constant(int(number), pl.Int32 if number < 2**31 else pl.Int64)
    scale = len(text.partition(".")[2])
    if (precision := max(len(number.as_tuple().digits), scale + 1)) > MAX_PRECISION:
        raise SqlError(f"A DECIMAL has at most {MAX_PRECISION} digits. Add the exponent E0 to write a DOUBLE.")
    return build_constant(number, pl.Decimal(precision, scale))


def _describe_misplaced_node(node: exp.Expr) -> str:
    match node:
        case exp.Window():
            return "OVER is allowed only in SELECT and QUALIFY. Compute it in a subquery."
        case exp.Query() | exp.Exists() | exp.In() | exp.Any() | exp.All():
            return "A subquery is not allowed in this clause. Move it to SELECT, WHERE, HAVING or FROM."
        case exp.Filter() | exp.Distinct():
            return "FILTER and DISTINCT apply only to an aggregate in SELECT or HAVING."
        case exp.Star() | exp.Dot():
            return "* is allowed only as an item of SELECT, and in COUNT(*)."
    return f"This expression ({node.key.upper()}) is not supported. docs/sql.md lists the operators and functions."
