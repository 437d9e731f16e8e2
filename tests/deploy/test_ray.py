"""A real Ray instance, on a virtual host whose only network interface is loopback."""

import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from deploy.conftest import require_modules
from deploy.hosts import Host
from support.cluster import TIDEGATE, is_alive, read_csvs, run_tidegate, wait_for_job, wait_until, write_script
from tidegate.cluster.client import create_cluster_client
from tidegate.runtime.home import HomeDirectory
from tidegate.runtime.wire.messages import GetClusterStatus

ADDRESS = "127.0.0.1:6379"
COUNT_JOB = """
    import sys
    import tidegate as tg

    job = tg.Job("counts", parallelism=2, checkpoint_every="100ms")
    rows = job.read(tg.CsvSource(f"{sys.argv[1]}/in", watch=True), rate=4000)
    ones = rows.map(lambda row: {"key": row.n % 7, "count": 1})
    ones.key_by("key").sum("count").write(tg.CsvSink(f"{sys.argv[1]}/out"))
    job.run()
"""


@pytest.fixture
def ray_host(namespaces, tmp_path, monkeypatch):
    if sys.version_info >= (3, 15):
        pytest.skip("Ray has no build for Python 3.15")
    require_modules("ray")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_memory_monitor_refresh_ms", "0")  # Memory use by other tests must not kill an actor.
    monkeypatch.setenv("RAY_worker_niceness", "0")  # CPU use by other tests must not starve an actor.
    monkeypatch.setenv("RAY_AUTH_TOKEN", "a-token-for-this-test-alone")
    monkeypatch.setenv("HOME", str(tmp_path))
    # RAY_TMPDIR must be short, because Ray creates Unix sockets in it.
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as temp_directory,
        Host("localhost", tmp_path / "disk") as host,
        host.enter_network(),
    ):
        monkeypatch.setenv("RAY_TMPDIR", temp_directory)
        head = host.start_process(
            *(Path(sys.executable).with_name("ray"), "start", "--head", "--block", "--num-cpus=2", "--num-gpus=0"),
            *("--node-ip-address=127.0.0.1", "--include-dashboard=false", "--disable-usage-stats"),
            f"--object-store-memory={80 << 20}",
            env={"PYTHONUNBUFFERED": "1"},
        )
        wait_until(lambda: "Ray runtime started" in head.read_log() or head.poll() is not None, "Ray")
        assert head.poll() is None, head.read_log()
        yield host


def test_job_recovers_from_killed_actor(ray_host, home, tmp_path):
    def get_task_manager_pids():
        with create_cluster_client(HomeDirectory.from_environment()) as client:
            return {manager.pid for manager in client.send_request(GetClusterStatus()).cluster.task_managers}

    def write_input_file(file_index):
        temp_path = tmp_path / "input.tmp"
        temp_path.write_text("n\n" + "".join(f"{n}\n" for n in range(file_index * 3500, (file_index + 1) * 3500)))
        temp_path.rename(tmp_path / f"in/{file_index}.csv")

    ray_host.run_command(
        *TIDEGATE, "cluster", "start", "--workers", 2, "--ray", ADDRESS, env={"TIDEGATE_HOME": str(home)}
    )
    actors = get_task_manager_pids()
    assert len(actors) == 2
    assert all("TaskManagerActor" in Path(f"/proc/{pid}/cmdline").read_text() for pid in actors)
    (tmp_path / "in").mkdir()
    write_input_file(0)
    run_tidegate("submit", "--detach", write_script(tmp_path / "counts.py", COUNT_JOB), tmp_path)
    wait_for_job("counts", lambda job: job.last_checkpoint and job.records_read == 3500)
    write_input_file(1)
    wait_for_job("counts", lambda job: job.records_read > 3500)

    os.kill(killed := min(actors), signal.SIGKILL)

    status = wait_for_job("counts", lambda job: job.restarts and job.state == "running" and job.records_read == 7000)
    assert status.restored_from
    actors = get_task_manager_pids()
    assert len(actors) == 2 and killed not in actors
    run_tidegate("stop", "--drain", "counts")
    assert sorted(read_csvs(tmp_path / "out")) == [(key, count) for key in range(7) for count in range(1, 1001)]
    run_tidegate("cluster", "stop")
    wait_until(lambda: not any(map(is_alive, actors)), "the actors to exit")
