"""A job over an unbounded log. A test ends the log or injects a fault by creating a file in the job's directory."""

import ctypes
import json
import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import polars as pl

import tidegate as tg

SPLITS, RATE = 4, 100  # Records per second per split.


def generate_records(split, start, stop):
    n = pl.int_range(start, stop)
    return pl.select(key=(n * 7 + split) % 23, at=n * 10, value=n * (split + 1) % 101)


def consume_fault_request(directory, fault):
    """Delete the trigger file of `fault`. Return True in the one worker that deleted it."""
    with suppress(FileNotFoundError):
        (directory / fault).unlink()
        return True
    return False


def reset_data_connections():
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
            if connection.family == socket.AF_UNIX and connection.getpeername():
                connection.shutdown(socket.SHUT_RDWR)


class LogSource(tg.Source):
    tabular = True

    def __init__(self, directory):
        self.directory, self.start_time = directory, float((directory / "start_time").read_text())

    def splits(self):
        return [str(split) for split in range(SPLITS)]

    def open(self, split, position, context):
        return LogReader(self, int(split), position or 0)


class LogReader(tg.Reader):
    def __init__(self, log, split, offset):
        self.log, self.split, self.offset = log, split, offset

    def read(self, limit):
        end = self.log.directory / "end"
        end_offset = (
            int(end.read_text())
            if (ended := end.exists())
            else int((time.time() - self.log.start_time) * 5) * RATE // 5
        )
        if self.offset >= end_offset:
            return None if ended else tg.Chunk([], waiting=True)
        start, self.offset = self.offset, min(end_offset, self.offset + limit)
        return tg.Chunk(generate_records(self.split, start, self.offset))

    def position(self):
        return self.offset


class FaultTrigger:
    def __init__(self, directory):
        self.directory = directory

    def __call__(self, frame):
        if consume_fault_request(self.directory, "hang"):
            time.sleep(1000)
        if consume_fault_request(self.directory, "delay"):
            time.sleep(1.5)
        if consume_fault_request(self.directory, "hold the GIL"):
            ctypes.PyDLL(None).sleep(30)
        if consume_fault_request(self.directory, "reset"):
            reset_data_connections()
        return frame


class NumberRecords(tg.ProcessFunction):
    record_count = tg.ValueState()

    def process_element(self, record, ctx):
        self.record_count.update((self.record_count.value() or 0) + 1)
        yield {"key": ctx.key, "number": self.record_count.value()}


def main(directory, settings="{}"):
    directory, settings = Path(directory), {"parallelism": 2, "checkpoint_every": "200ms"} | json.loads(settings)
    job = tg.Job("live", **settings)
    keyed = (
        job.read(LogSource(directory))
        .map_batches(FaultTrigger(directory))
        .assign_time("at", time_unit="ms", max_delay="0s")
    )
    keyed = keyed.key_by("key")
    windows = keyed.window(tg.Tumbling("2s")).aggregate(n=tg.Count(), total=tg.Sum("value"))
    windows.write(tg.CsvSink(directory / "out/windows"))
    keyed.process(NumberRecords()).write(tg.CsvSink(directory / "out/numbers"))
    job.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
