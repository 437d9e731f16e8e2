"""The base of the parsers: words, names, literals, lists and types."""

from collections.abc import Callable
from typing import Any, NoReturn

import polars as pl
from sqlglot import TokenType, exp, parser

from tidegate.planner.sql.errors import SqlError, suggest_name
from tidegate.planner.sql.types import MAX_PRECISION, SIMPLE_TYPES

# For the syntax of other databases, by the token at or before the error.
_HINTS = {
    '"': "Quote text with ' and names with `.",
    ":": "Write a cast as CAST(value AS type).",
    "ILIKE": "Write LOWER(text) LIKE 'pattern'.",
    **dict.fromkeys(("RLIKE", "REGEXP"), "Write REGEXP(text, 'pattern')."),
    "OVERLAPS": "Write start1 <= end2 AND start2 <= end1.",
}


class TokenParser(parser.Parser):
    def fail(self, expected: str) -> NoReturn:
        token = self._curr or self._prev
        found = repr(self.sql[token.start : token.end + 1]) if self._curr else "the end of the statement"
        words = [each.text.upper() for each in (token, self._prev) if each.token_type != TokenType.STRING]
        hint = next((f" {_HINTS[word]}" for word in words if word in _HINTS), "")
        raise SqlError(f"Expected {expected}, but found {found}.{hint}", token.start if self._curr else token.end + 1)

    def is_at(self, word: str) -> bool:
        return bool(self._match_text_seq(word, advance=False))

    def match_word(self, *choices: str) -> str | None:
        """Consume and return the next token, if it is one of `choices`."""
        return next((word for word in choices if self._match_text_seq(word)), None)

    def expect_words(self, *words: str) -> None:
        if not self._match_text_seq(*words):
            self.fail(" ".join(words))

    def read_name(self) -> exp.Identifier:
        token = self._curr
        is_quoted = token.token_type == TokenType.IDENTIFIER
        if not token or not (is_quoted or (token.token_type in self.ID_VAR_TOKENS and token.text.isidentifier())):
            self.fail("a name")
        self._advance()
        return exp.Identifier(this=token.text, quoted=is_quoted).update_positions(token)

    def read_string(self) -> str:
        if not self._match(TokenType.STRING):
            self.fail("text in single quotes")
        return self._prev.text

    def read_integer(self) -> int:
        if not (self._curr.token_type == TokenType.NUMBER and self._curr.text.isdigit() and len(self._curr.text) < 19):
            self.fail("an integer")
        self._advance()
        return int(self._prev.text)

    def read_expression(self) -> exp.Expr:
        return self._parse_disjunction() or self.fail("an expression")

    def read_list[T](self, read_item: Callable[[], T], brackets: str = "()") -> list[T]:
        self.expect_words(brackets[0])
        items = self._parse_csv(read_item)
        self.expect_words(brackets[1])
        return items

    def read_type(self) -> exp.Expr:
        """Return a node whose `meta` has the Polars `dtype`, and the declared `length` or precision if any."""
        token, name = self._curr, self.read_name().name.upper()
        sizes = self.read_list(self.read_integer) if name != "ROW" and self._curr.text == "(" else []
        dtype: Any
        match name, sizes:
            case "DECIMAL" | "DEC" | "NUMERIC", [] | [_] | [_, _]:
                precision, scale = (*sizes, *(10, 0)[len(sizes) :])
                if not (0 < precision <= MAX_PRECISION and scale <= precision):
                    raise SqlError("A DECIMAL has a precision from 1 to 38, and a scale up to that.", token.start)
                dtype = pl.Decimal(precision, scale)
            case "TIMESTAMP" | "TIMESTAMP_LTZ", [] | [0 | 1 | 2 | 3 | 4 | 5 | 6 | 7 | 8 | 9]:
                has_zone = name == "TIMESTAMP_LTZ" or self._match_text_seq("WITH", "LOCAL", "TIME", "ZONE")
                self._match_text_seq("WITHOUT", "TIME", "ZONE")
                digits = sizes[0] if sizes else 6
                dtype = pl.Datetime("ms" if digits <= 3 else "us" if digits <= 6 else "ns", "UTC" if has_zone else None)
            case "ARRAY" | "MAP" | "MULTISET", []:
                members = self.read_list(self._read_member_type, "<>")
                if len(members) != (2 if name == "MAP" else 1):
                    raise SqlError("Write ARRAY<type>, MULTISET<type> or MAP<key type, value type>.", token.start)
                dtype = pl.List(*members) if name == "ARRAY" else pl.Map(*[*members, pl.Int32][:2])
            case "ROW", []:
                brackets = "<>" if self._curr.text == "<" else "()"
                dtype = pl.Struct(
                    dict(self.read_list(lambda: (self.read_name().name, self._read_member_type()), brackets))
                )
            case _ if name in SIMPLE_TYPES and len(sizes) <= name.endswith(("CHAR", "BINARY", "TIME")):
                dtype = SIMPLE_TYPES[name]
                if name == "DOUBLE":
                    self._match_text_seq("PRECISION")
            case _:
                names = [*SIMPLE_TYPES, "DECIMAL", "TIMESTAMP", "TIMESTAMP_LTZ", "ARRAY", "MAP", "ROW"]
                raise SqlError(f"This type is not supported.{suggest_name(name, names, 'types')}", token.start)
        while self._match_text_seq("ARRAY"):
            dtype, sizes = pl.List(dtype), []
        node = exp.Var(this=name).update_positions(token)
        node.meta.update(dtype=dtype, length=sizes[0] if len(sizes) == 1 else None)
        return node

    def _read_member_type(self) -> Any:
        """A member's type can have NULL or NOT NULL, and a description."""
        dtype = self.read_type().meta["dtype"]
        self._match_text_seq("NOT", "NULL")
        self.match_word("NULL")
        self._match(TokenType.STRING)
        return dtype

    def _parse_csv(self, parse_method: Callable[[], Any], sep: TokenType = TokenType.COMMA) -> list[Any]:
        """Unlike sqlglot, reject a separator without an item on each side."""
        items = [] if (item := parse_method()) is None else [item]
        while items and self._match(sep):
            items.append(self.fail("an item after the comma") if (item := parse_method()) is None else item)
        return items
