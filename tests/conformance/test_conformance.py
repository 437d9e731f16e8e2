"""Tidegate produces the output that was recorded from Apache Flink."""

import json
import random

import pytest
from conformance import programs

import tidegate as tg
from tidegate.runtime.time.valve import WatermarkValve

SINGLE_BATCH_SIZE = 1_000_000
BATCHINGS = "single", "small", "whole", "default"


def is_job_case(case):
    return case["kind"] != "valve" and case["compare"] != "error" and not case.get("flink_defect")


def supports_columnar(case):
    """Return whether `case` can be expressed with built-in aggregates on the columnar operator."""
    if not is_job_case(case) or case["kind"] != "window" or len(case["stages"]) > 1 or not case["final_watermark"]:
        return False
    [stage] = case["stages"]
    has_builtin_assigner = stage["assigner"]["type"] in ("tumbling", "sliding", "session")
    has_builtin_aggregate = stage["function"]["type"] in ("aggregate", "aggregate_process", "sum", "min", "max")
    return has_builtin_assigner and has_builtin_aggregate and not stage["trigger"] and not stage["evictor"]


class UnboundedSource(tg.Source):
    """An unbounded source that fails the job once a checkpoint covers all of `events`."""

    bounded = False

    def __init__(self, events):
        self.events = events

    def open(self, split, position, context):
        return UnboundedReader(self.events)


class UnboundedReader(tg.Reader):
    def __init__(self, events):
        self.events, self.offset = events, 0

    def read(self, limit):
        records = self.events[self.offset : self.offset + limit]
        self.offset += len(records)
        return tg.Chunk(records, waiting=True)

    def position(self):
        return self.offset

    def commit(self, position):
        if position == len(self.events):
            raise tg.DataError("Everything is processed.")


def get_batch_size(case, batching):
    """With the default batching, operators also buffer their input."""
    sizes = {"single": 1, "small": random.Random(case["id"]).randint(2, 9), "whole": SINGLE_BATCH_SIZE, "default": None}
    return sizes[batching]


def run_case(case, batch_size):
    if case.get("final_watermark", True):
        return programs.build_case(tg.Job(batch_size=batch_size), case).collect(inline=True)
    job, rows = tg.Job(f"open {batch_size}", batch_size=batch_size, checkpoint_every="10ms"), []
    programs.build_case(job, case, UnboundedSource).filter(lambda row: rows.append(row)).print()
    with pytest.raises(tg.JobFailed, match="Everything is processed"):
        job.run(inline=True)
    return rows


def list_preceding_watermarks(case):
    watermarks, spec = [-(2**63)], case["watermarks"]
    for event in case["events"]:
        generated = [event[1] - spec["delay"] - 1] if spec["type"] == "bounded" else event[3:]
        watermarks.append(max([watermarks[-1], *generated]))
    return watermarks


def assert_expected_rows(case, rows, *, check_watermarks=True):
    """With `check_watermarks`, also assert the watermark that precedes each result."""
    rows = json.loads(json.dumps(rows))
    expected = [dict(row) for row in case["expected"]["main"]]
    main = [row for row in rows if "late" not in row]
    for row in expected:
        if (step := row.pop("step", None)) is not None and check_watermarks:
            row["after"] = list_preceding_watermarks(case)[step]
    for row in main:
        if not check_watermarks or case["kind"] == "join":
            del row["after"]
    sort_key = {
        "per_key": lambda row: str(row["key"]),
        "per_window": lambda row: (str(row["key"]), row["ts"]),
        "multiset": lambda row: json.dumps(row, sort_keys=True),
    }[case["compare"]]
    assert sorted(main, key=sort_key) == sorted(expected, key=sort_key)

    late = [(row["ts"], row["out"]) for row in rows if "late" in row]
    expected_late = [(row["ts"], row["out"]) for row in case["expected"].get("late", [])]
    assert late == expected_late if check_watermarks else sorted(late) == sorted(expected_late)


@pytest.mark.cases(where=is_job_case)
@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.sampled(len(BATCHINGS))
def test_case(case, batching):
    assert_expected_rows(case, run_case(case, get_batch_size(case, batching)))


@pytest.mark.cases(where=supports_columnar)
@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.sampled(len(BATCHINGS))
def test_case_on_columnar_operator(case, batching):
    function = case["stages"][0]["function"]
    emits_full_records = function["type"] in ("sum", "min", "max") and not function.get("value_only")
    expected = [{**row, "out": row["out"][2] if emits_full_records else row["out"]} for row in case["expected"]["main"]]
    window, results = programs.build_columnar_case(tg.Job(batch_size=get_batch_size(case, batching)), case)
    assert window._edges[0].node.is_vectorizable
    rows = results.collect(inline=True)
    if function["type"] != "aggregate_process":
        rows = [{name: value for name, value in row.items() if name != "window"} for row in rows]
    assert_expected_rows({**case, "expected": {**case["expected"], "main": expected}}, rows, check_watermarks=False)


@pytest.mark.cases(where=lambda case: is_job_case(case) and case.get("final_watermark", True))
def test_sampled_cases_on_cluster(cases):
    sample = random.Random(0).sample(cases, min(len(cases), 60))
    job = tg.Job(parallelism=2, batch_size=5)
    first, *others = (programs.build_case(job, case).map(lambda row, id=case["id"]: (id, row)) for case in sample)

    rows = first.union(*others).collect()

    for case in sample:
        assert_expected_rows(case, [row for id, row in rows if id == case["id"]], check_watermarks=False)


@pytest.mark.cases(where=lambda case: case["compare"] == "error")
def test_case_fails(case):
    # Tidegate may detect at planning time an error that Flink detects only at run time.
    errors = tg.PlanError if case["expected"]["error"]["phase"] == "build" else (tg.PlanError, tg.JobFailed)
    with pytest.raises(errors, match=r"offset|gap|lateness|merge|size|slide"):
        programs.build_case(tg.Job(), case).collect(inline=True)


@pytest.mark.cases(where=lambda case: case.get("flink_defect"))
def test_records_lost_by_flink_defect_are_emitted(case):
    for batch_size in (1, SINGLE_BATCH_SIZE, None):
        emitted_records = [list(record) for row in run_case(case, batch_size) for record in row["out"]]

        assert sorted(emitted_records) == sorted(event[:3] for event in case["events"])
        assert len(emitted_records) > sum(len(row["out"]) for row in case["expected"]["main"])


@pytest.mark.cases(where=lambda case: case["kind"] == "valve")
def test_valve(case):
    valve = WatermarkValve(case["channels"])

    emitted = [
        valve.set_idle(channel, item == "idle") if isinstance(item, str) else valve.update_watermark(channel, item)
        for channel, item in case["script"]
    ]

    assert emitted == case["expected"]["emitted"]
