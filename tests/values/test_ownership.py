"""No two results share a mutable object."""

import asyncio
import json
import math
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl
import pytest

import tidegate as tg
from tidegate.runtime.ownership.copies import clone_record
from tidegate.runtime.ownership.isolation import is_isolated


@dataclass(slots=True, frozen=True)
class Basket:
    items: list


class Pair(NamedTuple):
    key: str
    items: list


def create_accumulating_function(wrap):
    items = []

    def append_item(item):
        items.append(item)
        return wrap(items)

    return append_item


def append_marker(record):
    record["items"].append("marker")
    return record


@pytest.mark.parametrize(
    "wrap",
    [
        lambda items: items,
        lambda items: {"items": items},
        lambda items: ("k", items),
        Basket,
        lambda items: Pair("k", items),
    ],
)
@pytest.mark.parametrize("method", ["map", "flat_map", "async_map"])
def test_a_result_has_the_value_that_it_had_when_it_was_returned(method, wrap):
    append_item = create_accumulating_function(wrap)

    async def append_item_async(item):
        return append_item(item)

    stream = tg.Job(batch_size=10).read([1, 2, 3])
    if method == "flat_map":
        stream = stream.flat_map(lambda item: [append_item(item)])
    else:
        stream = stream.map(append_item if method == "map" else append_item_async)
    assert stream.collect(inline=True) == [wrap([1]), wrap([1, 2]), wrap([1, 2, 3])]


def test_flat_map_results_do_not_share_nested_values():
    stream = tg.Job().read([{"items": []}]).flat_map(lambda record: [{**record}, {**record}])
    assert stream.map(append_marker).collect(inline=True) == [{"items": ["marker"]}] * 2


def test_a_list_may_hold_one_record_twice():
    stream = tg.Job().read([{"items": []}] * 2)
    assert stream.map(append_marker).collect(inline=True) == [{"items": ["marker"]}] * 2


def test_an_input_generator_may_modify_what_it_yielded():
    records = map(create_accumulating_function(lambda items: items), [1, 2])
    assert tg.Job().read(records).collect(inline=True) == [[1], [1, 2]]


def test_immutable_records_are_not_copied():
    for record in ("a", 1.5), Pair("k", (1, (2,))), frozenset({1}):
        assert clone_record(record) is record


def test_usual_functions_need_no_copies():
    def build_pair(line):
        return Pair(line, [math.floor(value) for value in json.loads(line)])

    assert all(is_isolated(function, str) for function in (build_pair, json.loads, str.split, dict, Basket))


def test_functions_that_reach_a_mutable_object_are_detected():
    latest = None

    def replace_latest(record):
        nonlocal latest
        latest = record
        return record

    class Event:
        log = []  # noqa: RUF012

        def get_log(self):
            return self.log

    functions = replace_latest, lambda _: Event.log, lambda event: event.get_log(), {1: []}.get
    assert not any(is_isolated(function, Event) for function in functions)


def test_a_cancelled_await_is_a_dead_letter():
    async def fetch_value(value):
        request = asyncio.create_task(asyncio.sleep(0, value))
        if value == 2:
            request.cancel()
        return await request

    assert tg.Job(on_error="dead_letters").read([1, 2, 3]).map(fetch_value).collect(inline=True) == [1, 3]


def test_flat_map_fails_the_job_if_part_of_a_records_output_has_left():
    def generate_results(count):
        yield from range(count)
        raise ValueError

    assert tg.Job(on_error="dead_letters").read([5] * 3).flat_map(generate_results).collect(inline=True) == []
    with pytest.raises(tg.JobFailed, match="already left the step"):
        tg.Job(on_error="dead_letters").read([100_000]).flat_map(generate_results).collect(inline=True)


def test_map_batches_sends_only_the_failing_rows_to_dead_letters():
    def refuse_nulls(frame):
        assert not frame["n"].has_nulls()
        return frame

    stream = tg.Job(on_error="dead_letters", batch_size=9).read(pl.DataFrame({"n": [1, None, 3, 4, None]}))
    assert [row.n for row in stream.map_batches(refuse_nulls).collect(inline=True)] == [1, 3, 4]


def test_map_batches_may_not_reorder_rows_that_have_event_time():
    def run_job(function):
        frame = pl.DataFrame({"time": [1, 2], "flag": [True, False]})
        return tg.Job(batch_size=9).read(frame, time="time").map_batches(function).collect(inline=True)

    assert [row.flag for row in run_job(lambda frame: frame.select(~tg.col("flag")))] == [False, True]
    with pytest.raises(tg.JobFailed, match="another order"):
        run_job(lambda frame: frame.sort("flag"))
