"""Windows over records emitted at a fixed rate. Logs each result's latency. Usage: live.py KIND RATE SECONDS

A record's timestamp is its scheduled emission time, so the record that closes a window is emitted at the window's end.
"""

import sys
import time

import numpy as np
import polars as pl

import tidegate as tg

kind, rate, seconds = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
SPLIT_COUNT, KEY_COUNT = 2, 1000


class FixedRateSource(tg.Source):
    bounded, tabular, gains_splits = False, True, False

    def splits(self):
        return [str(n) for n in range(SPLIT_COUNT)]

    def open(self, split, position, context):
        return FixedRateReader(*position or (time.time(), 0))


class FixedRateReader(tg.Reader):
    def __init__(self, start, sent_count):
        self.start, self.sent_count = start, sent_count

    def read(self, limit):
        split_rate = rate // SPLIT_COUNT
        if self.sent_count == split_rate * seconds:
            return None
        indices = np.arange(
            self.sent_count,
            min(int((time.time() - self.start) * split_rate), self.sent_count + limit, split_rate * seconds),
        )
        self.sent_count += len(indices)
        timestamps = ((self.start + indices / split_rate) * 1000).astype(np.int64)
        return tg.Chunk(pl.DataFrame({"key": indices * 7919 % KEY_COUNT, "price": indices % 100, "ts": timestamps}))

    def position(self):
        return self.start, self.sent_count


class LatencySink(tg.Sink):
    def open(self, context):
        return LatencyWriter()


class LatencyWriter(tg.Writer):
    def __init__(self):
        self.lines = []

    def write(self, records):
        now = time.time() * 1000
        self.lines += [f"{row[-2]} {now - row[-2]:.1f} {row[-1]}\n" for row in tg.to_frame(records).rows()]

    def close(self, finished):
        with open(f"results-{time.time_ns()}", "w") as file:
            file.writelines(self.lines)


job = tg.Job("live", parallelism=2, checkpoint_every="1s")
windows = job.read(FixedRateSource(), time="ts", max_delay="0s").key_by("key").window(tg.Tumbling("130ms"))
if kind == "aggregate":
    counts = windows.aggregate(count=tg.Count())
else:
    counts = windows.fold(0, lambda count, _: count + 1, lambda key, ctx, totals: [(ctx.window.end, *totals)])
counts.write(LatencySink())
job.run()
