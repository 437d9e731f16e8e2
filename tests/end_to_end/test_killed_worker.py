"""Recovery from SIGKILL, with real processes and sockets."""

import os
import signal
import sys

import numpy as np
import polars as pl
import pytest

from support.cluster import ROOT, read_csvs, run_in_background, run_python, wait_for_job, write_script

ROW_COUNT = 6000  # In each of three files.

JOB = """
    import sys
    from pathlib import Path

    import tidegate as tg

    directory, job_name, parallelism = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])

    class LimitedSource(tg.CsvSource):
        '''Reads each file up to the count in the file "row_limit", and logs each start position.'''

        def open(self, split, position, context):
            row_count, inner_position = position or (0, None)
            with open(directory / f"{job_name}.starts", "a") as starts:
                print(row_count, file=starts)
            return LimitedReader(super().open(split, inner_position, context), row_count)

        def progress(self, split, position):
            return None

        def check_ended(self, split, position):
            pass

    class LimitedReader(tg.Reader):
        def __init__(self, reader, row_count):
            self.reader, self.row_count = reader, row_count

        def read(self, limit):
            remaining = int((directory / "row_limit").read_text()) - self.row_count
            chunk = self.reader.read(min(remaining, 100)) if remaining > 0 else tg.Chunk([], waiting=True)
            self.row_count += len(chunk.records) if chunk else 0
            return chunk

        def position(self):
            return self.row_count, self.reader.position()

    job = tg.Job(job_name, parallelism=parallelism, checkpoint_every="50ms")
    keyed = job.read(LimitedSource(directory / "in"), time="ts", time_unit="ms", max_delay="20ms").key_by("key")
    for name, window in [("tumbling", tg.Tumbling("700ms")), ("sliding", tg.Sliding("900ms", every="300ms")),
                         ("session", tg.Session("40ms"))]:
        totals = keyed.window(window).aggregate(n=tg.Count(), total=tg.Sum("x"), low=tg.Min("x"), mean=tg.Mean("x"))
        totals.name(name).write(tg.CsvSink(directory / job_name / name))
    job.run()
"""


def set_row_limit(directory, row_limit):
    (directory / "row_limit.new").write_text(str(row_limit))
    (directory / "row_limit.new").replace(directory / "row_limit")


def write_input(directory):
    (directory / "in").mkdir()
    rng = np.random.default_rng(0)
    for n in range(3):
        times = np.arange(ROW_COUNT) * 2 - rng.integers(20, size=ROW_COUNT)
        columns = {"key": rng.integers(40, size=ROW_COUNT), "ts": times, "x": rng.integers(1, 999, size=ROW_COUNT)}
        pl.DataFrame(columns).write_csv(directory / "in" / f"{n}.csv")


@pytest.mark.parametrize("parallelism", [1, 2, 3])
@pytest.mark.sampled(3)
def test_job_resumes_from_checkpoint_after_each_kill_and_matches_baseline(tmp_path, parallelism):
    write_input(tmp_path)
    script, kill_offsets = write_script(tmp_path / "job.py", JOB), [1000, 3000, 5000]

    set_row_limit(tmp_path, kill_offsets[0])
    with run_in_background([sys.executable, script, tmp_path, "killed", parallelism]) as job:
        for kill_count, row_limit in enumerate(kill_offsets):
            set_row_limit(tmp_path, row_limit)
            status = wait_for_job("killed", lambda s: s.restarts == kill_count and s.records_read >= 3 * row_limit)  # noqa: B023
            min_checkpoint = (status.last_checkpoint or 0) + 2
            running = wait_for_job("killed", lambda s: (s.last_checkpoint or 0) >= min_checkpoint)  # noqa: B023
            set_row_limit(tmp_path, row_limit + 900)  # So that records are in flight.
            os.kill(running.workers[kill_count % parallelism].pid, signal.SIGKILL)
            wait_for_job("killed", lambda s: s.restarts > kill_count and s.state == "running")  # noqa: B023
        set_row_limit(tmp_path, ROW_COUNT + 1)
        _, summary = job.communicate()
    run_python(script, tmp_path, "baseline", 2)

    assert job.returncode == 0, summary
    assert f"{3 * ROW_COUNT:,} records read" in summary and "3 restarts" in summary
    for name in ("tumbling", "sliding", "session"):
        assert read_csvs(tmp_path / "killed" / name) == read_csvs(tmp_path / "baseline" / name) != []
    assert sum(row[3] for row in read_csvs(tmp_path / "killed" / "tumbling")) == 3 * ROW_COUNT
    starts = sorted(map(int, (tmp_path / "killed.starts").read_text().split()))
    assert starts[:3] == [0, 0, 0] and starts[3] >= kill_offsets[0] and starts[-1] >= kill_offsets[-1]


@pytest.mark.slow
def test_the_demo():
    stdout = run_python(ROOT / "examples" / "demo.py").stdout

    assert "kill -9" in stdout
    assert "1,497 rows, 26,026 flights, 250,883 minutes of delay." in stdout
