"""Replaying dead letters, and deleting a job."""

from datetime import date
from decimal import Decimal
from pathlib import Path

import pytest

import tidegate as tg
from support.cluster import run_python, run_tidegate, wait_for_job

ORDER_CLASS = """
    import dataclasses, decimal
    @dataclasses.dataclass
    class Order:
        amount: decimal.Decimal
"""


def test_dead_letters_are_read_as_records_text_or_json(tmp_path):
    (tmp_path / "in.csv").write_text("id,day\n1,2026-01-01\nx,2026-01-02\n")
    job, record = tg.Job("first", on_error="dead_letters"), (Decimal("1.10"), b"\xff", {date(2026, 1, 1)})
    job.read([record]).map(lambda record: 1 / 0).name("divide").print()
    job.read([{"at": None}], time="at").name("untimed").print()
    job.read(tg.CsvSource(tmp_path / "in.csv", types={"id": int})).name("csv").print()
    directory = Path(job.run(inline=True).dead_letter_folder)
    (directory / "release.jsonl").write_text('{"step":"divide","reason":"error","detail":"","record":"[1,2]"}\n')

    def read_dead_letters(step):
        return tg.Job().read(tg.DeadLetterSource("first", step=step)).collect(inline=True)

    assert sorted(read_dead_letters("divide"), key=len) == [[1, 2], record]
    assert read_dead_letters("time of untimed") == [{"at": None}]
    assert read_dead_letters("csv") == ["x,2026-01-02"]
    assert len(read_dead_letters(None)) == 4
    with pytest.raises(tg.PlanError, match=r"no step named 'absent'. It has .*'divide'"):
        read_dead_letters("absent")


def test_dead_letters_with_a_class_of_the_script_are_replayed_on_workers(write_job_script):
    failing_job = """
    job = tg.Job("first", on_error="dead_letters")
    job.read([Order(decimal.Decimal("0.10"))]).map(lambda order: 1 / 0).print()
    job.run(inline=True)
    """
    replay = '\n    print(tg.Job().read(tg.DeadLetterSource("first")).collect())'
    run_python(write_job_script(ORDER_CLASS + failing_job))

    assert run_python(write_job_script(ORDER_CLASS + replay)).stdout == "[Order(amount=Decimal('0.10'))]\n"
    assert "a class that this script does not define" in run_python(write_job_script(replay), check=False).stderr


def test_delete_needs_an_ended_job_and_confirmation_and_keeps_output_and_savepoints(write_job_script, cluster, home):
    cluster.start(1)
    script = write_job_script("""
        job = tg.Job()
        job.read(Live(p0=[{"id": 1}])).write(tg.JsonSink("out"))
        job.run()
    """)
    run_tidegate("submit", "--detach", script)
    wait_for_job("job", lambda job: job.records_written)
    assert "is running" in run_tidegate("delete", "--yes", "job", check=False).stderr
    savepoint = Path(run_tidegate("stop", "job").stdout.strip())
    wait_for_job("job", lambda job: job.state == "stopped")
    assert run_tidegate("delete", "job", input="n\n", check=False).returncode
    assert (home / "checkpoints" / "job").exists()

    run_tidegate("delete", "job", input="y\n")

    assert cluster.get_status().jobs == [] and not list(home.glob("*/job"))
    assert (savepoint / "savepoint.json").exists() and list(Path("out").glob("*.jsonl"))


def test_delete_works_without_a_cluster(home):
    (job := tg.Job("local")).read([1]).print()
    job.run(inline=True)

    run_tidegate("delete", "--yes", "local")

    assert not list(home.glob("*/local"))
