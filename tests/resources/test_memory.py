import random
import sys

import polars as pl
import pytest

import tidegate as tg
from tidegate.runtime.wire.batch_codec import decode_frame, encode_frame
from tidegate.state.process_memory import read_resident_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs the current resident memory")
MEGABYTE = 1 << 20


def measure_growth_mb(stream):
    """`stream` has samples of the worker's resident memory."""
    samples = stream.collect()
    return (max(samples) - min(samples)) / MEGABYTE


@pytest.mark.parametrize("on_error", ["fail", "dead_letters"])
@pytest.mark.parametrize("step", ["flat_map", "process", "map"])
def test_output_batches_are_bounded_in_bytes(step, on_error):
    counts = {"buffered": 0}

    def create_blob(record):
        counts["buffered"] += 1
        return b"%d" % record * (MEGABYTE // 3)

    def consume_blob(blob):
        counts["buffered"] -= 1
        return counts["buffered"]

    job = tg.Job(state_memory_mb=64, on_error=on_error)
    if step == "map":
        blobs = job.read(range(100, 400)).map(create_blob)
    else:
        blobs = getattr(job.read([0]), step)(lambda *_: (create_blob(index) for index in range(100, 400)))

    buffered_counts = blobs.map(consume_blob).collect(inline=True)

    assert len(buffered_counts) == 300 and max(buffered_counts) <= 16


def test_encoded_slice_excludes_the_nested_strings_of_other_rows():
    texts = pl.col("text")
    frame = pl.DataFrame({"text": [f"{index:010000}" for index in range(100)]}).select(
        struct=pl.struct(texts), list=pl.concat_list(texts), category=pl.lit("a", pl.Categorical)
    )

    content = encode_frame(frame[3:4])

    assert len(content) < 30_000
    assert decode_frame(content).equals(frame[3:4]) and decode_frame(content).schema == frame.schema


def test_reference_cycles_are_collected_by_size():
    def create_cycle(record):
        cycle = [b"x" * 100_000]
        cycle.append(cycle)
        return read_resident_bytes()

    assert measure_growth_mb(tg.Job(state_memory_mb=64).read(range(8000)).map(create_cycle)) < 400  # Of 800 MB.


def test_rare_large_keys_are_spilled():
    large_keys = frozenset(random.Random(0).sample(range(60_000), 200))

    def store_value(key, value=tg.ValueState()):
        value.update(b"x" * 2 * MEGABYTE if key in large_keys else 1)
        return [read_resident_bytes()] if key in large_keys else []

    stream = tg.Job(state_memory_mb=32).read(range(60_000)).key_by(lambda key: key).flat_map(store_value)

    assert measure_growth_mb(stream) < 200  # Of 400 MB.
