"""The inputs and jobs of the growth benchmark, and the sink that measures their worker."""

import json
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

import tidegate as tg
from tidegate.state.process_memory import read_resident_bytes

UNIFORM_KEYS, HOT_KEY, LARGE_RECORDS = DISTRIBUTIONS = "uniform keys", "one hot key", "1 MB records"
UNKEYED = UNIFORM_KEYS, LARGE_RECORDS  # For a case whose cost does not depend on keys.
TIME_OPTIONS = {"time": "ts", "time_unit": "ms", "max_delay": "10ms"}


@dataclass
class GeneratedSource(tg.Source):
    """One record per millisecond. The number of keys is proportional to `record_count`, and so is keyed state."""

    distribution: str
    record_count: int
    tabular = True

    def generate_records(self, start: int, stop: int) -> pl.DataFrame:
        index = np.arange(start, min(stop, self.record_count))
        keys = index if self.distribution == LARGE_RECORDS else index * 7919 % max(1, self.record_count // 10)
        if self.distribution == HOT_KEY:
            keys = np.where(index % 10, -1, keys)
        payload = pl.Series(index).cast(pl.String)
        if self.distribution == LARGE_RECORDS:
            payload = pl.Series([text + "x" * 1_000_000 for text in payload], dtype=pl.String)
        return pl.DataFrame({"key": keys, "ts": index, "value": index % 1000, "payload": payload})

    def schema(self):
        return self.generate_records(0, 0).schema

    def open(self, split, position, context):
        return GeneratedReader(self, position or 0)


@dataclass
class GeneratedReader(tg.Reader):
    source: GeneratedSource
    offset: int

    def read(self, limit):
        records = self.source.generate_records(self.offset, self.offset + limit)
        self.offset += len(records)
        return tg.Chunk(records) if len(records) else None

    def position(self):
        return self.offset


@dataclass
class Input:
    job: tg.Job
    directory: Path
    distribution: str
    record_count: int

    def read_records(self):
        return self.job.read(GeneratedSource(self.distribution, self.record_count), **TIME_OPTIONS)

    def read_keyed_records(self):
        return self.read_records().key_by("key")

    def read_dimension(self):
        """Return one record for each key, so that a join's output is proportional to its input."""
        key_count = self.record_count if self.distribution == LARGE_RECORDS else self.record_count // 10
        records = self.job.read(GeneratedSource(UNIFORM_KEYS, key_count + 1), **TIME_OPTIONS)
        return records.select(key=tg.col("ts") - 1, label="value")

    def generate_frame(self):
        return GeneratedSource(self.distribution, self.record_count).generate_records(0, self.record_count)

    def read_files(self, source_class, write_frame, rows_per_file=None):
        frame = self.generate_frame()
        (input_directory := self.directory / "input").mkdir()
        for number, rows in enumerate(frame.iter_slices(rows_per_file or len(frame))):
            write_frame(rows, input_directory / f"part{number}")
        options = {} if source_class is tg.TextSource else TIME_OPTIONS
        return self.job.read(source_class(input_directory), **options)


@dataclass
class MeasuringSink(tg.Sink):
    """Discards its records, and writes the worker's run time and peak memory to `path`."""

    path: Path
    clock: Callable[[], float]
    accepts_weights = True

    def open(self, context):
        return MeasuringWriter(self.path, self.clock)


class MeasuringWriter(tg.Writer):
    def __init__(self, path: Path, clock: Callable[[], float]) -> None:
        self._path, self._clock, self._start_time = path, clock, clock()
        self._idle_bytes = self._peak_bytes = read_resident_bytes()
        threading.Thread(target=self._sample_memory, daemon=True).start()

    def _sample_memory(self) -> None:
        while True:
            self._peak_bytes = max(self._peak_bytes, read_resident_bytes())
            time.sleep(0.005)

    def write(self, records):
        pass

    def close(self, finished):
        seconds, memory_mb = self._clock() - self._start_time, (self._peak_bytes - self._idle_bytes) / 2**20
        self._path.write_text(json.dumps({"seconds": seconds, "memory_mb": memory_mb}))


class BufferUntilTimer(tg.ProcessFunction):
    def __init__(self):
        self.payloads = tg.ListState()

    def process_element(self, record, ctx):
        self.payloads.add(record.payload)
        ctx.register_event_time_timer(86_400_000)

    def on_timer(self, time, ctx):
        yield from self.payloads.get()
        self.payloads.clear()


async def get_payload(record):
    return record.payload


def write_avro(frame: pl.DataFrame, path: Path) -> None:
    """Each chunk of the frame becomes a block, of about 1 MB or one record."""
    block_rows = max(1, (len(frame) << 20) // int(frame.estimated_size()))
    pl.concat(frame.iter_slices(block_rows), rechunk=False).write_avro(path, name="Record")


def read_socket(source: Input):
    server = socket.create_server(("127.0.0.1", 0))
    lines = source.generate_frame().write_csv().encode()

    def send_lines() -> None:
        with server, server.accept()[0] as connection:
            connection.sendall(lines)

    threading.Thread(target=send_lines, daemon=True).start()
    return source.job.read(tg.SocketSource(*server.getsockname()))


def join_intervals(source: Input):
    joined = source.read_keyed_records().interval_join(source.read_keyed_records()).between("0ms", "2ms")
    return joined.process(lambda left, right, ctx: [left.payload])


def co_group_windows(source: Input):
    joined = source.read_records().co_group(source.read_records()).where("key").equal_to("key")
    return joined.window(tg.Tumbling("1d")).apply(lambda left, right: [len(left) + len(right)])


def aggregate_windows(assigner, **aggregates):
    return lambda source: source.read_keyed_records().window(assigner).aggregate(**aggregates)


@dataclass
class Case:
    build_stream: Callable[[Input], tg.Stream]
    # At the smaller size, unless the records are large. State that spills at only one size would distort the ratio.
    record_count: int
    distributions: tuple[str, ...] = DISTRIBUTIONS


CASES = {
    "CSV source": Case(lambda s: s.read_files(tg.CsvSource, pl.DataFrame.write_csv), 300_000, UNKEYED),
    "JSON source": Case(lambda s: s.read_files(tg.JsonSource, pl.DataFrame.write_ndjson), 100_000, UNKEYED),
    "Parquet source": Case(lambda s: s.read_files(tg.ParquetSource, pl.DataFrame.write_parquet), 300_000, UNKEYED),
    "Avro source": Case(lambda s: s.read_files(tg.AvroSource, write_avro), 200_000, UNKEYED),
    "socket source": Case(read_socket, 100_000, UNKEYED),
    "text source": Case(lambda s: s.read_files(tg.TextSource, pl.DataFrame.write_csv), 200_000, UNKEYED),
    "one file per record": Case(lambda s: s.read_files(tg.CsvSource, pl.DataFrame.write_csv, 1), 150, (UNIFORM_KEYS,)),
    "expressions": Case(
        lambda s: s.read_records().with_columns(size=tg.col("payload").str.len_bytes()).filter(tg.col("size") > 0),
        500_000,
        UNKEYED,
    ),
    "map": Case(lambda s: s.read_records().map(lambda record: record.payload + "!"), 100_000, UNKEYED),
    "async map": Case(lambda s: s.read_records().map(get_payload), 2000, UNKEYED),
    "flat_map": Case(
        lambda s: s.read_records().flat_map(lambda record: (record.payload + suffix for suffix in "abc")),
        30_000,
        UNKEYED,
    ),
    "reduce": Case(lambda s: s.read_keyed_records().reduce(lambda previous, record: record), 40_000),
    "distinct": Case(lambda s: s.read_keyed_records().distinct(), 100_000),
    "distinct within": Case(lambda s: s.read_keyed_records().distinct(within="1d"), 20_000),
    "process with timers": Case(lambda s: s.read_keyed_records().process(BufferUntilTimer()), 20_000),
    "process in order": Case(
        lambda s: s.read_keyed_records().process(lambda record, ctx: [record.payload], in_order=True), 5000
    ),
    "tumbling window": Case(aggregate_windows(tg.Tumbling("1d"), n=tg.Count(), last=tg.Last("payload")), 200_000),
    "sliding window": Case(
        aggregate_windows(tg.Sliding("4s", "1s"), median=tg.Quantile("value", 0.5), last=tg.Max("payload")), 20_000
    ),
    "session window": Case(aggregate_windows(tg.Session("1h"), n=tg.CountDistinct("payload")), 50_000),
    "window function": Case(
        lambda s: s.read_keyed_records().window(tg.Tumbling("1d")).apply(lambda key, window, records: [len(records)]),
        20_000,
    ),
    "count window": Case(lambda s: s.read_records().key_by(tg.col("key") // 2).count_window(2).max_by("value"), 15_000),
    "interval join": Case(join_intervals, 4000),
    "co_group": Case(co_group_windows, 10_000),
    "lookup": Case(
        lambda s: s.read_records().lookup(GeneratedSource(UNIFORM_KEYS, 1000), on="ts"),
        200_000,
        UNKEYED,
    ),
    "upsert": Case(lambda s: s.read_records().upsert("key"), 100_000),
    "table aggregate": Case(
        lambda s: s.read_keyed_records().aggregate(last=tg.Max("payload"), n=tg.CountDistinct("value")), 50_000
    ),
    "table join": Case(lambda s: s.read_records().join(s.read_dimension(), on="key", how="left"), 100_000),
    "top": Case(lambda s: s.read_keyed_records().top(3, by="value"), 50_000),
    "window top": Case(lambda s: s.read_keyed_records().top(3, by="value", window=tg.Tumbling("1d")), 50_000),
    "first row": Case(lambda s: s.read_keyed_records().deduplicate("first"), 100_000),
    "last row": Case(lambda s: s.read_keyed_records().deduplicate("last"), 100_000),
    "rolling": Case(
        lambda s: s.read_keyed_records().rolling("1d").aggregate(last=tg.Lag("payload"), n=tg.Count()), 50_000
    ),
    "table interval join": Case(
        lambda s: s.read_records().join(s.read_dimension(), on="key", how="left", between=("-1d", "1d")), 50_000
    ),
    "table window join": Case(
        lambda s: s.read_records().join(s.read_dimension(), on="key", how="left", window=tg.Tumbling("1d")), 50_000
    ),
    "as-of join": Case(lambda s: s.read_records().join_asof(s.read_records(), "key"), 50_000),
}
