"""Sampling streams and running cells again, in this process and in a real IPython kernel."""

import textwrap

import polars as pl
import pytest
from jupyter_client.manager import start_new_kernel

import tidegate as tg


@pytest.fixture
def run_cell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager, client = start_new_kernel(cwd=str(tmp_path), startup_timeout=120)

    def execute_cell(source):
        outputs = []
        reply = client.execute_interactive(textwrap.dedent(source), timeout=200, output_hook=outputs.append)["content"]
        assert reply["status"] == "ok", reply["evalue"]
        return "".join(output["content"].get("data", {}).get("text/plain", "") for output in outputs)

    yield execute_cell
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_cells_can_run_twice_in_a_kernel(run_cell, tmp_path):
    (tmp_path / "live").mkdir()
    (tmp_path / "live" / "a.txt").write_text("a\nb\nc\n")
    run_cell("import dataclasses, tidegate as tg; job = tg.Job(); numbers = job.read([1, 2])")
    for factor in (10, 100):
        output = run_cell(f"""
            @dataclasses.dataclass
            class Order:
                amount: int
            orders = numbers.map(lambda number: Order(number * {factor})).name("orders")
            orders.write(tg.JsonSink("out"))
            job.run(fresh=True)
            orders.collect() == [Order({factor}), Order({2 * factor})]
        """)
        assert output == "True"

    assert pl.read_ndjson(tmp_path / "out" / "*.jsonl")["amount"].to_list() == [100, 200]
    assert run_cell('job.read(tg.TextSource("live", watch=True)).collect(limit=2)') == "['a', 'b']"


def test_collect_runs_no_sink_and_no_other_branch(tmp_path):
    numbers = tg.Job().read([0, 1])
    numbers.map(lambda number: 1 / number).write(tg.JsonSink(tmp_path / "out"))

    assert numbers.collect(inline=True) == [0, 1]
    assert not (tmp_path / "out").exists()


def test_identical_sink_is_added_once_and_a_different_one_is_kept(tmp_path):
    numbers = (job := tg.Job()).read([{"id": 1}])
    for name in ("first", "first", "second"):
        numbers.write(tg.JsonSink(tmp_path / name))

    assert job.run(inline=True).records_written == 2


def test_timeout_ends_the_sampling_of_an_unbounded_source(tmp_path):
    lines = tg.Job(checkpoint_every=None).read(tg.TextSource(tmp_path, watch=True))
    assert lines.collect(inline=True, timeout="200ms") == []

    (tmp_path / "a.txt").write_text("a\n")
    assert lines.collect(inline=True, limit=1, timeout="2m") == ["a"]


def test_collect_frame_keeps_types_and_an_empty_schema():
    frame = pl.DataFrame({"id": [1, 2, 3]}, {"id": pl.Int8})
    rows = tg.Job(batch_size=2).read(frame)

    assert rows.collect_frame(inline=True).equals(frame)
    assert rows.filter(tg.col("id") > 5).collect_frame(inline=True).schema == frame.schema
    assert rows.map(lambda row: {"half": row.id / 2}).collect_frame(inline=True, limit=1).rows() == [(0.5,)]
