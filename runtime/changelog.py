"""The columns through which connectors exchange changes with the engine."""

INTERNAL_PREFIX = "__tg_"  # Of the columns that are not the user's.

# For a sink with `accepts_weights`: +1 for an inserted row, and -1 for a deleted one.
WEIGHT_COLUMN = f"{INTERNAL_PREFIX}weight"

# Optional, in the frames of a source with an `upsert_key`.
DELETED_COLUMN = f"{INTERNAL_PREFIX}deleted"  # True if the key's row is deleted. The other columns may then be null.
UNCHANGED_COLUMN = f"{INTERNAL_PREFIX}unchanged"  # A list of the columns that keep their stored values.
