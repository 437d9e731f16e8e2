"""The statements of a Flink SQL script, and their parser."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sqlglot import TokenType, exp

from tidegate.planner.sql.dialect import QueryParser
from tidegate.planner.sql.errors import SqlError
from tidegate.planner.sql.parsing import bind_parameters, check_tree_depth, parse_statements

_LIKE_FEATURES = "CONSTRAINTS", "GENERATED", "METADATA", "OPTIONS", "PARTITIONS", "WATERMARKS"


class Option(NamedTuple):
    """An entry of a WITH clause, or a SET statement."""

    key: str
    value: str
    offset: int


class ColumnDefinition(NamedTuple):
    """It is computed if it has an `expression`, metadata if it has a `metadata_key`, and otherwise physical."""

    name: exp.Expr
    declared_type: exp.Expr | None = None  # As `QueryParser.read_type` returns it.
    expression: exp.Expr | None = None
    metadata_key: str | None = None
    is_virtual: bool = False
    is_required: bool = False  # NOT NULL.


@dataclass
class CreateTable:
    name: exp.Expr
    may_exist: bool
    columns: list[ColumnDefinition] = field(default_factory=list)
    watermark: tuple[exp.Expr, exp.Expr] | None = None  # The time column, and the watermark's expression.
    primary_key: list[exp.Identifier] = field(default_factory=list)
    partition_columns: list[exp.Identifier] = field(default_factory=list)
    options: list[Option] = field(default_factory=list)
    like: exp.Expr | None = None
    excluded_features: set[str] = field(default_factory=set)  # Of the table that it is `like`.
    query: exp.Expr | None = None  # It supplies the columns and the rows.

    def inherit_from(self, base: CreateTable) -> CreateTable:
        """Apply LIKE. This table's own parts replace those of `base`."""

        def select_part[T](feature: str, own: T, inherited: T) -> T:
            return own if own or feature in self.excluded_features else inherited

        columns = [
            column
            for column in base.columns
            if ("GENERATED" if column.expression else column.metadata_key and "METADATA") not in self.excluded_features
        ]
        return replace(
            self,
            columns=list({column.name.name: column for column in (*columns, *self.columns)}.values()),
            watermark=select_part("WATERMARKS", self.watermark, base.watermark),
            primary_key=select_part("CONSTRAINTS", self.primary_key, base.primary_key),
            partition_columns=select_part("PARTITIONS", self.partition_columns, base.partition_columns),
            options=[*select_part("OPTIONS", [], base.options), *self.options],
        )


class CreateView(NamedTuple):
    name: exp.Expr
    may_exist: bool
    columns: list[exp.Identifier]
    query: exp.Expr


class Insert(NamedTuple):
    table: exp.Expr | None  # None for a bare query, whose rows are printed.
    columns: list[exp.Identifier]
    query: exp.Expr
    partition: tuple[tuple[exp.Expr, exp.Expr], ...] = ()  # Columns, and their constant values.


class Drop(NamedTuple):
    name: exp.Expr
    may_be_absent: bool


type Statement = Option | CreateTable | CreateView | Insert | Drop


def parse_script(text: str) -> list[Statement]:
    return [each for each in parse_statements(text, ScriptParser, ScriptParser.read_statement) if each is not None]


class ScriptParser(QueryParser):
    def read_statement(self) -> Statement | None:
        """Return None for the brackets of a statement set, because all INSERTs of a script form one job."""
        if self._match_text_seq("BEGIN", "STATEMENT", "SET") or self._match_text_seq("END"):
            return None
        self._match_text_seq("EXECUTE")
        self._match_text_seq("STATEMENT", "SET", "BEGIN")
        if self._match_text_seq("SET"):
            return self._read_option()
        if self._match_text_seq("INSERT"):
            self.expect_words("INTO")
            table = self.read_name()
            partition = tuple(self.read_list(self._read_partition_value)) if self.match_word("PARTITION") else ()
            has_columns = self._curr.text == "(" and self._next.token_type in (TokenType.VAR, TokenType.IDENTIFIER)
            columns = self.read_list(self.read_name) if has_columns else []
            return Insert(table, columns, self._read_checked_query(), partition)
        if self._match_text_seq("DROP"):
            self._match_text_seq("TEMPORARY")
            if not self.match_word("TABLE", "VIEW"):
                self.fail("TABLE or VIEW")
            may_be_absent = bool(self._match_text_seq("IF", "EXISTS"))
            return Drop(self.read_name(), may_be_absent)
        if self._match_text_seq("CREATE"):
            self._match_text_seq("TEMPORARY")
            if self._match_text_seq("VIEW"):
                return self._read_view()
            if not self._match_text_seq("TABLE"):
                self.fail("TABLE or VIEW")
            return self._read_table_definition()
        if self._curr.token_type not in (TokenType.SELECT, TokenType.WITH, TokenType.VALUES, TokenType.L_PAREN):
            self.fail("CREATE TABLE, CREATE VIEW, DROP, SET, INSERT INTO or SELECT")
        return Insert(None, [], self._read_checked_query())

    def _read_checked_query(self) -> exp.Expr:
        return _check_tree(self.read_query())

    def _read_partition_value(self) -> tuple[exp.Expr, exp.Expr]:
        name = self.read_name()
        self.expect_words("=")
        return name, _check_tree(self.read_expression())

    def _read_option(self) -> Option:
        offset, key = self._curr.start, self.read_string()
        self.expect_words("=")
        return Option(key, self.read_string(), offset)

    def _skip_comment(self) -> None:
        if self._match_text_seq("COMMENT"):
            self.read_string()

    def _read_view(self) -> CreateView:
        may_exist, name = bool(self._match_text_seq("IF", "NOT", "EXISTS")), self.read_name()
        columns = self.read_list(self.read_name) if self._curr.text == "(" else []
        self._skip_comment()
        self.expect_words("AS")
        return CreateView(name, may_exist, columns, self._read_checked_query())

    def _read_table_definition(self) -> CreateTable:
        may_exist = bool(self._match_text_seq("IF", "NOT", "EXISTS"))
        table = CreateTable(self.read_name(), may_exist)
        if self.is_at("("):
            self.read_list(lambda: self._read_table_element(table))
        self._skip_comment()
        if self._match_text_seq("PARTITIONED", "BY"):
            table.partition_columns = self.read_list(self.read_name)
        if not self.is_at("LIKE"):
            self.expect_words("WITH")
            table.options = self.read_list(self._read_option)
        if self.match_word("LIKE"):
            table.like, table.excluded_features = self.read_name(), self._read_excluded_features()
        elif not table.columns:
            self.expect_words("AS")
            table.query = self._read_checked_query()
        return table

    def _read_excluded_features(self) -> set[str]:
        strategies: dict[str, str] = {}
        if self.match_word("("):
            while strategy := self.match_word("INCLUDING", "EXCLUDING", "OVERWRITING"):
                strategies[self.match_word("ALL", *_LIKE_FEATURES) or self.fail(" or ".join(_LIKE_FEATURES))] = strategy
                self.match_word(",")
            self.expect_words(")")
        return {name for name in _LIKE_FEATURES if strategies.get(name, strategies.get("ALL")) == "EXCLUDING"}

    def _read_table_element(self, table: CreateTable) -> CreateTable:
        start = self._curr.start
        if self._match_text_seq("WATERMARK", "FOR"):
            if table.watermark:
                raise SqlError("A table has at most one WATERMARK.", start)
            column = self.read_name()
            self.expect_words("AS")
            table.watermark = column, _check_tree(self.read_expression())
            return table
        if self._match_text_seq("CONSTRAINT"):
            self.read_name()
        if self._match_text_seq("PRIMARY", "KEY"):
            self._set_primary_key(table, self.read_list(self.read_name))
            return table
        name = self.read_name()
        if any(column.name.name == name.name for column in table.columns):
            raise SqlError(f"The table already has a column {name.name!r}.", name)
        if self._match(TokenType.ALIAS):
            column_definition = ColumnDefinition(name, expression=_check_tree(self.read_expression()))
        else:
            declared_type, is_required = self.read_type(), bool(self._match_text_seq("NOT", "NULL"))
            self._match(TokenType.NULL)
            column_definition = ColumnDefinition(name, declared_type, is_required=is_required)
            if self._match_text_seq("METADATA"):
                key = self.read_string() if self._match(TokenType.FROM) else name.name
                is_virtual = bool(self._match_text_seq("VIRTUAL"))
                column_definition = column_definition._replace(metadata_key=key, is_virtual=is_virtual)
            elif self._match_text_seq("PRIMARY", "KEY"):
                self._set_primary_key(table, [name])
        self._skip_comment()
        table.columns.append(column_definition)
        return table

    def _set_primary_key(self, table: CreateTable, columns: list[exp.Identifier]) -> None:
        if table.primary_key:
            raise SqlError("A table has at most one PRIMARY KEY. List all of its columns in one.", columns[0])
        self.expect_words("NOT", "ENFORCED")
        table.primary_key = columns


def _check_tree(node: exp.Expr) -> exp.Expr:
    check_tree_depth(node)
    bind_parameters(node, None)  # A script has no parameters, so this rejects each placeholder.
    return node
