"""Source and sink wrappers that kill their worker once at each injection point of the two-phase commit."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import tidegate as tg

INJECTION_POINTS = ["before the checkpoint", "before the commit", "during the commit", "after the commit"]
RECORDS_PER_ATTEMPT = 100  # Records per split and attempt, while crashes are pending.

# (callee, caller) pairs that return with the data written but the commit incomplete: files, PostgreSQL and Kafka.
_MID_COMMIT_CALLS = {
    ("Path.rename", "LocalStaging.commit_transaction"),
    ("Table.apply_change", "PostgresWriter.commit"),
}
_MID_COMMIT_CALLS |= {("call_with_timeout", "Committer.commit_transaction")}


class CrashSchedule:
    """Records each crash as a marker file in `directory`, so that each injection point triggers once."""

    def __init__(self, directory):
        self.directory = Path(directory).absolute()

    def get_next_point(self):
        return next((point for point in INJECTION_POINTS if not (self.directory / point).exists()), None)

    def crash_if_scheduled(self, point):
        if point == self.get_next_point():
            with suppress(FileExistsError):
                (self.directory / point).touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)


class ThrottledSource(tg.Source):
    """Limits the read rate, so each crash occurs at a different position. An unbounded source ends when caught up."""

    gains_splits = False

    def __init__(self, source, schedule):
        self.source, self.schedule = source, schedule
        self.bounded, self.tabular = source.bounded, source.tabular

    def schema(self):
        return self.source.schema()

    def setup(self, context):
        self.source.setup(context)

    def splits(self):
        return self.source.splits()

    def open(self, split, position, context):
        reader = self.source.open(split, position, context)
        if isinstance(self.source, tg.SocketSource):  # Lines in flight have no delivery guarantee.
            while not (context.folder / "ended").exists():
                time.sleep(0.01)
        return ThrottledReader(reader, self)


class ThrottledReader(tg.Reader):
    def __init__(self, reader, source):
        self.reader, self.source, self.remaining_count, self.next_read_time = reader, source, RECORDS_PER_ATTEMPT, 0

    def read(self, limit):
        if self.source.schedule.get_next_point():
            if self.remaining_count <= 0 or time.monotonic() < self.next_read_time:
                return tg.Chunk([], waiting=True)
            limit, self.next_read_time = 10, time.monotonic() + 0.02
        chunk = self.reader.read(limit)
        if chunk is None or not (self.source.bounded or len(chunk.records) or chunk.waiting):
            return None
        self.remaining_count -= len(chunk.records)
        return chunk

    def position(self):
        return self.reader.position()

    def commit(self, position):
        self.reader.commit(position)

    def close(self):
        self.reader.close()


class CrashingSink(tg.Sink):
    def __init__(self, sink, schedule):
        self.sink, self.schedule = sink, schedule

    def open(self, context):
        return CrashingWriter(self.sink.open(context), self.schedule)


class CrashingWriter(tg.Writer):
    def __init__(self, writer, schedule):
        self.writer, self.schedule, self.has_written = writer, schedule, False

    def write(self, records):
        self.writer.write(records)
        self.has_written = True

    def prepare(self, checkpoint, close):
        transaction = self.writer.prepare(checkpoint, close)
        if transaction is not None:
            self.schedule.crash_if_scheduled("before the checkpoint")
        return transaction

    def in_progress(self):
        return self.writer.in_progress()

    def commit(self, transaction):
        if not self.has_written:  # Recovery commits are not interrupted, so each crash affects a new transaction.
            self.writer.commit(transaction)
            return
        self.schedule.crash_if_scheduled("before the commit")
        sys.setprofile(self._on_profile_event if self.schedule.get_next_point() == "during the commit" else None)
        try:
            self.writer.commit(transaction)
        finally:
            sys.setprofile(None)
        self.schedule.crash_if_scheduled("after the commit")

    def _on_profile_event(self, frame, event, _):
        if event == "return" and (frame.f_code.co_qualname, frame.f_back.f_code.co_qualname) in _MID_COMMIT_CALLS:
            self.schedule.crash_if_scheduled("during the commit")

    def recovered(self, transactions):
        self.writer.recovered(transactions)

    def close(self, finished):
        self.writer.close(finished)
