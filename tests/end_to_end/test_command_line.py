"""Commands and their terminal output."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from support.cluster import (
    is_alive,
    read_csvs,
    run_in_background,
    run_python,
    run_tidegate,
    wait_for_job,
    wait_until,
    write_script,
)

SUM_JOB = """
    import sys
    import tidegate as tg

    job = tg.Job("sums", parallelism=2, checkpoint_every="100ms")
    rows = job.read(tg.CsvSource(sys.argv[1]), time="ts", time_unit="ms", max_delay="0s", rate={rate})
    rows = rows{steps}
    rows.key_by("key").window(tg.Tumbling("10ms")).aggregate(total=tg.Sum("x")).write(tg.CsvSink("out"))
    job.run()
"""


@pytest.fixture(autouse=True)
def work_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text("key,ts,x\n" + "".join(f"k{n % 3},{n},{n}\n" for n in range(30_000)))
    return tmp_path


def write_sum_job(work_directory, steps="", rate=None):
    return write_script(work_directory / "job.py", SUM_JOB.format(steps=steps, rate=rate))


def read_output_total():
    return sum(row[3] for row in read_csvs("out"))


def test_a_cluster_runs_lists_and_cancels_jobs(cluster, work_directory):
    cluster.start(2)
    result = run_tidegate("submit", write_sum_job(work_directory), "in.csv")

    assert "30,000 records read, 9,000 written" in result.stderr
    assert read_output_total() == sum(range(30_000))
    status = json.loads(run_tidegate("status", "sums", "--json").stdout)
    assert (status["state"], status["restarts"], status["records_read"]) == ("finished", 0, 30_000)

    run_tidegate("submit", "--detach", "--fresh", write_sum_job(work_directory, rate=10), "in.csv")
    workers = wait_for_job("sums", lambda status: status.records_read and status.state == "running").workers
    assert "running" in run_tidegate("jobs").stdout
    assert "already running" in run_tidegate("submit", work_directory / "job.py", "in.csv", check=False).stderr
    run_tidegate("cancel", "sums")
    assert "cancelled" in run_tidegate("logs", "sums").stdout
    wait_until(lambda: not any(is_alive(worker.pid) for worker in workers))

    idle_workers = wait_until(lambda: cluster.get_status().workers)
    run_tidegate("cluster", "stop")
    assert not any(is_alive(worker.pid) for worker in idle_workers)
    assert run_tidegate("cluster", "status", check=False).returncode


def test_ctrl_c_stops_all_processes_and_second_run_resumes(work_directory):
    with run_in_background(
        [sys.executable, write_sum_job(work_directory, rate=300), "in.csv"], start_new_session=True
    ) as job:
        workers = wait_for_job("sums", lambda status: (status.last_checkpoint or 0) > 3).workers
        os.killpg(job.pid, signal.SIGINT)
        _, stderr = job.communicate()

    assert job.returncode and "Run it again to resume it" in stderr and "Traceback" not in stderr
    assert not any(is_alive(worker.pid) for worker in workers)

    assert "from checkpoint" in run_tidegate("run", "--resume", write_sum_job(work_directory), "in.csv").stderr
    assert read_output_total() == sum(range(30_000))


def test_a_terminal_shows_live_progress_and_then_a_summary(work_directory):
    master_fd, terminal_fd = pty.openpty()
    output = b""
    command = [sys.executable, write_sum_job(work_directory, rate=20_000), "in.csv"]
    with run_in_background(command, stderr=terminal_fd, stdout=subprocess.DEVNULL, env=os.environ | {"COLUMNS": "200"}):
        os.close(terminal_fd)
        with suppress(OSError):
            while text := os.read(master_fd, 4096):
                output += text
    os.close(master_fd)

    assert all(fragment in output for fragment in (b"records/s", b"% |", b"watermark", b"checkpoint"))
    assert b"finished after" in output.splitlines()[-1]


@pytest.mark.parametrize(
    ("file", "steps", "last_row", "fragments"),
    [
        ("missing.csv", "", "", ["missing.csv"]),
        ("in.csv", '.filter(tg.col("prize") > 0)', "", ["prize", "key, ts, x", "job.py"]),
        ("in.csv", "", "k1,30000,lots\n", ["in.csv, line 30002", "'lots'"]),
        (
            "in.csv",
            '.filter(lambda row: 1 / (row.x - 29_999)).name("invert")',
            "",
            ["'invert'", "x=29999", 'job.py", line 7', "ZeroDivisionError"],
        ),
    ],
    ids=["missing file", "unknown column", "bad row", "error in a function"],
)
def test_user_error_prints_one_message_and_commits_no_output(work_directory, file, steps, last_row, fragments):
    with open("in.csv", "a") as rows:
        rows.write(last_row)

    result = run_python(write_sum_job(work_directory, steps), file, check=False)

    assert result.returncode
    assert [fragment for fragment in fragments if fragment not in result.stderr] == [], result.stderr
    assert "/tidegate/" not in result.stderr and len(result.stderr.splitlines()) < 15
    assert read_csvs("out") == []
