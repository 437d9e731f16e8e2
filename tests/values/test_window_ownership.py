"""Windows and folds share no record between results, and keep no change of a call that failed."""

import pytest

import tidegate as tg


def read_amounts(amounts, **options):
    records = [{"time": time, "amount": amount, "tags": []} for time, amount in enumerate(amounts)]
    return tg.Job(**options).read(records, time="time").key_by(lambda _: "key")


def append_tag(record):
    record["tags"].append("tag")
    return record


def add_inverse(first, second):
    first["tags"].append(second["time"])
    first["amount"] += 1 / second["amount"]
    return first


@pytest.mark.parametrize("method", ["max_by", "sum"])
def test_overlapping_windows_emit_separate_records(method):
    windows = read_amounts([1]).window(tg.Sliding("3s", every="1s"))
    results = getattr(windows, method)("amount").map(append_tag).collect(inline=True)
    assert [record["tags"] for record in results] == [["tag"]] * 3


def test_a_window_function_may_modify_what_it_yielded():
    def emit_totals(key, context, records):
        result = {"total": 0}
        for record in records:
            result["total"] += record["amount"]
            yield result

    results = read_amounts([1, 2]).window(tg.Tumbling("1s")).process(emit_totals).collect(inline=True)
    assert results == [{"total": 1}, {"total": 3}]


@pytest.mark.parametrize("assigner", [tg.Tumbling("1s"), tg.Session("1s")], ids=repr)
def test_a_failed_fold_leaves_the_accumulator_unchanged(assigner):
    stream = read_amounts([1, 1, 0, 1] * 30, on_error="dead_letters")
    [result] = stream.window(assigner).reduce(add_inverse).collect(inline=True)
    assert result["tags"] == [time for time in range(1, 120) if time % 4 != 2]


def test_a_failed_rolling_fold_leaves_the_accumulator_unchanged():
    results = read_amounts([1, 0, 2], on_error="dead_letters").reduce(add_inverse).collect(inline=True)
    assert [record["tags"] for record in results] == [[], [2]]


def test_a_failed_window_function_leaves_no_output_or_state():
    def emit_count(key, context, records, count=tg.ValueState(0)):
        count.update(count.value() + 1)
        yield count.value()
        yield 1 / records[0]["amount"]

    windows = read_amounts([0, 2], on_error="dead_letters").window(tg.Tumbling("1ms"))
    assert windows.process(emit_count).collect(inline=True) == [1, 0.5]
