"""Flink SQL's queries, as a dialect of sqlglot.

sqlglot parses clauses and operators. Operands and FROM items are parsed here, because sqlglot accepts the syntax of
other databases there and rewrites function calls. Every call is an `exp.Anonymous` with positional arguments.
"""

from typing import Any

from sqlglot import Dialect, TokenType, exp, tokens

from tidegate.planner.sql.errors import SqlError
from tidegate.planner.sql.json_syntax import read_json_call
from tidegate.planner.sql.syntax import build_call
from tidegate.planner.sql.token_parser import TokenParser

# Any other word is an identifier, which the methods below can still match by its text.
_KEYWORDS = (
    "<=, >=, <>, !=, ||, =>, ALL, AND, ANY, AS, ASC, BETWEEN, CASE, CROSS, CUBE, DESC, DISTINCT, ELSE, END, ESCAPE, "
    "EXCEPT, EXISTS, FALSE, FETCH, FILTER, FIRST, FOR, FROM, FULL, GROUP BY, GROUPING SETS, HAVING, IN, INNER, "
    "INTERSECT, IS, JOIN, JSON, LATERAL, LEFT, LIKE, LIMIT, NATURAL, NEXT, NOT, NULL, OFFSET, ON, OR, ORDER BY, "
    "OUTER, OVER, PARTITION BY, QUALIFY, RANGE, RIGHT, ROLLUP, ROW, ROWS, SELECT, SIMILAR TO, SOME, THEN, TRUE, "
    "UNION, UNKNOWN, USING, VALUES, WHEN, WHERE, WINDOW, WITH"
)
_NILADIC_FUNCTIONS = {"CURRENT_DATE", "CURRENT_TIME", "CURRENT_TIMESTAMP", "LOCALTIME", "LOCALTIMESTAMP"}
_UNIT_FUNCTIONS = {"EXTRACT", "TIMESTAMPADD", "TIMESTAMPDIFF"}  # Their first argument is a keyword.
_ARGUMENT_SEPARATORS = {
    "EXTRACT": ("FROM",),
    "SUBSTRING": ("FROM", "FOR"),
    "POSITION": ("IN", "FROM"),
    "OVERLAY": ("PLACING", "FROM", "FOR"),
}
_TOKENS_AFTER_QUERY = {
    TokenType[name] for name in ("R_PAREN", "UNION", "INTERSECT", "EXCEPT", "ORDER_BY", "LIMIT", "FETCH")
}
_TRIM_FUNCTIONS = {"BOTH": "BTRIM", "LEADING": "LTRIM", "TRAILING": "RTRIM"}


class Flink(Dialect):
    ALIAS_POST_VERSION = True
    SUPPORTS_CROSS_NATURAL_JOIN_CONDITIONS = False

    class Tokenizer(tokens.Tokenizer):
        IDENTIFIERS = ["`"]  # noqa: RUF012
        KEYWORDS = {word: tokens.Tokenizer.KEYWORDS[word] for word in _KEYWORDS.split(", ")}  # noqa: RUF012
        COMMANDS = set()  # noqa: RUF012


class QueryParser(TokenParser):
    """The methods that start with `_parse` override those of sqlglot."""

    FUNCTIONS = {}  # noqa: RUF012
    FUNCTION_PARSERS = {}  # noqa: RUF012
    NO_PAREN_FUNCTION_PARSERS = {}  # noqa: RUF012

    def read_query(self) -> exp.Expr:
        return self._parse_select() or self.fail("SELECT")

    def _parse_select(self, *arguments: Any, **options: Any) -> exp.Expr | None:
        """Parse a query in parentheses here, because sqlglot would pass it to `_parse_table`."""
        token, index = self._curr, self._index
        if token.token_type != TokenType.L_PAREN:
            query = super()._parse_select(*arguments, **options)
        elif self._starts_query(index) and self._match(TokenType.L_PAREN):
            query = exp.Subquery(this=self.read_query())
            self.expect_words(")")
            if options.get("parse_set_operation", True):
                query = self._parse_query_modifiers(self._parse_set_operations(query))
        else:
            return None
        if query is not None:
            query.meta.setdefault("start", token.start)
        return query

    def _starts_query(self, index: int) -> bool:
        """Return whether a query starts at `index`. `(SELECT 1) + 1` and `(SELECT 1) a JOIN b` only contain one."""
        if self._tokens[index].token_type != TokenType.L_PAREN:
            return self._tokens[index].token_type in (TokenType.SELECT, TokenType.WITH, TokenType.VALUES)
        depth = 0
        for end, token in enumerate(self._tokens[index:], index + 1):
            if not (depth := depth + (token.token_type == TokenType.L_PAREN) - (token.token_type == TokenType.R_PAREN)):
                is_complete = end == len(self._tokens) or self._tokens[end].token_type in _TOKENS_AFTER_QUERY
                return is_complete and self._starts_query(index + 1)
        return False

    def _parse_type(self, parse_interval: bool = True, fallback_to_identifier: bool = False) -> exp.Expr | None:
        """Parse one operand, with its field accesses and subscripts."""
        token = self._curr
        if not token or (node := self._read_operand()) is None:
            return None
        node.meta["start"] = token.start
        while True:
            if self._match(TokenType.DOT):
                member = exp.Star() if self._match(TokenType.STAR) else self.read_name()
                node = exp.Dot(this=node, expression=member)
            elif self._match(TokenType.L_BRACKET):
                node = build_call("ITEM", node, self.read_expression())
                self.expect_words("]")
            else:
                return node

    def _read_operand(self) -> exp.Expr | None:
        token, following = self._curr, self._next.token_type
        is_word = token.token_type != TokenType.STRING and token.text.isidentifier()
        word = token.text.upper() if is_word and token.token_type != TokenType.IDENTIFIER else ""
        if self._match(TokenType.PLACEHOLDER):
            return exp.Placeholder()
        if self._match(TokenType.COLON):
            return exp.Placeholder(this=self.read_name().name)
        if self._match(TokenType.CASE):
            return self._read_case()
        if word == "INTERVAL" and following != TokenType.COMMA:
            return self._read_interval()
        if word in ("DATE", "TIME", "TIMESTAMP") and following == TokenType.STRING:
            return exp.Cast(to=self.read_type(), this=exp.Literal.string(self.read_string()))
        if word in ("ARRAY", "MAP") and following == TokenType.L_BRACKET:
            self._advance()
            return build_call(word, *self.read_list(self.read_expression, "[]"))
        if word in ("EXISTS", "ANY", "SOME", "ALL") and following == TokenType.L_PAREN:
            self._advance(2)
            node = {"EXISTS": exp.Exists, "ALL": exp.All}.get(word, exp.Any)(this=self.read_query())
            self.expect_words(")")
            return node
        is_name = token.token_type == TokenType.IDENTIFIER or (word and token.token_type in self.ID_VAR_TOKENS)
        if following == TokenType.L_PAREN and (is_name or word in ("LEFT", "RIGHT")):
            self._advance(2)
            call = self._read_arguments(token.text.upper())
            call.meta["start"] = token.start
            self.expect_words(")")
            if call.name == "LISTAGG" and not call.args.get("order") and self._match_text_seq("WITHIN", "GROUP", "("):
                call.set("order", self._parse_order() or self.fail("ORDER BY"))
                self.expect_words(")")
            return self._parse_window(call)
        if word == "X" and following == TokenType.STRING and self._next.start == token.end + 1:
            self._advance()
            return build_call("UNHEX", exp.Literal.string(self.read_string()))
        if word in _NILADIC_FUNCTIONS:
            self._advance()
            return build_call(word)
        if is_name and word not in ("TRUE", "FALSE", "NULL", "END"):
            return exp.Column(this=self.read_name())
        if token.text.startswith('"') and token.token_type != TokenType.STRING:
            self.fail("an expression")
        return self._parse_primary()

    def _read_case(self) -> exp.Expr:
        subject = None if self._curr.token_type == TokenType.WHEN else self.read_expression()
        branches: list[exp.Expr] = []
        while not branches or self._curr.token_type == TokenType.WHEN:
            self.expect_words("WHEN")
            test = (
                exp.In(this=subject.copy(), expressions=self._parse_csv(self.read_expression))
                if subject
                else self.read_expression()
            )
            self.expect_words("THEN")
            branches += [test, self.read_expression()]
        default = self.read_expression() if self._match(TokenType.ELSE) else exp.Null()
        self.expect_words("END")
        return build_call("CASE", *branches, default)

    def _read_unit(self) -> exp.Expr:
        if self._curr.token_type != TokenType.VAR:
            self.fail("a time unit without quotes, such as SECOND or DAY")
        return exp.Literal.string(self.read_name().name.upper())

    def _read_interval(self) -> exp.Expr:
        def read_unit() -> exp.Expr:
            unit = self._read_unit()
            if self._curr.token_type == TokenType.L_PAREN:
                self.read_list(self.read_integer)  # The precision only bounds the literal's digits.
            return unit

        self._advance()
        if self._curr.token_type != TokenType.STRING and self._curr.token_type != TokenType.NUMBER:
            self.fail("a quoted number, as in INTERVAL '10' SECOND")
        self._advance()
        amount, first_unit = exp.Literal.string(self._prev.text), read_unit()
        is_range = self._next.text.upper() in ("MONTH", "HOUR", "MINUTE", "SECOND") and self._match_text_seq("TO")
        return build_call("INTERVAL", amount, first_unit, read_unit() if is_range else first_unit.copy())

    def _read_arguments(self, name: str) -> exp.Expr:
        if call := read_json_call(self, name):
            return call
        match name:
            case "CAST" | "TRY_CAST":
                operand = self.read_expression()
                self.expect_words("AS")
                return (exp.Cast if name == "CAST" else exp.TryCast)(this=operand, to=self.read_type())
            case "TRIM":
                side = self._prev.text.upper() if self._match_texts(_TRIM_FUNCTIONS) else "BOTH"
                operands = [] if self._curr.token_type == TokenType.FROM else [self.read_expression()]
                operands = [self.read_expression(), *operands] if self._match(TokenType.FROM) else operands
                return build_call(_TRIM_FUNCTIONS[side], *operands)
        if self._curr.token_type == TokenType.R_PAREN:
            return build_call(name)
        if self._match(TokenType.DISTINCT):
            distinct = exp.Distinct(expressions=self._parse_csv(self.read_expression))
            return self._read_call_clauses(build_call(name, distinct))
        self._match(TokenType.ALL)
        if name in _UNIT_FUNCTIONS:
            arguments = [self._read_unit()]
        else:
            arguments = [(self._parse_bitwise() or self.fail("text")) if name == "POSITION" else self.read_expression()]
        for separator in _ARGUMENT_SEPARATORS.get(name, ()):
            if self._match_text_seq(separator):
                arguments.append(self.read_expression())
        if name in ("FLOOR", "CEIL", "CEILING") and self._match_text_seq("TO"):
            arguments.append(self._read_unit())
        while self._match(TokenType.COMMA):
            arguments.append(self.read_expression())
        return self._read_call_clauses(build_call(name, *arguments))

    def _read_call_clauses(self, call: exp.Expr) -> exp.Expr:
        """Parse the clauses that only ARRAY_AGG and LISTAGG have."""
        if call.name == "ARRAY_AGG" and (word := self.match_word("IGNORE", "RESPECT")):
            self.expect_words("NULLS")
            call.set("ignore_nulls", word == "IGNORE")
        if call.name in ("ARRAY_AGG", "LISTAGG") and (order := self._parse_order()):
            call.set("order", order)
        return call

    def _parse_table(self, *_: Any, **__: Any) -> exp.Expr:
        """Parse one FROM item, as an `exp.Table` whose `this` is a name, a path, a call, a query or a join."""
        token, is_lateral = self._curr, self._match(TokenType.LATERAL)
        source = self._read_table_source()
        table = exp.Table(this=source, lateral=is_lateral and isinstance(source, exp.Query)).update_positions(token)
        if source.name == "UNNEST" and self._match_text_seq("WITH", "ORDINALITY"):
            table.set("ordinality", True)
        if self._match_text_seq("FOR", "SYSTEM_TIME", "AS", "OF"):
            table.set("version", self._parse_bitwise() or self.fail("a time attribute"))
        if self._curr.text.upper() in ("MATCH_RECOGNIZE", "TABLESAMPLE", "PIVOT", "UNPIVOT"):
            raise SqlError(f"{self._curr.text.upper()} is not supported. Use a process function.", self._curr.start)
        if self._match(TokenType.ALIAS) or self._curr.token_type in (TokenType.VAR, TokenType.IDENTIFIER):
            name = self.read_name()
            columns = self.read_list(self.read_name) if self._curr.token_type == TokenType.L_PAREN else None
            table.set("alias", exp.TableAlias(this=name, columns=columns))
        return table

    def _read_table_source(self) -> exp.Expr:
        token = self._curr
        if self._match(TokenType.STRING):
            return exp.Literal.string(token.text)
        if self._match_text_seq("TABLE", "("):
            source = self._read_table_source()
        elif self._match(TokenType.L_PAREN):
            if self._curr and self._starts_query(self._index):
                source = self.read_query()
            else:
                source = exp.Table(this=self._parse_table(), joins=list(self._parse_joins()))
        else:
            name = self.read_name()
            if self._curr.token_type == TokenType.DOT:
                message = (
                    "Catalogs and databases are not supported. Give only a table's name, or a path in single quotes."
                )
                raise SqlError(message, token.start)
            if self._curr.token_type != TokenType.L_PAREN:
                return name
            return build_call(name.name.upper(), *self.read_list(self._read_table_argument)).update_positions(token)
        self.expect_words(")")
        return source

    def _read_table_argument(self) -> exp.Expr:
        if self._next.token_type == TokenType.FARROW:
            name = self.read_name()
            self._advance()
            return exp.Kwarg(this=name, expression=self._read_table_argument())
        is_query = self._curr.text == "(" and self._next.token_type in (TokenType.SELECT, TokenType.WITH)
        if not (self._match_text_seq("TABLE") or (is_query and self._tokens[self._index - 2].text.upper() != "UNNEST")):
            return self.read_expression()
        table = exp.Table(this=self._read_table_source())
        if self._match(TokenType.PARTITION_BY):
            keys = self.read_list(self.read_name) if self._curr.text == "(" else [self.read_name()]
            table.set("partition", exp.Partition(expressions=[exp.Column(this=key) for key in keys]))
        return table

    def _parse_join(self, *_: Any, **__: Any) -> exp.Join | None:
        """Unlike sqlglot, keep the error of a FROM item after a comma, and require a join's condition."""
        token = self._curr
        if self._match(TokenType.COMMA):
            return exp.Join(this=self._parse_table(), kind="COMMA").update_positions(token)
        is_natural = bool(self._match(TokenType.NATURAL))
        kind = self._prev.text.upper() if self._match_texts(("INNER", "LEFT", "RIGHT", "FULL", "CROSS")) else "INNER"
        if kind in ("LEFT", "RIGHT", "FULL"):
            self._match(TokenType.OUTER)
        if not self._match(TokenType.JOIN):
            return None if self._curr is token else self.fail("JOIN")
        join = exp.Join(this=self._parse_table(), kind=kind, method=is_natural).update_positions(token)
        if not is_natural and kind != "CROSS":
            if self._match(TokenType.USING):
                join.set("using", self.read_list(self.read_name))
            else:
                self.expect_words("ON")
                join.set("on", self.read_expression())
        return join
