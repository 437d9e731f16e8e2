"""Jobs that read integers until DIRECTORY/end exists. Arguments: DIRECTORY, then `state KEYS` or `slow ROUTE`"""

import random
import sys
import time
from pathlib import Path

import tidegate as tg

directory, kind, argument = Path(sys.argv[1]), *sys.argv[2:]
BLOB_SIZE = 4000


class NumberSource(tg.Source):
    """One split of even and one of odd integers: unthrottled below `burst`, then about 2,000 per second."""

    bounded, gains_splits = False, False

    def __init__(self, burst):
        self.burst = burst

    def splits(self):
        return ["0", "1"]

    def open(self, split, position, context):
        return NumberReader(position or int(split), self.burst)


class NumberReader(tg.Reader):
    def __init__(self, number, burst):
        self.number, self.burst, self.next_read_time = number, burst, 0

    def read(self, limit):
        if (directory / "end").exists():
            return None
        if self.number >= self.burst:
            if time.monotonic() < self.next_read_time:
                return tg.Chunk([], waiting=True)
            limit, self.next_read_time = min(limit, 10), time.monotonic() + 0.01
        numbers = range(self.number, self.number + 2 * limit, 2)
        self.number = numbers.stop
        return tg.Chunk(list(numbers))

    def position(self):
        return self.number


def record_visit(number, ctx, state=tg.ValueState((0, None))):
    (visits, blob), expected = state.value(), random.Random(ctx.key).randbytes(BLOB_SIZE)
    state.update((visits + 1, blob or expected))
    yield {"number": number, "key": ctx.key, "visits": visits + 1, "intact": blob in (None, expected)}


class FirstRecordSink(tg.Sink, tg.Writer):
    """Records the time at which each subtask of each attempt receives its first record."""

    def open(self, context):
        self.file = directory / f"first-record-{context.attempt}-{context.subtask}"
        return self

    def write(self, records):
        if not self.file.is_symlink():
            self.file.symlink_to(str(time.time()))  # A symlink is created atomically with its target.


class SlowSink(tg.Sink, tg.Writer):
    def open(self, context):
        self.file = directory / f"written-{context.subtask}"
        return self

    def write(self, records):
        time.sleep(0.01 * len(records))
        with self.file.open("a") as file:
            file.writelines(f"{number}\n" for number in records)


job = tg.Job("recovery", parallelism=2)
if kind == "state":
    key_count = int(argument)
    visits = job.read(NumberSource(burst=key_count)).key_by(lambda number: number % key_count).process(record_visit)
    visits.write(tg.CsvSink(directory / "out"))
    visits.write(FirstRecordSink())
else:
    numbers = job.read(NumberSource(burst=float("inf")))
    (numbers.key_by(lambda number: number).map(lambda number: number) if argument == "keyed" else numbers).write(
        SlowSink()
    )
job.run()
