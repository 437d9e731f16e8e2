"""Savepoints, rescaling and upgrades through the command line."""

import shutil
import stat

import pytest

from support.cluster import read_csvs

EDIT = '.assign_time("at"', '.with_columns(spare=tg.col("value") * 2).assign_time("at"'


def write_edited_script(live_cluster, name, *replacements):
    source = live_cluster.script.read_text()
    for old, new in replacements:
        assert old in source
        source = source.replace(old, new)
    (path := live_cluster.directory / f"{name}.py").write_text(source)
    return path


@pytest.mark.slow
def test_rescale_from_2_to_5_to_1_workers_with_savepoints_and_code_change(live_cluster):
    live_cluster.run_tidegate("cluster", "start", "--workers", 5)
    client = live_cluster.submit_job()
    live_cluster.wait_for_checkpoint()

    early = live_cluster.run_tidegate("savepoint", "live").stdout.strip()
    written = live_cluster.wait_for_status(lambda job: job.savepoint == early).records_written
    live_cluster.wait_for_status(lambda job: job.records_written > written)
    live_cluster.run_tidegate("stop", "live", live_cluster.directory / "first")
    assert client.wait(120) == 0
    moved = (live_cluster.directory / "first").rename(live_cluster.directory / "moved")
    assert not any(path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) for path in (moved, *moved.iterdir()))

    outdated = live_cluster.run_tidegate(
        "submit", "--from", early, live_cluster.script, live_cluster.directory, check=False
    )
    assert "would write them again" in outdated.stderr
    shutil.rmtree(live_cluster.home.path / "checkpoints")  # A savepoint is self-contained.
    live_cluster.run_tidegate(
        "submit", "--detach", "-p", 5, "--from", moved, live_cluster.script, live_cluster.directory
    )
    assert len((before := live_cluster.wait_for_checkpoint()).workers) == 5

    wider = write_edited_script(live_cluster, "wider", ('Tumbling("2s")', 'Tumbling("3s")'))
    rejected = live_cluster.run_tidegate("submit", "--replace", wider, live_cluster.directory, check=False)
    assert all(part in rejected.stderr for part in ("saved: ", "2s", "now: ", "3s", "--drop-state"))
    stateless = write_edited_script(live_cluster, "stateless", EDIT)
    report = live_cluster.run_tidegate(
        "submit", "--replace", "--dry-run", stateless, live_cluster.directory
    ).stdout.splitlines()
    assert [line.split()[0] for line in report] == ["kept"] * 3
    assert live_cluster.wait_for_status(lambda job: job.state == "running").workers[0].pid == before.workers[0].pid

    live_cluster.run_tidegate("submit", "--detach", "--replace", "-p", 1, stateless, live_cluster.directory)
    assert len(live_cluster.wait_for_checkpoint().workers) == 1
    live_cluster.finish_and_verify()


def test_drain_fires_all_windows_and_resuming_its_savepoint_is_rejected(live_cluster):
    script = live_cluster.run_script()
    live_cluster.wait_for_checkpoint()

    savepoint_path = live_cluster.run_tidegate("stop", "--drain", "live").stdout.strip()

    assert script.wait(120) == 0
    read_count = live_cluster.wait_for_status(lambda job: job.state == "finished").records_read
    assert sum(count for *_, count, _ in read_csvs(live_cluster.directory / "out/windows")) == read_count
    rejected = live_cluster.run_tidegate(
        "run", "--from", savepoint_path, live_cluster.script, live_cluster.directory, check=False
    )
    assert "all further records would be late" in rejected.stderr
