"""Whole jobs: recovery across compile=True and compile=False, spilling, captured values and explanations."""

import os
import signal
import sys
from dataclasses import field, make_dataclass
from types import ModuleType

import polars as pl
import pytest

import tidegate as tg
from support.cluster import run_in_background, run_python, run_tidegate, wait_for_job, write_script
from tidegate.compiler.columns import pack_values
from tidegate.runtime.compiled.snapshots import ColumnarEntries
from tidegate.state.segments import Segment

ROW_COUNT = 360_000

RECOVERY_JOB = """
    import sys
    import tidegate as tg

    class CountUntilEnd(tg.ProcessFunction):
        totals = tg.ValueState({"count": 0})

        def process_element(self, row, ctx):
            totals = self.totals.value()
            totals["count"] += 1
            totals["label"] = row.label
            self.totals.update(totals)
            if row.n % 1000 == ctx.key:
                ctx.register_event_time_timer(10**15)

        def on_timer(self, time, ctx):
            yield {"key": ctx.key, **self.totals.value()}

    def describe_window(key, ctx, totals):
        yield {"key": key, "start": ctx.window.start, "total": totals[0]}

    is_compiled, parallelism, rate = sys.argv[1] == "True", int(sys.argv[2]), int(sys.argv[3]) or None
    job = tg.Job("totals", parallelism=parallelism, checkpoint_every="200ms", compile=is_compiled)
    rows = job.read(tg.CsvSource("rows.csv"), time="time", max_delay="0s", rate=rate).key_by("key")
    rows.process(CountUntilEnd()).write(tg.CsvSink("counts"))
    windows = rows.window(tg.Tumbling("100s"))
    windows.fold(0, lambda total, row: total + row.n, describe_window).write(tg.CsvSink("windows"))
    job.run(resume=rate is None)
"""


def build_rows(row_count, key_count):
    n = pl.int_range(row_count)
    return pl.select(n=n, key=n % key_count, label="é" + n.cast(pl.String), time=1_700_000_000_000 + n)


def list_descriptions(status):
    return [metrics.compilation for metrics in status.steps.values() if metrics.compilation]


@pytest.mark.parametrize(("is_compiled", "parallelisms"), [(True, (1, 2)), (False, (2, 1))])
def test_killed_job_resumes_with_the_other_setting_and_parallelism(tmp_path, is_compiled, parallelisms):
    (rows := build_rows(ROW_COUNT, 1000)).write_csv(tmp_path / "rows.csv")
    script = write_script(tmp_path / "job.py", RECOVERY_JOB)

    with run_in_background(
        [sys.executable, script, is_compiled, parallelisms[0], 30_000], cwd=tmp_path, start_new_session=True
    ) as job:
        status = wait_for_job(
            "totals",
            lambda status: status.last_checkpoint and list_descriptions(status) == ["compiled"] * 2 * is_compiled,
        )
        wait_for_job("totals", lambda later: later.last_checkpoint > status.last_checkpoint + 1)
        os.killpg(job.pid, signal.SIGKILL)
    run_python(script, not is_compiled, parallelisms[1], 0, cwd=tmp_path)

    counts = rows.group_by("key").agg(count=pl.len(), label=pl.last("label"))
    windows = rows.group_by("key", start=pl.col("time") // 100_000 * 100_000).agg(total=pl.sum("n"))
    assert sorted(pl.read_csv(tmp_path / "counts/*.csv").rows()) == sorted(counts.rows())
    assert sorted(pl.read_csv(tmp_path / "windows/*.csv").rows()) == sorted(windows.rows())


def test_compiled_state_spills_when_it_exceeds_the_budget(tmp_path):
    job = tg.Job(state_memory_mb=4, batch_size=20_000)
    pairs = job.read(build_rows(160_000, 80_000)).map(lambda row: (row.key, row.n))
    pairs.key_by(0).reduce(lambda a, b: (a[0], a[1] + b[1])).name("sum").write(tg.CsvSink(tmp_path / "out"))

    status = job.run(inline=True)

    expected = [(key, key) for key in range(80_000)] + [(key, 2 * key + 80_000) for key in range(80_000)]
    assert pl.read_csv(tmp_path / "out/*.csv").rows() == expected
    assert status.steps["sum"].compilation is not None


def test_kernel_sees_a_captured_value_that_another_step_changes():
    rates = {"n": 1}

    def update_rate(frame):
        rates["n"] = frame["n"][0] // 50_000
        return frame

    job = tg.Job(batch_size=50_000)
    results = job.read(build_rows(150_000, 1)).map_batches(update_rate).map(lambda row: row.n * rates["n"])

    assert results.collect(inline=True) == [n * (n // 50_000) for n in range(150_000)]


def test_exception_in_a_compiled_function_has_the_users_traceback():
    def compute_inverse(row):
        return 1 // (row.n - 90_000)

    job = tg.Job(batch_size=50_000)

    with pytest.raises(tg.TidegateError, match=r"(?s)n=90000.*return 1 // \(row.n - 90_000\).*ZeroDivisionError"):
        job.read(build_rows(100_000, 1)).map(compute_inverse).collect(inline=True)


def test_small_job_does_not_import_the_compiler(tmp_path):
    source = """
        import sys
        import tidegate as tg

        assert tg.Job().read(range(1000)).map(lambda n: n + 1).collect(inline=True)[-1] == 1000
        print([name for name in sys.modules if "llvmlite" in name or "compiler.frontend" in name])
    """

    assert run_python(write_script(tmp_path / "job.py", source)).stdout.strip() == "[]"


def test_explain_and_status_name_the_line_that_prevents_compilation(tmp_path):
    build_rows(50_000, 10).write_csv(tmp_path / "rows.csv")
    source = """\
        import tidegate as tg, random

        def add_noise(pair):
            value = pair[1]
            return value + random.random()

        job = tg.Job(batch_size=50_000)
        pairs = job.read(tg.CsvSource("rows.csv")).map(lambda row: (row.key, row.n)).name("pairs")
        pairs.map(add_noise).write(tg.CsvSink("out"))
        print([metrics.compilation for metrics in job.run(inline=True).steps.values() if metrics.compilation])
    """
    script = write_script(tmp_path / "job.py", source)

    explanation = run_tidegate("explain", script, cwd=tmp_path).stdout

    reason = "job.py:5: calling Random.random is not supported"
    assert f"pairs\n{'':13}compiled\n" in explanation and f"not compiled: {reason}" in explanation
    assert "columns=[key, n]" in explanation
    assert run_python(script, cwd=tmp_path).stdout.strip() == str(["compiled", reason])


def test_classes_of_the_script_compile_in_a_worker(tmp_path):
    source = """
        import enum, polars as pl, tidegate as tg
        from collections import namedtuple
        from dataclasses import dataclass, field, replace
        from typing import NamedTuple

        class Tier(enum.Enum):
            GOLD = "gold"

        class Line(NamedTuple):
            cents: int
            count: int = 1

        Pair = namedtuple("Pair", "left right")

        @dataclass(slots=True)
        class Order:
            customer: int
            tier: Tier = Tier.GOLD
            lines: list = field(default_factory=list)

        def price_order(row):
            order = replace(Order(row.n), lines=[Line(5)._replace(count=row.n)])
            return order == Order(0), order.tier.value, Pair(order.lines[0], 0).left.count

        job = tg.Job(parallelism=1, batch_size=50_000)
        job.read(pl.select(n=pl.int_range(50_000))).map(price_order).write(tg.CsvSink("out"))
        print(job.run().steps["map price_order"].compilation)
    """

    assert run_python(write_script(tmp_path / "job.py", source), cwd=tmp_path).stdout.strip() == "compiled"


def test_compiled_snapshot_restores_into_a_class_that_gained_a_field(monkeypatch):
    def define_total(*fields):
        total_type = make_dataclass("Total", ["count", *fields], module=__name__)
        monkeypatch.setattr(sys.modules[__name__], "Total", total_type, raising=False)
        return total_type

    monkeypatch.setitem(sys.modules, __name__, sys.modules.get(__name__, ModuleType(__name__)))
    old_type = define_total()
    columns = {"keys": pack_values(["a", "b"]), "accumulators": pack_values([old_type(1), ...])}
    segment = Segment.from_value("cells", ColumnarEntries("rolling", columns, {}))
    new_type = define_total(("labels", list, field(default_factory=list)))

    assert segment.load_value() == (["a", "b"], [[new_type(1, [])], None])
    assert [layout.fields for layout in segment.classes.values()] == [["count"]]
