"""Errors that point at a position in the SQL text."""

import difflib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tidegate.runtime.errors import PlanError

if TYPE_CHECKING:
    from sqlglot import exp

_EXCERPT_RADIUS = 100
_RECURSION_LIMIT = 10_000  # Enough for the nesting limits in `dialect`.


class SqlError(PlanError):
    """`offset` is an index into the SQL text. If it is None, the innermost `locate_errors` block sets it."""

    def __init__(self, message: str, location: exp.Expr | int | None = None) -> None:
        super().__init__(message)
        self.offset = location if location is None or isinstance(location, int) else get_offset(location)


def get_offset(node: exp.Expr) -> int | None:
    """Return the position of `node`, or else of its first descendant or its nearest ancestor that has one."""
    offset: int | None = node.meta.get("start")
    if offset is None:
        offset = min((child.meta["start"] for child in node.walk() if "start" in child.meta), default=None)
    return get_offset(node.parent) if offset is None and node.parent else offset


@contextmanager
def locate_errors(location: exp.Expr | int | None) -> Iterator[None]:
    """Attribute to `location` each `PlanError` of the block that has no position."""
    try:
        yield
    except PlanError as error:
        if isinstance(error, SqlError) and error.offset is not None:
            raise
        raise SqlError(str(error), location) from None


@dataclass
class ErrorReporter:
    """Turns each `SqlError` of its block into a `PlanError` that shows its line of `text` and a caret.

    It is a class because `contextmanager` would add a frame that is shown as the user's code.
    """

    text: str
    origin: str = "the query"

    def __enter__(self) -> None:
        self._recursion_limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(self._recursion_limit, _RECURSION_LIMIT))

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        sys.setrecursionlimit(self._recursion_limit)
        if isinstance(error, SqlError):
            excerpt = "" if error.offset is None else "\n" + _format_excerpt(self.text, error.offset, self.origin)
            raise PlanError(f"{error}{excerpt}") from None
        if isinstance(error, RecursionError):
            message = "The queries refer to each other deeper than the limit. Split them into several jobs."
            raise PlanError(message) from None


def _format_excerpt(text: str, offset: int, origin: str) -> str:
    *earlier_lines, prefix = text[:offset].split("\n")
    suffix = text[offset:].partition("\n")[0].rstrip()[:_EXCERPT_RADIUS]
    shown_prefix = prefix[-_EXCERPT_RADIUS:].expandtabs(4)
    position = f"At line {len(earlier_lines) + 1}, column {len(prefix) + 1} of {origin}:"
    return f"{position}\n  {shown_prefix}{suffix}\n  {' ' * len(shown_prefix)}^"


def suggest_name(name: str, candidates: Iterable[str], plural: str | None = None) -> str:
    """Return a sentence with the closest of `candidates`, and with `plural` another that lists them.

    >>> suggest_name("PRISE", ["price", "id"], "columns")
    " Did you mean 'price'? The columns are: price, id."
    """
    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    suggestion = f" Did you mean {by_lower_case[matches[0]]!r}?" if matches else ""
    names = ", ".join(list(by_lower_case.values())[:40])
    return suggestion + (f" The {plural} are: {names}." if plural and names else "")
