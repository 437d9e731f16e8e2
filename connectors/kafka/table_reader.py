"""Reads a partition as the table of a `lookup`: a later message replaces a row, and a tombstone deletes it."""

import polars as pl
from confluent_kafka import Message

from tidegate.connectors.kafka.reader import SharedReaderContext
from tidegate.connectors.kafka.topic_limits import fetch_topic_limits
from tidegate.runtime.column_names import resolve_column_names
from tidegate.runtime.rows import to_frame
from tidegate.runtime.source import Chunk, ReadContext, Reader


class TableReader(Reader):
    """Brokers compact in the background, so a compacted topic still has old values, and its tombstones.

    In a topic that is not known to be compacted, many rows may share a message key. There, a message replaces only a
    row with the same key and the same `lookup_columns`.
    """

    def __init__(self, shared: SharedReaderContext, split: str, context: ReadContext) -> None:
        self._decoder, self._lookup_columns = shared.decoder, context.lookup_columns
        self._is_compacted = fetch_topic_limits(shared.client_factory, split.rpartition("/")[0]).is_compacted
        self._reader = shared.open_reader(split, None, context)
        self._messages_by_key: dict[object, list[Message]] = {}
        self._is_finished = False

    def read(self, limit: int) -> Chunk | None:
        if (messages := self._reader.read_messages(limit)) is None:
            return None if self._is_finished else self._pop_table()
        if not messages:
            self._reader.poll_caught_up_time()
        for message in messages:
            key = message.offset() if message.key() is None else message.key()
            if message.value() is None:
                self._messages_by_key.pop(key, None)
            elif self._is_compacted:
                self._messages_by_key[key] = [message]
            else:
                self._messages_by_key.setdefault(key, []).append(message)
        return Chunk([], waiting=True)

    def _pop_table(self) -> Chunk:
        """An empty table still has the columns of its schema, or of `types`."""
        groups, self._messages_by_key, self._is_finished = list(self._messages_by_key.values()), {}, True
        chunk = self._decoder.decode_messages([message for group in groups for message in group])
        if chunk.rejected or len(chunk.records) == len(groups):
            return chunk
        table = to_frame(chunk.records)
        names = zip(table.columns, resolve_column_names(table.columns, self._lookup_columns))
        group_indices = pl.Series([index for index, group in enumerate(groups) for _ in group]).alias("\0")
        identity = [pl.lit(group_indices), *(pl.col(name) for name, alias in names if alias in self._lookup_columns)]
        return Chunk(table.filter(pl.struct(identity).is_last_distinct()))

    def position(self) -> None:
        return None

    def close(self) -> None:
        self._reader.close()
