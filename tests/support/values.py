"""Seeded random values of every type. Set TIDEGATE_VALUE_SEEDS to the number of seeds for a long run."""

import enum
import math
import os
import struct
from dataclasses import asdict, dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

import tidegate as tg
from tidegate.runtime.values.nanoseconds import attach_nanoseconds

SEEDS = range(int(os.environ.get("TIDEGATE_VALUE_SEEDS", "1")))
BERLIN = ZoneInfo("Europe/Berlin")
_TEXTS = ["", " padded ", "007", "null", "NA", 'a"b,c', "line\nbreak", "\r", "=1+1", "'=1", "\\N", "é😀\u2028"]


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclass
class Point:
    x: float
    label: str | None


def _generate_integer(generator, low, high):
    return generator.choice([low, high - 1, 0, generator.randrange(low, high)])


def _generate_float(generator):
    [random_bits] = struct.unpack("d", generator.randbytes(8))
    return generator.choice([random_bits, generator.random(), 1.0, 5e-324, math.inf, -math.inf, math.nan])


def _generate_datetime(generator):
    return datetime(1970, 1, 1) + timedelta(microseconds=generator.randrange(-(2**51), 2**51))


def _generate_zoned_datetime(generator):
    repeated_hour = datetime(2025, 10, 26, generator.randrange(2), 30)
    return generator.choice([repeated_hour, _generate_datetime(generator)]).replace(tzinfo=UTC).astimezone(BERLIN)


# By column name: the declared type, and a function from a `random.Random` to a value.
COLUMNS = {
    "int8": (pl.Int8, lambda g: np.int8(_generate_integer(g, -128, 128))),
    "int64": (int, lambda g: _generate_integer(g, -(2**63), 2**63)),
    "uint64": (pl.UInt64, lambda g: _generate_integer(g, 0, 2**64)),
    "int128": (pl.Int128, lambda g: _generate_integer(g, -(10**37), 10**37)),
    "float32": (pl.Float32, lambda g: np.float32(g.random())),
    "float64": (float, _generate_float),
    "decimal": (pl.Decimal(38, 10), lambda g: Decimal(f"{_generate_integer(g, -(10**26), 10**26)}E-{g.randrange(11)}")),
    "boolean": (bool, lambda g: g.random() < 0.5),
    "text": (str, lambda g: g.choice(_TEXTS)),
    "binary": (bytes, lambda g: g.randbytes(g.randrange(4))),
    "uuid": (UUID, lambda g: UUID(int=g.getrandbits(128))),
    "enum": (Color, lambda g: g.choice(list(Color))),
    "day": (date, lambda g: g.choice([date.min, date.max, _generate_datetime(g).date()])),
    "clock": (time, lambda g: _generate_datetime(g).time()),
    "naive": (datetime, _generate_datetime),
    "zoned": (pl.Datetime("us", "Europe/Berlin"), _generate_zoned_datetime),
    "nanos": (pl.Datetime("ns"), lambda g: attach_nanoseconds(_generate_datetime(g), g.choice([0, g.randrange(1000)]))),
    "duration": (timedelta, lambda g: timedelta(microseconds=_generate_integer(g, -(2**51), 2**51))),
    "floats": (list[float], lambda g: [_generate_float(g) for _ in range(g.randrange(3))]),
    "map": (dict[int, str], lambda g: {key: g.choice(_TEXTS) for key in g.sample(range(9), g.randrange(3))}),
    "struct": (Point, lambda g: Point(g.random(), g.choice([None, *_TEXTS]))),
}


TYPES = {"id": int} | {name: declared_type for name, (declared_type, _) in COLUMNS.items()}


class EmitAtEnd(tg.ProcessFunction):
    records = tg.ListState()

    def process_element(self, record, ctx):
        self.records.add(record)
        ctx.register_event_time_timer(10**9)

    def on_timer(self, time, ctx):
        return self.records.get()


def create_job(generator):
    return tg.Job(f"job-{generator.random()}", parallelism=2, batch_size=generator.choice([1, 2, 5, 100]))


def buffer_records(stream):
    return stream.map(dict).key_by(lambda record: record["id"] % 5).process(EmitAtEnd())


def generate_records(generator, names, count=24):
    """Return records with a unique `id` and the columns `names`, a fifth of whose values are None."""
    return [
        {"id": index} | {name: None if generator.random() < 0.2 else COLUMNS[name][1](generator) for name in names}
        for index in range(count)
    ]


def to_comparable(value):
    """Return `value` in a form that is equal only for the same value, also for NaN and in a repeated local hour."""
    match value:
        case Point():
            return to_comparable(asdict(value))
        case dict():
            return {key: to_comparable(item) for key, item in value.items()}
        case list():
            return list(map(to_comparable, value))
        case Color():
            return value.value
        case UUID():
            return str(value)
        case np.generic():
            return value.item()
        case float() if math.isnan(value):
            return "not a number"
        case datetime() if value.tzinfo:
            return value.astimezone(UTC)
    return value


def list_differences(expected_records, actual_records):
    """Return (column, expected value, actual value) for each difference. Records are matched by `id`."""
    actual_records = sorted(map(dict, actual_records), key=lambda record: record["id"])
    return [
        (name, value, actual.get(name))
        for expected, actual in zip(expected_records, actual_records, strict=True)
        for name, value in expected.items()
        if to_comparable(value) != to_comparable(actual.get(name))
    ]
