"""Turns SQL text into syntax trees, within the limits on its size and nesting."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sqlglot import ParseError, TokenError, TokenType, exp
from sqlglot.tokenizer_core import Token

from tidegate.planner.sql.casts import cast_value
from tidegate.planner.sql.dialect import Flink, QueryParser
from tidegate.planner.sql.errors import SqlError, suggest_name
from tidegate.planner.sql.types import is_unknown, normalize_type
from tidegate.planner.sql.values import Value, from_series
from tidegate.runtime.errors import ConversionError
from tidegate.runtime.values.from_python import to_series

MAX_CHARACTERS = 200_000
MAX_PARENTHESES = 50
MAX_TREE_DEPTH = 200  # A chain of AND or OR counts once.


def parse_statements[P: QueryParser, T](text: str, parser_class: type[P], read_statement: Callable[[P], T]) -> list[T]:
    """Return the result of `read_statement` for each part of `text` between semicolons."""
    statements: list[T] = []

    def read_whole_statement(parser: Any) -> None:
        if parser._curr and parser._curr.token_type != TokenType.SEMICOLON:
            statements.append(read_statement(parser))
        if parser._curr and not parser._match(TokenType.SEMICOLON):
            parser.fail("the end of the statement")

    try:
        parser_class(dialect=Flink())._parse(read_whole_statement, _tokenize_text(text), text)
    except ParseError as error:
        details = error.errors[0]
        description = re.sub(r"Required keyword.*", "An expression is missing", details["description"])
        description = re.sub(r"Maximum recursion.*", "This is nested deeper than the limit", description)
        line_offset = sum(len(line) + 1 for line in text.split("\n")[: details["line"] - 1])
        offset = line_offset + details["col"] - len(details["highlight"])
        raise SqlError(f"Invalid syntax near {details['highlight']!r}: {description}.", max(offset, 0)) from None
    return statements


def parse_query(text: str) -> exp.Expr:
    if len(queries := parse_statements(text, QueryParser, QueryParser.read_query)) != 1:
        raise SqlError(f"Expected one query, but found {len(queries)}.", queries[1] if queries else None)
    check_tree_depth(queries[0])
    return queries[0]


def _tokenize_text(text: str) -> list[Token]:
    if len(text) > MAX_CHARACTERS:
        raise SqlError(f"The SQL text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}.")
    tokenizer = Flink().tokenizer()
    try:
        tokens = tokenizer.tokenize(text)
    except TokenError:
        end = tokenizer.tokens[-1].end + 1 if tokenizer.tokens else 0
        raise SqlError("This quote or comment is not closed.", len(text) - len(text[end:].lstrip())) from None
    depth = 0
    for token in tokens:
        depth += token.token_type in (TokenType.L_PAREN, TokenType.L_BRACKET, TokenType.CASE)
        depth -= token.token_type in (TokenType.R_PAREN, TokenType.R_BRACKET, TokenType.END)
        if depth > MAX_PARENTHESES:
            raise SqlError(f"This is nested deeper than the limit of {MAX_PARENTHESES} levels. Use WITH.", token.start)
        for comment in token.comments:
            if comment.startswith("+") and (offset := text.find(f"/*{comment}")) >= 0:
                raise SqlError("Hints are not supported. Remove this one.", offset)
    return tokens


def check_tree_depth(root: exp.Expr) -> None:
    stack = [(root, 1)]
    while stack:
        node, depth = stack.pop()
        if depth > MAX_TREE_DEPTH:
            raise SqlError(f"More than the limit of {MAX_TREE_DEPTH} operators are nested here. Use WITH.", node)
        is_chain = isinstance(node, exp.Connector)
        stack += [(child, depth + (not is_chain or type(child) is not type(node))) for child in node.iter_expressions()]


def bind_parameters(query: exp.Expr, parameters: Mapping[str, Any] | Sequence[Any] | None) -> dict[str, Value]:
    """Return the constant for each placeholder by name. Each `?` of `query` is named by its index."""
    placeholders = sorted(query.find_all(exp.Placeholder), key=lambda node: node.meta["start"])
    positions = sorted({node.meta["start"] for node in placeholders if node.this is None})
    if isinstance(parameters, str | bytes) or not isinstance(parameters, Mapping | Sequence | None):
        raise SqlError(f"parameters takes a dict for :name, or a list for ?, not {type(parameters).__name__}.")
    values = (
        parameters if isinstance(parameters, Mapping) else {str(i): each for i, each in enumerate(parameters or ())}
    )
    for node in placeholders:
        node.set("this", node.this or str(positions.index(node.meta["start"])))
        if node.name not in values:
            suggestion = suggest_name(node.name, values) if isinstance(parameters, Mapping) else ""
            raise SqlError(f"This parameter has no value. Pass one in `parameters=`.{suggestion}", node)
    if unused := values.keys() - {node.name for node in placeholders}:
        raise SqlError(f"The query has no placeholder for the parameter {min(unused)!r}. Write :name or ? for it.")
    return {name: _build_parameter(name, value) for name, value in values.items()}


def _build_parameter(name: str, value: Any) -> Value:
    try:
        constant = from_series(to_series(name, [value]))
    except ConversionError as error:
        raise SqlError(f"The parameter {name!r} has no SQL type. {error}") from None
    dtype = normalize_type(constant.dtype)
    return constant if is_unknown(dtype) else cast_value(constant, dtype)
