"""What the planner knows about a stream before the job runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import polars as pl

from tidegate.runtime.errors import ConversionError
from tidegate.runtime.values.dtypes import unify_schemas

# append: every record is a new row. upsert: a record replaces the earlier row with the same unique key.
# retract: a record can replace earlier rows, and no key identifies them.
# In both, a batch has weights, and an update is the deletion of the old row and the insertion of the new one.
type ChangelogMode = Literal["append", "upsert", "retract"]


@dataclass(frozen=True)
class TimeAttribute:
    """The event time of a stream's records. Timestamps travel beside the records, so they need no column."""

    column: str | None = None  # The column that the timestamps were read from, while the stream has it unchanged.
    is_end_of_time: bool = False  # Timestamps can be the maximum time, as in the results of global windows.


@dataclass(frozen=True)
class StreamProperties:
    """The defaults describe an append-only stream of Python objects without event time."""

    schema: pl.Schema | None = None  # None if unknown until run time. The type Null marks one column as unknown.
    is_tabular: bool = False  # Batches are always frames. Otherwise they can be lists of Python objects.
    time_attribute: TimeAttribute | None = None
    changelog_mode: ChangelogMode = "append"
    unique_key: tuple[str, ...] | None = None  # The columns that identify a row. Empty if there is at most one row.
    has_firings: bool = False  # The records are a window's firings, which have no weights in any mode.

    @property
    def has_event_time(self) -> bool:
        return self.time_attribute is not None

    @property
    def has_weights(self) -> bool:
        return self.changelog_mode != "append" and not self.has_firings

    @property
    def has_corrections(self) -> bool:
        """Whether a window's firing can replace an earlier one. `planner/changelogs.py` adds weights where needed."""
        return self.changelog_mode != "append" and self.has_firings

    def to_python_objects(self) -> StreamProperties:
        """Return the properties after a Python function, which keeps only timestamps and appends every result."""
        return StreamProperties(time_attribute=self.time_attribute and replace(self.time_attribute, column=None))


def merge_properties(inputs: Sequence[StreamProperties]) -> StreamProperties:
    """Return the properties of the union of `inputs`."""
    first, *others = inputs
    if not others:
        return first
    return StreamProperties(
        schema=first.schema if all(other.schema == first.schema for other in others) else None,
        is_tabular=all(properties.is_tabular for properties in inputs) and _have_common_schema(inputs),
        time_attribute=_merge_time_attributes([properties.time_attribute for properties in inputs]),
        changelog_mode="append" if all(properties.changelog_mode == "append" for properties in inputs) else "retract",
        has_firings=not any(p.has_weights for p in inputs) and any(p.has_corrections for p in inputs),
    )


def build_table_properties(schema: pl.Schema | None, unique_key: Sequence[str] | None) -> StreamProperties:
    """Return the properties of a changelog. It has no event time, because a change can affect a row of any age."""
    if unique_key is None:
        return StreamProperties(schema, is_tabular=True, changelog_mode="retract")
    return StreamProperties(schema, is_tabular=True, changelog_mode="upsert", unique_key=tuple(unique_key))


def _have_common_schema(inputs: Sequence[StreamProperties]) -> bool:
    try:
        unify_schemas(properties.schema for properties in inputs if properties.schema)
    except ConversionError:
        return False
    return True


def _merge_time_attributes(inputs: Sequence[TimeAttribute | None]) -> TimeAttribute | None:
    attributes = [attribute for attribute in inputs if attribute]
    if len(attributes) < len(inputs):
        return None
    column, *other_columns = {attribute.column for attribute in attributes}
    return TimeAttribute(None if other_columns else column, any(attribute.is_end_of_time for attribute in attributes))
