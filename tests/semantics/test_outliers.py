"""Timestamps far ahead of the rest of their split."""

import random

import numpy as np
import pytest
from semantics.drivers import collect_inline, read_with_event_time

import tidegate as tg
from tidegate.runtime.time.outliers import MaxTimestampTracker

HOUR = 3_600_000
DAY = 24 * HOUR


@pytest.mark.parametrize("batch_size", [1, None])
@pytest.mark.parametrize("index", [0, 1, 30])
@pytest.mark.parametrize(("interval", "lead"), [(1000, 2 * HOUR), (1000, DAY), (2 * HOUR, 20 * DAY)])
def test_lone_future_timestamp_makes_no_record_late(interval, lead, index, batch_size):
    records = [("a", n * interval) for n in range(40)]
    records.insert(index, ("a", index * interval + lead))
    windows = read_with_event_time(tg.Job(batch_size=batch_size), records).key_by(0).window(tg.Tumbling("1s"))

    assert [row.n for row in collect_inline(windows.aggregate(n=tg.Count()))] == [1] * 41


def test_sparse_split_has_a_watermark_before_each_record():
    tracker = MaxTimestampTracker(max_delay=0, max_jump=30 * DAY)
    days = np.arange(1000) * DAY

    assert tracker.observe_timestamps(days)[1:-1].tolist() == days[:-1].tolist()
    assert (tracker.pending_jumps, tracker.outlier_count) == ([999 * DAY], 0)


@pytest.mark.parametrize("seed", range(30))
def test_vectorized_tracking_equals_sequential_tracking(seed):
    rng = random.Random(seed)
    steps = rng.choices([0, 1000, HOUR, HOUR + 1, DAY, 40 * DAY], [50, 500, 5, rng.choice([1, 500]), 3, 1], k=600)
    errors = rng.choices([0, -HOUR, 2 * HOUR, 50 * DAY], [rng.choice([10, 1000]), 1, 1, 1], k=600)
    timestamps = np.cumsum(steps) + errors
    horizon = int(timestamps[-1]) + DAY
    vectorized, sequential = (MaxTimestampTracker(max_delay=0, max_jump=30 * DAY) for _ in range(2))

    batches = np.split(timestamps, sorted(rng.choices(range(600), k=rng.choice([1, 200]))))
    maxima = np.concatenate([vectorized.observe_timestamps(batch, horizon)[:-1] for batch in batches])

    assert maxima.tolist() == [sequential._observe_timestamp(timestamp, horizon) for timestamp in timestamps.tolist()]
    assert vars(vectorized) == vars(sequential)
