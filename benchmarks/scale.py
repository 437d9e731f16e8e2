"""Counts the messages of a keyed window job in the simulator, and times its checkpoints on the virtual clock.

It runs the production engine with simulated latencies, so the results are the same on every machine.
"""

import statistics
import sys
from collections import Counter

import polars as pl
from harness import create_work_directory, parse_quick_flag, print_table

import tidegate as tg
from tidegate.cluster.simulation import SimulatedLatencies, simulate_job

BATCHES_PER_SPLIT, BATCH_SIZE, KEY_COUNT = 3, 100, 1000
WORKERS_PER_HOST = 8
CHECKPOINT_MESSAGES = (
    "TriggerCheckpoint",
    "AcknowledgeCheckpoint",
    "NotifyCheckpointComplete",
    "TransactionsCommitted",
)


def generate_batch(split: int, batch_index: int) -> pl.DataFrame:
    """Return a split's records for one second of event time."""
    numbers = pl.int_range(BATCH_SIZE)
    return pl.select(key=(split * BATCH_SIZE + numbers) % KEY_COUNT, ts=batch_index * 1000 + numbers)


class CheckpointPacedSource(tg.Source):
    """Each split emits one batch after each checkpoint, so every worker has the same load at any parallelism."""

    tabular = True

    def __init__(self, split_count: int) -> None:
        self.split_count = split_count

    def splits(self) -> list[str]:
        return list(map(str, range(self.split_count)))

    def open(self, split: str, position: int | None, context: tg.ReadContext) -> tg.Reader:
        return CheckpointPacedReader(int(split), position or 0)


class CheckpointPacedReader(tg.Reader):
    def __init__(self, split: int, batch_index: int) -> None:
        self.split, self.batch_index, self.committed_index = split, batch_index, batch_index

    def read(self, limit: int) -> tg.Chunk | None:
        if self.committed_index < self.batch_index:
            return tg.Chunk([], waiting=True)
        if self.batch_index == BATCHES_PER_SPLIT:
            return None
        self.batch_index += 1
        return tg.Chunk(generate_batch(self.split, self.batch_index - 1))

    def position(self) -> int:
        return self.batch_index

    def commit(self, position: int) -> None:
        self.committed_index = position


def measure_parallelism(parallelism: int) -> list[object]:
    with create_work_directory() as work_directory:
        job = tg.Job("scale", parallelism=parallelism, checkpoint_every="2s")
        records = job.read(CheckpointPacedSource(parallelism), time="ts", time_unit="ms", max_delay="0s")
        windows = records.key_by("key").window(tg.Tumbling("1s")).aggregate(count=tg.Count())
        windows.select("key", "window_start", "count").write(tg.CsvSink(work_directory / "out"))
        host_count = -(-parallelism // WORKERS_PER_HOST)
        outcome = simulate_job(*job._build_job_spec(), work_directory / "home", hosts=host_count)
        if outcome.status.state != "finished" or outcome.status.restarts:
            sys.exit(f"The job should finish with no restart: {outcome.status.failures} {outcome.status.error}")
        output_rows = pl.read_csv(work_directory / "out" / "*.csv").rows()
    input_rows = (
        row
        for split in range(parallelism)
        for batch_index in range(BATCHES_PER_SPLIT)
        for row in generate_batch(split, batch_index).rows()
    )
    expected = Counter((key, ts - ts % 1000) for key, ts in input_rows)
    if sorted(output_rows) != sorted((*window, count) for window, count in expected.items()):
        sys.exit(f"Output mismatch at parallelism {parallelism}.")

    sent_counts = Counter({name.removeprefix("send "): count for name, count in outcome.injection_point_counts.items()})
    durations_ms = [checkpoint.seconds * 1000 for checkpoint in outcome.status.checkpoints]
    counts = [
        sent_counts["ChannelData"],
        sent_counts["AddCredit"],
        sum(sent_counts[name] for name in CHECKPOINT_MESSAGES),
        sent_counts["MetricsReport"] + sent_counts["AlignWatermarks"],
    ]
    return [
        parallelism,
        *(f"{count:,}" for count in counts),
        len(durations_ms),
        f"{statistics.median(durations_ms):.0f} ms, {max(durations_ms):.0f} ms",
    ]


def main() -> None:
    sizes, latencies = (2, 8) if parse_quick_flag(__doc__) else (2, 8, 32, 128), SimulatedLatencies()
    print(
        f"Simulated. On average a message takes {latencies.message * 1000:g} ms, a worker loop iteration "
        f"{latencies.iteration * 1000:g} ms, and writing a snapshot {latencies.write * 1000:g} ms.\n"
    )
    messages = ["Batches and barriers", "Credits", "Checkpoint messages", "Status messages"]
    print_table(
        ["Parallelism", *messages, "Checkpoints", "Checkpoint time, median and longest"],
        map(measure_parallelism, sizes),
    )


if __name__ == "__main__":
    main()
