"""Calls file sources and sinks directly, in the order that the engine does."""

import pickle
import time
from pathlib import Path

from tidegate.runtime.rows import Row, to_rows
from tidegate.runtime.sink import WriteContext
from tidegate.runtime.source import ReadContext


def to_builtin_records(records):
    return [dict(record) if isinstance(record, Row) else record for record in to_rows(records)]


def copy_source(source):
    """Return `source` after a pickle round trip, as a worker receives it."""
    source.schema()
    return pickle.loads(pickle.dumps(source))


def iter_chunks(source, limit=10_000, columns=None, reopen=False):
    """Yield every chunk of a bounded source. With `reopen`, each is read by a reader restored from a position."""
    source, context = copy_source(source), ReadContext(Path("unused"), columns)
    for split in source.splits():
        reader = source.open(split, None, context)
        while (chunk := reader.read(limit)) is not None:
            yield chunk
            if reopen:
                reader = source.open(split, pickle.loads(pickle.dumps(reader.position())), context)


def read_source(source, **options):
    """Return the records and the rejected rows of `source`."""
    records, rejected = [], []
    for chunk in iter_chunks(source, **options):
        records += to_builtin_records(chunk.records)
        rejected += chunk.rejected
    return records, rejected


def read_valid_records(source, **options):
    records, rejected = read_source(source, **options)
    assert rejected == []
    return records


class UnboundedSourceDriver:
    """Reads an unbounded source. `simulate_crash` discards everything read since the last `take_checkpoint`."""

    def __init__(self, source, directory):
        self._pickled, self._context = pickle.dumps(copy_source(source)), ReadContext(directory)
        self._checkpoint = pickle.dumps(({}, [], [], []))
        self.simulate_crash()

    def simulate_crash(self):
        self._source = pickle.loads(self._pickled)
        positions, self._context.saved, self.records, self.rejected = pickle.loads(self._checkpoint)
        self._source.setup(self._context)
        self._readers = {
            split: self._source.open(split, position, self._context) for split, position in positions.items()
        }

    def take_checkpoint(self):
        positions = {split: reader.position() for split, reader in self._readers.items()}
        self._checkpoint = pickle.dumps((positions, [self._source.save()], self.records, self.rejected))

    def poll_splits(self, limit=1000):
        """Read up to `limit` records from each split. Return whether more may be available."""
        for split in self._source.splits():
            if split not in self._readers:
                self._readers[split] = self._source.open(split, None, self._context)
        chunks = [reader.read(limit) for reader in self._readers.values()]
        for chunk in chunks:
            self.records += to_builtin_records(chunk.records)
            self.rejected += chunk.rejected
        return any(len(chunk.records) or chunk.waiting for chunk in chunks)

    def read_until_caught_up(self, limit=1000):
        for _ in range(10_000):
            if not self.poll_splits(limit):
                return self.records
        raise AssertionError("The source is not caught up after 10,000 polls.")


def create_write_context(**overrides):
    defaults = {"job": "job", "step": "write", "run": "run", "attempt": 0, "subtask": 0, "parallelism": 1}
    return WriteContext(**defaults | {"restored": False, "fresh": False, "clock": time.time} | overrides)


def write_all(sink, *batches, **context):
    writer = pickle.loads(pickle.dumps(sink)).open(create_write_context(**context))
    for batch in batches:
        writer.write(batch)
    if transaction := writer.prepare(1, close=True):
        writer.commit(pickle.loads(pickle.dumps(transaction)))
    writer.close(finished=True)
