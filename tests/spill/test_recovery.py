"""Recovery of spilled state on real workers: after a kill, and from a savepoint with a new parallelism and budget."""

import os
import signal
import sys
from pathlib import Path

import pytest

from support.cluster import is_alive, read_csvs, run_in_background, run_tidegate, wait_for_job, wait_until, write_script

KEY_COUNT = 3000
JOB = f"""
    import sys
    from pathlib import Path

    import polars as pl
    import tidegate as tg

    directory, workers, memory_mb = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    table = pl.select(ts=pl.int_range({3 * KEY_COUNT})).with_columns(key=pl.col("ts") * 7 % {KEY_COUNT})


    class PausingSource(tg.Source):
        tabular = True

        def open(self, split, position, context):
            return PausingReader(position or 0)


    class PausingReader(tg.Reader):
        '''Pauses after two of each key's three records, until the file "resume" exists.'''

        def __init__(self, offset):
            self.offset = offset

        def read(self, limit):
            if self.offset == {2 * KEY_COUNT} and not (directory / "resume").exists():
                return tg.Chunk(table.clear(), waiting=True)
            records = table[self.offset : self.offset + 500]
            self.offset += len(records)
            return tg.Chunk(records) if len(records) else None

        def position(self):
            return self.offset

        def commit(self, position):
            if position == {2 * KEY_COUNT}:
                (directory / "saved").touch()


    class SumTimestamps(tg.ProcessFunction):
        entries = tg.ListState()

        def process_element(self, record, ctx):
            self.entries.add((record.ts, bytes(500)))
            ctx.register_event_time_timer(10**6 + record.key)

        def on_timer(self, time, ctx):
            yield ctx.key, sum(ts for ts, _ in self.entries)


    job = tg.Job("big", parallelism=workers, checkpoint_every="100ms", state_memory_mb=memory_mb)
    keyed = job.read(PausingSource(), time="ts", time_unit="ms", max_delay="0s").key_by("key")
    windows = keyed.window(tg.Tumbling("1h"))
    keyed.process(SumTimestamps()).write(tg.CsvSink(directory / "process"))
    windows.aggregate(total=tg.Sum("ts")).select("key", "total").write(tg.CsvSink(directory / "columns"))
    windows.process(lambda key, ctx, rows: [(key, sum(r.ts for r in rows))]).write(tg.CsvSink(directory / "lists"))
    job.run()
"""
SLOW_TO_RESTORE = """
    import time
    import tidegate as tg

    class SlowToUnpickle:
        def __reduce__(self):
            return time.sleep, (6,)  # Simulates large state: a slow restore with no user code on the stack.

    job = tg.Job("slow", checkpoint_every="100ms", stuck_after="4s")
    keyed = job.read([0] * 10_000, rate=10).key_by(abs)
    keyed.process(lambda n, ctx, state=tg.ValueState(): state.update(SlowToUnpickle())).print()
    job.run()
"""


@pytest.fixture
def script(tmp_path):
    return write_script(tmp_path / "big.py", JOB)


def assert_exact_output(directory):
    expected = sorted(((ts * 7 % KEY_COUNT, 3 * ts + 3 * KEY_COUNT) for ts in range(KEY_COUNT)), key=repr)
    for name in ("process", "columns", "lists"):
        assert read_csvs(directory / name) == expected


def list_open_files(pid):
    return [os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir()]


def test_a_killed_worker_loses_no_spilled_state_and_leaves_no_file(script, tmp_path, home):
    with run_in_background([sys.executable, script, tmp_path, 2, 0]) as job:
        wait_until((tmp_path / "saved").exists)
        worker_pid = wait_for_job("big", lambda status: len(status.workers) == 2).workers[0].pid
        if Path("/proc").exists():
            assert any(name.startswith(f"{home}/spill/") for name in list_open_files(worker_pid))
        os.kill(worker_pid, signal.SIGKILL)
        wait_until(lambda: not is_alive(worker_pid))
        (tmp_path / "resume").touch()
        assert job.wait() == 0, job.stderr.read()

    assert wait_for_job("big", bool).restored_from
    assert_exact_output(tmp_path)
    assert not any((home / "spill").iterdir())
    assert (home / "spill").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(("before", "after"), [((2, 0), (1, 512)), ((1, 512), (2, 0))])
def test_savepoint_is_independent_of_spilling(before, after, script, tmp_path):
    with run_in_background([sys.executable, script, tmp_path, *before]) as job:
        wait_until((tmp_path / "saved").exists)
        run_tidegate("stop", "big")
        assert job.wait() == 0, job.stderr.read()
    (tmp_path / "resume").touch()

    run_tidegate("run", "--from", wait_for_job("big", bool).savepoint, script, tmp_path, *after)

    assert_exact_output(tmp_path)


def test_slow_restore_is_not_reported_as_stuck_function(tmp_path):
    with run_in_background([sys.executable, write_script(tmp_path / "slow.py", SLOW_TO_RESTORE)]):
        busy = wait_for_job("slow", lambda job: job.records_read > 1)
        saved = wait_for_job("slow", lambda job: (job.last_checkpoint or 0) > (busy.last_checkpoint or 0) + 1)
        os.kill(saved.workers[0].pid, signal.SIGKILL)

        status = wait_for_job("slow", lambda job: job.restarts > 1 or (job.restarts and job.state == "running"))

    assert status.restarts == 1 and status.restored_from
