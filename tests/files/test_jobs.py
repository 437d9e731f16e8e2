"""File connectors in complete jobs, with worker processes."""

import gzip
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import tidegate as tg
from support.cluster import read_csvs, run_in_background, run_python, wait_for_job, wait_until, write_script


def write_copy_job(source, options=""):
    return write_script(
        Path("job.py"),
        f"""
        import tidegate as tg
        job = tg.Job("copy", parallelism=2, checkpoint_every="50ms")
        job.read({source}{options}).write(tg.CsvSink("out", roll_every="100ms"))
        job.run()
        """,
    )


def format_numbers(start, stop):
    return "".join(f"{n}\n" for n in range(start, stop))


def read_output():
    return sorted(n for (n,) in read_csvs("out"))


def append_text(name, text):
    with open(name, "a") as file:
        file.write(text)


def kill_workers():
    status = wait_for_job("copy", lambda status: status.state == "running" and len(status.workers) == 2)
    for worker in status.workers:
        os.kill(worker.pid, signal.SIGKILL)
    return status.restarts


def test_watched_directory_is_read_exactly_once_across_kills():
    os.mkdir("in")
    append_text("in/a.csv", "n\n" + format_numbers(0, 100) + "10")
    command = [sys.executable, write_copy_job('tg.CsvSource("in", watch=True)')]
    with run_in_background(command):
        wait_until(lambda: len(read_output()) >= 100)
        restarts = kill_workers()
        append_text("in/a.csv", "0\n" + format_numbers(101, 200))
        os.rename("in/a.csv", "in/a.csv.1")
        append_text("in/a.csv", "n\n" + format_numbers(200, 300))
        wait_until(lambda: len(read_output()) >= 300)
        status = wait_for_job("copy", lambda status: status.restarts > restarts)
        assert status.restored_from is not None
    # While the job is stopped, rotate the file and add a file with an old modification time.
    append_text("in/a.csv", format_numbers(300, 400))
    Path("in/a.csv.2.gz").write_bytes(gzip.compress(Path("in/a.csv").read_bytes()))
    Path("in/a.csv").write_text("n\n" + format_numbers(400, 500))
    append_text("old.csv", "n\n" + format_numbers(500, 600).rstrip())
    os.utime("old.csv", (0, 0))
    os.rename("old.csv", "in/old.csv")
    with run_in_background(command):
        wait_until(lambda: len(set(read_output())) >= 600)
    assert read_output() == list(range(600))


def test_standard_input_is_replayed_after_a_kill():
    with run_in_background([sys.executable, write_copy_job('tg.CsvSource("-")')], stdin=subprocess.PIPE) as job:
        job.stdin.write("n\n" + format_numbers(0, 100))
        job.stdin.flush()
        wait_until(lambda: len(read_output()) >= 100)
        job.stdin.write(format_numbers(100, 5000) + "50")
        job.stdin.flush()
        kill_workers()
        _, errors = job.communicate("00\n" + format_numbers(5001, 6000), timeout=120)
    assert job.returncode == 0, errors
    assert read_output() == list(range(6000))


def test_resume_with_different_stdin_is_rejected():
    with run_in_background([sys.executable, write_copy_job('tg.CsvSource("-")')], stdin=subprocess.PIPE) as job:
        job.stdin.write("n\n1\n")
        job.stdin.flush()
        wait_until(read_output)
    assert "another standard input" in run_python("job.py", input="n\n1\n2\n", check=False).stderr
    assert read_output() == [1]


def test_standard_input_may_be_a_gzipped_file(write_file):
    with open(write_file("a.gz", gzip.compress(b'{"n": 1}\n{"n": 2}')), "rb") as file:
        run_python(write_copy_job('tg.JsonSource("-")'), stdin=file)
    assert read_output() == [1, 2]


def test_malformed_row_fails_job_and_job_resumes_after_fix(write_file):
    write_file("a.csv", "n\n" + format_numbers(0, 1500) + "oops\n1501\n")
    failed = run_python(write_copy_job('tg.CsvSource("a.csv")', ", rate=1500"), check=False)
    assert failed.returncode and "a.csv, line 1502" in failed.stderr and not os.path.exists("out/_SUCCESS")
    write_file("a.csv", "n\n" + format_numbers(0, 1502))
    run_python("job.py")
    assert read_output() == list(range(1502))
    assert sorted(os.listdir()) == ["a.csv", "job.py", "out"] and os.path.exists("out/_SUCCESS")


def test_malformed_rows_become_dead_letters(write_file):
    job = tg.Job("j", on_error="dead_letters")
    rows = job.read(tg.CsvSource(write_file("a.csv", "n,At\n1,2026-03-04\n2\n3,\n4,4 Mar 2026\n")), time="at")
    rows.select("n").write(tg.CsvSink("out"))
    directory = Path(job.run(inline=True).dead_letter_folder)
    letters = [json.loads(line) for path in directory.rglob("*.jsonl") for line in path.read_text().splitlines()]
    assert sorted(letter["detail"][:13] for letter in letters) == ["a.csv, line 3", "a.csv, line 4"]
    assert read_output() == [1, 4]


@pytest.mark.parametrize("batch_size", [100, None])
def test_floats_and_fields_after_sample_reach_aggregate(write_file, batch_size):
    write_file("a.jsonl", '{"t": 1, "n": 1}\n' * 2000 + '{"t": 2, "n": 1.5, "tip": 2}\n')
    rows = tg.Job(batch_size=batch_size).read(tg.JsonSource("a.jsonl"), time="t")
    (total,) = rows.window_all(tg.Tumbling("1s")).aggregate(n=tg.Sum("n"), tip=tg.Sum("tip")).collect(inline=True)
    assert (total.n, total.tip) == (2001.5, 2)


def test_header_only_file_produces_no_results(write_file):
    rows = tg.Job().read(tg.CsvSource(write_file("a.csv", "t,n\n")), time="t").filter(tg.col("n") > 1)
    assert rows.window_all(tg.Tumbling("1s")).aggregate(n=tg.Sum("n")).collect(inline=True) == []


def test_lookup_resolves_column_name_variants(write_file):
    sales = tg.Job().read(tg.CsvSource(write_file("a.csv", "SHOP,n\n1,5\n")))
    enriched = sales.lookup(tg.CsvSource(write_file("b.csv", "Shop;Home City\n1;Oslo\n")), on="shop")
    assert list(map(dict, enriched.select("home_city", "N").collect(inline=True))) == [{"home_city": "Oslo", "N": 5}]


def test_nested_field_may_first_appear_after_sample(write_file):
    write_file("a.jsonl", '{"user": {"id": 1}}\n' * 3000 + '{"user": {"id": 2, "vip": true}}\n')
    rows = tg.Job().read(tg.JsonSource("a.jsonl"))
    with pytest.raises(tg.PlanError, match=r"Did you mean 'user\.id'"):
        rows.select("user.idd")
    assert [row.vip for row in rows.select("user.vip").collect(inline=True)] == [None] * 3000 + [True]


def test_parquet_sink_preserves_large_integer_followed_by_float():
    job = tg.Job(batch_size=1)
    job.read([{"n": 2**53 + 1}, {"n": 1.5}]).write(tg.ParquetSink("out"))
    job.run(inline=True)
    assert pl.read_parquet("out").to_series().to_list() == [2**53 + 1, 1.5]


def test_booleans_round_trip_through_partition_directories():
    job, rows = tg.Job(), [{"n": 1, "paid": False}, {"n": 2, "paid": True}, {"n": 3, "paid": None}]
    job.read(rows).write(tg.ParquetSink("out", partition_by="paid"))
    job.run(inline=True)
    actual = tg.Job().read(tg.ParquetSource("out")).collect(inline=True)
    assert sorted(map(dict, actual), key=lambda row: row["n"]) == rows
