"""Parses the arguments of the JSON functions. Their clauses become calls of simpler functions."""

import polars as pl
from sqlglot import exp

from tidegate.planner.sql.syntax import build_call
from tidegate.planner.sql.token_parser import TokenParser

_EMPTY_DOCUMENTS = {"ARRAY": "[]", "OBJECT": "{}"}
_TRUTH_VALUES = {"TRUE": exp.true, "FALSE": exp.false, "UNKNOWN": exp.null}


def read_json_call(parser: TokenParser, name: str) -> exp.Expr | None:
    """Parse the arguments of the function `name`. Return None if it is not one with JSON's syntax."""
    match name:
        case "JSON_VALUE" | "JSON_QUERY":
            return _read_query(parser, name)
        case "JSON_EXISTS":
            arguments = _read_document_and_path(parser)
            if word := parser.match_word(*_TRUTH_VALUES):
                parser.expect_words("ON", "ERROR")
            return build_call(name, *arguments, _TRUTH_VALUES[word or "FALSE"]())
        case "JSON_OBJECT" | "JSON_ARRAY" | "JSON_OBJECTAGG" | "JSON_ARRAYAGG":
            return _read_constructor(parser, name)
    return None


def _read_document_and_path(parser: TokenParser) -> list[exp.Expr]:
    document = parser.read_expression()
    parser.expect_words(",")
    return [document, parser.read_expression()]


def _read_query(parser: TokenParser, name: str) -> exp.Expr:
    arguments = _read_document_and_path(parser)
    result_type = parser.read_type() if parser.match_word("RETURNING") else None
    if name == "JSON_QUERY":
        arguments.append(exp.Literal.string(_read_wrapper(parser)))
    defaults = dict[str, exp.Expr](EMPTY=exp.Null(), ERROR=exp.Null())
    while default := _read_default(parser):
        parser.expect_words("ON")
        defaults[parser.match_word(*defaults) or parser.fail("EMPTY or ERROR")] = default

    def convert_text(node: exp.Expr) -> exp.Expr:
        """Convert to the result type. CONCAT of one argument is its text."""
        if result_type is None:
            return build_call("CONCAT", node)
        is_array = isinstance(result_type.meta["dtype"], pl.List)
        return exp.TryCast(this=build_call("JSON ELEMENTS", node) if is_array else node, to=result_type.copy())

    result: exp.Expr = build_call("JSON TEXT", *arguments)
    result = convert_text(result) if result_type else result
    if not isinstance(defaults["EMPTY"], exp.Null):
        result = build_call("COALESCE", result, convert_text(defaults["EMPTY"].copy()))
    if defaults["ERROR"] == defaults["EMPTY"]:
        return result
    is_error = build_call("JSON ERROR", *(argument.copy() for argument in arguments))
    return build_call("CASE", is_error, convert_text(defaults["ERROR"]), result)


def _read_wrapper(parser: TokenParser) -> str:
    if not (word := parser.match_word("WITH", "WITHOUT")):
        return "NONE"
    wrapper = "NONE" if word == "WITHOUT" else parser.match_word("CONDITIONAL", "UNCONDITIONAL") or "UNCONDITIONAL"
    parser.match_word("ARRAY")
    parser.expect_words("WRAPPER")
    return wrapper


def _read_default(parser: TokenParser) -> exp.Expr | None:
    match parser.match_word("DEFAULT", "NULL", "EMPTY"):
        case "DEFAULT":
            return parser.read_expression()
        case "NULL":
            return exp.Null()
        case "EMPTY":
            kind = parser.match_word(*_EMPTY_DOCUMENTS) or parser.fail("ARRAY or OBJECT")
            return exp.Literal.string(_EMPTY_DOCUMENTS[kind])
    return None


def _read_constructor(parser: TokenParser, name: str) -> exp.Expr:
    """The first argument of the result says whether NULL members are kept."""
    is_object, members = "OBJECT" in name, list[exp.Expr]()
    while parser.match_word(",") if members else not parser.is_at(")"):
        if is_object:
            parser.match_word("KEY")
            members.append(parser.read_expression())
            if not parser.match_word("VALUE", ":"):
                parser.fail("VALUE")
        members.append(parser.read_expression())
    if word := parser.match_word("NULL", "ABSENT"):
        parser.expect_words("ON", "NULL")
    return build_call(name, exp.Boolean(this=word == "NULL" if word else is_object), *members)
