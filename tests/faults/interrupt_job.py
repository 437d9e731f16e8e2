"""`python interrupt_job.py fail|pause SCRIPT` runs an unmodified job, and limits how much its sources read.

The scripts that write fixtures use it. With `fail`, the job fails once its second checkpoint is complete and before any
sink commits it. With `pause`, the job resumes and reads nothing, so that a savepoint has the same positions.
"""

import runpy
import sys

import tidegate as tg

# The number of records that a split has read at the first checkpoint and at the second.
DEFAULT_LIMITS = (46, 52)
LIMITS_BY_SPLIT = {"input/unconfirmed.jsonl": (1, 1), "input/0": (4, 9), "input/1": (5, 7)}


class LimitedSource(tg.Source):
    def __init__(self, source, paused):
        self.source, self.paused, self.checkpoint_count = source, paused, 0
        self.bounded, self.tabular = source.bounded, source.tabular

    @property
    def gains_splits(self):
        return self.source.gains_splits

    def describe(self):
        return self.source.describe()

    def schema(self):
        return self.source.schema()

    def splits(self):
        return self.source.splits()

    def setup(self, context):
        self.source.setup(context)

    def save(self):
        self.checkpoint_count += 1
        return self.source.save()

    def open(self, split, position, context):
        limits = (0, 0) if self.paused else LIMITS_BY_SPLIT.get(split, DEFAULT_LIMITS)
        return LimitedReader(self, self.source.open(split, position, context), limits)


class LimitedReader(tg.Reader):
    def __init__(self, source, reader, limits):
        self.source, self.reader, self.limits, self.record_count = source, reader, limits, 0

    def read(self, limit):
        remaining = self.limits[min(self.source.checkpoint_count, 1)] - self.record_count
        if remaining <= 0:
            return tg.Chunk([], waiting=True)
        if chunk := self.reader.read(min(limit, remaining)):
            self.record_count += len(chunk.records) + len(chunk.rejected)
        return chunk

    def position(self):
        return self.reader.position()

    def commit(self, position):
        if self.source.checkpoint_count > 1 and not self.source.paused:
            raise tg.DataError("Interrupted after checkpoint 2.")

    def close(self):
        self.reader.close()


class LimitedJob(tg.Job):
    def __init__(self, name, **options):
        # 4 s is enough to reach each limit. Without a `batch_size`, operators buffer as they do in production.
        super().__init__(name, **options | {"checkpoint_every": "4s", "batch_size": None})
        self.paused = sys.argv[1] == "pause"

    def read(self, source, *arguments, **options):
        limited_class = type(type(source).__name__, (LimitedSource,), {})  # A state signature has the class name.
        limited = limited_class(source, self.paused) if isinstance(source, tg.Source) else source
        return super().read(limited, *arguments, **options)

    def run(self):
        return super().run(resume=self.paused)


if __name__ == "__main__":
    tg.Job = LimitedJob
    runpy.run_path(sys.argv[2], run_name="__main__")
