"""Constructs that the random functions lack: each is compiled to CPython's result, or is reported as unsupported."""

import enum
import textwrap
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial, reduce
from operator import itemgetter

import polars as pl
import pytest

from support.random_functions import GLOBALS, clamp_value, describe_exactly, load_source
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.runtime.batch import Batch
from tidegate.runtime.compiled.stateless import FilterExecutor, FlatMapExecutor, MapExecutor
from tidegate.runtime.fields import Field


class Level(enum.Enum):
    LOW = 1
    HIGH = 2


@dataclass(slots=True, frozen=True)
class Point:
    x: float
    y: float = 0.0


@dataclass
class Basket:
    total: int
    counts: list = field(default_factory=lambda: [0, 0])

    def __post_init__(self):
        self.total += 1


class Counter:
    limit = 3

    def __init__(self, start):
        self.value = start

    def add(self, amount):
        self.value = min(self.value + amount, self.limit)
        return self


class Twice(Counter):
    def __init__(self, start):
        super().__init__(2 * start)


class Size(enum.IntEnum):
    SMALL = 1


ROWS = pl.DataFrame(
    {
        "n": [1, -7, 12],
        "Unit Price": [2.675, None, 0.5],
        "text": ["GET /a/b 200", "é,ß, x ", "a=1;b=22"],
        "time": [datetime(2024, 2, 29, 23, 59), datetime(1969, 1, 1), datetime(2030, 6, 1, 8)],
        "user": [{"id": 1, "name": "a"}, {"id": 2, "name": None}, {"id": 3, "name": "c"}],
        "tags": [[1], [], [2, 3]],
    }
)
NAMES = {
    "Level": Level,
    "Point": Point,
    "Basket": Basket,
    "Counter": Counter,
    "Twice": Twice,
    "Size": Size,
    "clamp_to_4": partial(clamp_value, high=4),
}
NAMES |= {"get_pair": itemgetter(0, 2), "SHARED": [], "TIERS": {n: {"rate": n / 2} for n in range(-9, 20)}}
NAMES |= {"reduce": reduce, "ODD_NUMBERS": set(range(-9, 99, 2)), "LENGTHS": {f"a=1;b={n}": n for n in range(30)}}

SUPPORTED = """
    return row.unit_price, row.get("Unit Price", 0), row.get("missing"), row["user"]["name"] or "", "n" in row
    row.n += 1; return row.n, row[0], len(row)
    return Level.LOW if row.n < 0 else Level.HIGH, (Level.HIGH if row.n > 5 else Level.LOW).name
    return replace(Point(row.n), y=row.n / 2), Point(row.n) == Point(1), Basket(row.n), Counter(row.n).add(1).value
    return TIERS[row.n]["rate"], TIERS.get(row.n * 5, {"rate": 0})["rate"], row.n in {1, 2}
    return row.text.rsplit("/", 1)[-1], row.text.rpartition(" ")[0], len(re.findall("[ab]", row.text))
    return "_".join(row.text.split()), "/".join(row.text.split()[:1])
    first, *rest = row.n, 2, 3; return first, rest, {k: v * 2 for k, v in {"a": row.n}.items()}, dict(row.user, x=1)
    return sum(len(word) for word in row.text.split(",")), max(len(part) for part in row.text.split())
    return bool(re.search(r"\\d+", row.text)), (m := re.search(r"[a-z]", row.text)) and m.group(0)
    return sorted([row.n, 3, -1])[1], sorted((row.text, "b"), reverse=True), hasattr(row, "n")
    return row.time.year, row.time.date(), f"{row.time:%Y-%m}", row.time.isocalendar()[1], row.time.isoweekday()
    return [i * x for i, x in enumerate((row.n, 2))], list(zip((1, 2), [row.n, 3], strict=True)), get_pair(row)
    items = [row.n, 2] + ([3, 4] if row.n > 0 else []); del items[3:]; del items[:-2:2]; return items
    return clamp_to_4(row.n), (lambda x, y=row.n: x + y)(1), list(map(abs, (row.n, -2)))
    return f"{row.n:+05d} {row.n / 3:.1%} {row.text!r}", int(row.n > 0), "%5.1f" % row.n, row.text[::2]
    return list(filter(lambda n: n > 0, (row.n, 2))), reduce(lambda a, b: a * b, (row.n, 2, 3)), deque([row.n, 1], 1)
    return f"{row.n:03d} {row.n / 8:.2f} {row.n / -1000:.1f}", row.n in ODD_NUMBERS, LENGTHS.get(row.text)
    return [word.upper() for word in row.text.split() if word != "x"], dict(zip("ab", (row.n, 1))), Twice(row.n).value
    return re.search(r"(?P<key>[A-Z])=(x)?", row.text + "z=", re.I).groupdict(), re.match(r"(.)(x)?", row.text).groups()
    import hashlib, zlib; return hashlib.sha256(text := row.text.encode()).hexdigest(), zlib.crc32(text), len(text)
    local = datetime.fromtimestamp(row.n * 10**7, PARIS); return local.hour, local.date(), local.isoformat()
    return datetime(2024, 1, 1, abs(row.n), tzinfo=UTC), "".join(reversed(row.text)), math.prod((row.n, 2.5))
    return row.n > Size.SMALL, f"{Size.SMALL if row.n > 0 else Level.LOW}", Pair._make((row.n, 2))
    from copy import deepcopy, replace; return deepcopy([row.user]), replace(Pair(row.n), right=1)
"""
UNSUPPORTED = {
    "return deque([row.n]).rotate()": "rotate",
    "SHARED.append(row.n)": "modifies a list",
    "TIERS[row.n]['rate'] = 0": "modifies a dict",
    "print(row.n)": "calling print",
    "return row.tags": "column 'tags'",
    "return row.text is row.text": "identity",
    "return next({1: row.n}.values())": "next",
    "return row.time.replace(tzinfo=UTC).astimezone(PARIS)": "ZonedTime",
    "return [[row.n]] * 2": "another reference",
    "Counter.limit = row.n": "shared object",
}


def load_function(body, monkeypatch):
    for name, value in NAMES.items():
        monkeypatch.setitem(GLOBALS, name, value)
    return load_source(f"def function(row):\n    {body}\n")["function"]


@pytest.mark.parametrize("body", textwrap.dedent(SUPPORTED).strip().splitlines())
def test_supported_code_gives_cpythons_result(body, monkeypatch):
    function = load_function(body, monkeypatch)

    [output] = MapExecutor(function).prepare_batch(Batch(ROWS))

    expected = list(map(function, Batch(ROWS).to_rows()))
    assert describe_exactly(output.to_rows()) == describe_exactly(expected)


@pytest.mark.parametrize(("body", "reason"), UNSUPPORTED.items())
def test_unsupported_code_is_reported(body, reason, monkeypatch):
    with pytest.raises(UnsupportedCodeError, match=reason):
        MapExecutor(load_function(body, monkeypatch)).prepare_batch(Batch(ROWS))


def test_returned_comprehension_may_have_any_length_unless_it_modifies_its_items(monkeypatch):
    function = load_function("return [[word, row.user] for word in row.text.split(',')]", monkeypatch)
    [output] = FlatMapExecutor(function).prepare_batch(Batch(ROWS))
    assert output.to_rows() == [item for row in Batch(ROWS).to_rows() for item in function(row)]

    function = load_function("counter = Counter(0); return [counter.add(1) for _ in range(row.n)]", monkeypatch)
    with pytest.raises(UnsupportedCodeError):
        FlatMapExecutor(function).prepare_batch(Batch(ROWS))


def validate_number(number):
    if number < 0:
        raise ValueError(f"{number} is negative")
    return number


def parse_fields(row):
    for read_field in (
        lambda: validate_number(row.n),
        lambda: int(row.text.rpartition("=")[2]),
        lambda: 1 / (row.n - 1) + row.unit_price,
        lambda: row.user["name"].upper(),
        lambda: {1: "a"}[row.n],
    ):
        try:
            yield read_field()
        except ZeroDivisionError, KeyError:
            yield None
        except Exception:
            yield "invalid"


def yield_or_recover():
    try:
        yield 0
    except ZeroDivisionError:
        yield 1


def divide_outside_handler(row):
    return sum(row.n // divisor for divisor in yield_or_recover() if row.n < 0)


def print_in_handler(row):
    try:
        return 1 / (row.n + 7)
    except ZeroDivisionError as error:
        print(error)


def test_exception_handlers_run_in_the_kernel():
    [output] = FlatMapExecutor(parse_fields).prepare_batch(Batch(ROWS))

    assert output.to_rows() == [item for row in Batch(ROWS).to_rows() for item in parse_fields(row)]


@pytest.mark.parametrize("function", [divide_outside_handler, print_in_handler])
def test_exception_without_a_compiled_handler_stops_the_kernel(function):
    [output] = MapExecutor(function).prepare_batch(Batch(ROWS))

    assert output.to_rows() == [function(Batch(ROWS).to_rows()[0])]


def test_filter_that_modifies_its_record_is_not_compiled(monkeypatch):
    with pytest.raises(UnsupportedCodeError, match="modifies"):
        FilterExecutor(Field(load_function("row.n = 0; return True", monkeypatch))).prepare_batch(Batch(ROWS))


def test_function_whose_source_has_changed_is_not_compiled(monkeypatch):
    function = load_function("return row.n + 1", monkeypatch)
    load_function("return row.n + 2", monkeypatch)

    with pytest.raises(UnsupportedCodeError, match="has changed"):
        MapExecutor(function).prepare_batch(Batch(ROWS))
