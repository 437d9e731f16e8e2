"""Clusters of several hosts, started by the commands in deploy/."""

import json
import signal
import socket
import sys
import threading
import urllib.request
from collections import Counter
from contextlib import contextmanager, suppress

import pytest

from deploy.platforms import (
    SECRET,
    build_compose_command,
    build_kubernetes_command,
    build_systemd_command,
    get_compose_service,
    get_container_spec,
    start_role,
)
from support.cluster import read_csvs, run_tidegate, wait_for_job, wait_until, write_script
from tidegate.cluster.client import UnreachableError, create_cluster_client
from tidegate.runtime.home import HomeDirectory
from tidegate.runtime.wire.messages import GetClusterStatus

SUM_JOB = """
    import sys
    import tidegate as tg

    job = tg.Job("sums", parallelism=3, checkpoint_every="300ms", on_error="dead_letters")
    rows = job.read(tg.CsvSource(f"{sys.argv[1]}/in", watch=True, types={"n": int}), rate=3000)
    rows.write(tg.CsvSink(f"{sys.argv[1]}/copy", roll_every="2s"))
    keyed = rows.assign_time("ts", max_delay="1h").key_by("key")
    keyed.window(tg.Tumbling("1s")).aggregate(total=tg.Sum("n")).write(tg.CsvSink(f"{sys.argv[1]}/sums"))
    job.run()
"""
ONE_STEP_JOB = """
    import sys
    import tidegate as tg

    def import_yaml(record):
        import yaml

        return record

    job = tg.Job(sys.argv[1], parallelism=int(sys.argv[2]), checkpoint_every="200ms")
    eval(sys.argv[3])
    job.run()
"""
# All hosts run the test's interpreter. This sitecustomize fakes a missing module or a newer version if a file exists.
SITECUSTOMIZE = """
    import pathlib, platform
    from importlib.machinery import PathFinder

    directory, find_spec, version = pathlib.Path(__file__).parent, PathFinder.find_spec, platform.python_version()
    is_missing = lambda name: (directory / f"missing-{name}").exists()
    PathFinder.find_spec = lambda name, *args: None if is_missing(name) else find_spec(name, *args)
    platform.python_version = lambda: "3.99.0" if (directory / "is-newer").exists() else version
"""
START = 1_800_000_000_000


@pytest.fixture(autouse=True)
def secret(home, monkeypatch):
    monkeypatch.setenv("TIDEGATE_SECRET", SECRET)


def connect_to_job_manager(host, monkeypatch, workers):
    """Set TIDEGATE_JOBMANAGER to `host`, and wait until at least `workers` workers are registered."""
    monkeypatch.setenv("TIDEGATE_JOBMANAGER", f"{host.address}:7000")

    def has_enough_workers():
        with suppress(UnreachableError), create_cluster_client(HomeDirectory.from_environment()) as client:
            return len(client.send_request(GetClusterStatus()).cluster.workers) >= workers

    wait_until(has_enough_workers, f"{workers} workers")


def submit_job(directory, name, parallelism, steps, *flags, check=True):
    script = write_script(directory / "one_step.py", ONE_STEP_JOB)
    return run_tidegate("submit", *flags, script, name, parallelism, steps, check=check)


def wait_for_checkpoint_after(job, records):
    initial_status = wait_for_job(job, lambda status: status.state == "running" and status.records_read >= records)
    return wait_for_job(job, lambda status: (status.last_checkpoint or 0) > (initial_status.last_checkpoint or 0) + 1)


def test_output_is_exact_after_partition_host_failure_and_job_manager_failover(network, tmp_path, monkeypatch):
    a, b, c = map(network.add_host, "abc")
    bucket, rows = network.bucket, []
    first_manager = start_role(build_systemd_command, "jobmanager", a, bucket)
    for host in (a, b, c):
        start_role(build_systemd_command, "taskmanager", host, bucket)

    def add_input_files():
        """Add three files, each with one malformed row."""
        for _ in range(3):
            new = [(f"k{n % 17}", START + n, n) for n in range(len(rows), len(rows) + 1500)]
            lines = "".join(f"{key},{ts},{n}\n" for key, ts, n in new)
            bucket.put_object(f"in/{len(rows) // 1500}.csv", f"key,ts,n\n{lines}k0,{START},bad-{len(rows)}\n")
            rows.extend(new)

    def add_input_and_select_worker_host():
        """Add input. Once the job is reading it, return a host that runs a worker but not the job manager."""
        add_input_files()
        status = wait_for_job("sums", lambda job: job.state == "running" and job.records_read > len(rows) - 4000)
        return next(host for host in (b, c) if host.address in {worker.host for worker in status.workers})

    def wait_for_recovery_without(host):
        return wait_for_job(
            "sums", lambda job: job.state == "running" and all(w.host != host.address for w in job.workers)
        )

    add_input_files()
    connect_to_job_manager(a, monkeypatch, workers=6)
    run_tidegate("submit", "--detach", write_script(tmp_path / "sums.py", SUM_JOB), bucket.url)
    wait_for_checkpoint_after("sums", 1)

    network.disconnect_host(isolated := add_input_and_select_worker_host())
    assert wait_for_recovery_without(isolated).restored_from
    network.connect_host(isolated)

    (lost := add_input_and_select_worker_host()).shut_down()
    assert wait_for_recovery_without(lost).restored_from

    # The old job manager is still running the job when the new one starts.
    start_role(build_systemd_command, "jobmanager", remaining_host := add_input_and_select_worker_host(), bucket)
    wait_until(lambda: "lost leadership" in first_manager.read_log(), "the old job manager to lose leadership")
    connect_to_job_manager(remaining_host, monkeypatch, workers=3)
    bad_rows = len(rows) // 1500
    wait_for_job("sums", lambda job: job.records_read == len(rows) + bad_rows and job.state == "running")
    savepoint = run_tidegate("stop", "--drain", "sums").stdout.strip()

    sums = Counter()
    for key, ts, n in rows:
        sums[key, ts - ts % 1000, ts - ts % 1000 + 1000] += n
    assert bucket.read_rows("copy/") == sorted(rows)
    assert bucket.read_rows("sums/") == sorted((*window, total) for window, total in sums.items())
    assert bucket.list_keys(".") == [], "staged output is left"
    assert bucket.list_keys(f"{savepoint.removeprefix(bucket.url)[1:]}/savepoint.json")
    dead_letters = [
        line
        for key in bucket.list_keys("tidegate/jobs/sums/dead-letters/")
        for line in bucket.get_object(key).splitlines()
    ]
    assert len(set(dead_letters)) == len(dead_letters) == bad_rows


def test_systemd_units_work_if_the_own_hostname_resolves_to_loopback(network, tmp_path, monkeypatch):
    a, b = map(network.add_host, "ab")
    (hosts_file := tmp_path / "debian-hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 a\n{b.address} b\n")
    a.run_command("mount", "--bind", hosts_file, "/etc/hosts")
    for role, host in ("jobmanager", a), ("taskmanager", a), ("taskmanager", b):
        start_role(build_systemd_command, role, host, network.bucket)
    connect_to_job_manager(a, monkeypatch, workers=4)

    result = submit_job(
        tmp_path, "shuffle", 4, "sys.exit(print(sorted(job.read(range(9)).key_by(abs).map(abs).collect())))"
    )

    assert json.loads(result.stdout) == list(range(9))


@contextmanager
def capture_packets():
    """Yield a list of the test network's TCP packets, each with its two ports."""
    packets, running = [], True
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as raw_socket:
        raw_socket.settimeout(0.05)

        def receive_packets():
            while running:
                with suppress(TimeoutError):
                    frame = raw_socket.recv(1 << 17)
                    packets.append(({int.from_bytes(frame[34:36]), int.from_bytes(frame[36:38])}, frame))

        (thread := threading.Thread(target=receive_packets)).start()
        try:
            yield packets
        finally:
            running = False
            thread.join()


def test_pods_join_and_leave_and_their_traffic_is_encrypted(network, tmp_path, monkeypatch):
    manager, one, two = map(network.add_host, ("tidegate-jobmanager", "one", "two"))
    bucket = network.bucket
    start_role(build_kubernetes_command, "jobmanager", manager, bucket)
    first_task_manager = start_role(build_kubernetes_command, "taskmanager", one, bucket)
    connect_to_job_manager(manager, monkeypatch, workers=2)
    for probe in (get_container_spec("jobmanager")[kind]["httpGet"] for kind in ("readinessProbe", "livenessProbe")):
        assert urllib.request.urlopen(f"http://{manager.address}:{probe['port']}{probe['path']}").status == 200

    job_code = "job.read([f'confidential-{n}' for n in range(300)]).key_by(str).map(str)"
    job_code += f".write(tg.TextSink('{bucket.url}/out'))"
    with capture_packets() as packets:
        submit_job(tmp_path, "words", 4, job_code, "--detach")
        wait_until(
            lambda: "needs 4 and the cluster has 2 free" in run_tidegate("logs", "words").stdout, "the job to wait"
        )
        start_role(build_kubernetes_command, "taskmanager", two, bucket)
        wait_for_job("words", lambda job: job.state == "finished")
    assert sum(bucket.get_object(key).count(b"confidential") for key in bucket.list_keys("out/")) == 300
    worker_frames = [frame for ports, frame in packets if ports & {7100, 7101}]
    job_manager_frames = [frame for ports, frame in packets if 7000 in ports]
    assert worker_frames and job_manager_frames
    assert not any(b"confidential" in frame for frame in worker_frames + job_manager_frames)
    assert any(b"confidential" in frame for _, frame in packets), "the capture must contain moto's unencrypted HTTP"

    result = submit_job(
        tmp_path, "collecting", 4, "sys.exit(print(sorted(job.read(range(9)).key_by(abs).map(abs).collect())))"
    )
    assert json.loads(result.stdout) == list(range(9))

    rejected = submit_job(tmp_path, "local", 4, f"job.read([1]).write(tg.TextSink('{network.disk}/out'))", check=False)
    assert "is not the same on" in rejected.stderr and "s3://BUCKET/PREFIX" in rejected.stderr
    first_directory, second_directory = (host.translate_path(network.disk / "in") for host in (one, two))
    first_directory.mkdir()
    second_directory.mkdir()
    while (
        first_directory.stat().st_ino == second_directory.stat().st_ino
    ):  # Two new file systems may assign the same inode number.
        second_directory.rmdir()
        second_directory.mkdir()
    watching = f"job.read(tg.TextSource('{network.disk}/in', watch=True)).print()"
    assert "The watched directory" in submit_job(tmp_path, "watching", 4, watching, check=False).stderr

    first_task_manager.send_signal(signal.SIGTERM)
    assert first_task_manager.wait() == 0
    with create_cluster_client(HomeDirectory.from_environment()) as client:
        wait_until(
            lambda: (
                [task_manager.host for task_manager in client.send_request(GetClusterStatus()).cluster.task_managers]
                == [two.address]
            )
        )


def test_socket_lines_are_replayed_after_receiving_host_fails(network, switch, tmp_path, monkeypatch):
    manager, one, two = map(network.add_host, ("tidegate-jobmanager", "one", "two"))
    bucket = network.bucket
    start_role(build_kubernetes_command, "jobmanager", manager, bucket)
    start_role(build_kubernetes_command, "taskmanager", one, bucket)
    connect_to_job_manager(manager, monkeypatch, workers=1)
    with socket.create_server((switch.address, 0)) as server:
        server.settimeout(120)
        script = f"""
            import tidegate as tg

            job = tg.Job("lines", checkpoint_every=None)
            job.read(tg.SocketSource(*{server.getsockname()})).write(tg.TextSink("{bucket.url}/out"))
            job.run()
        """
        run_tidegate("submit", "--detach", write_script(tmp_path / "lines.py", script))
        with server.accept()[0] as connection:
            connection.sendall(b"a\nb\n")
            wait_for_job("lines", lambda job: job.records_read == 2)
            one.shut_down()
        start_role(build_kubernetes_command, "taskmanager", two, bucket)
        with server.accept()[0] as connection:
            connection.sendall(b"c\n")
    wait_for_job("lines", lambda job: job.state == "finished")
    assert b"".join(map(bucket.get_object, bucket.list_keys("out/part-"))) == b"a\nb\nc\n"


def test_incompatible_host_is_reported_before_any_record_is_read(network, tmp_path, monkeypatch):
    manager, mismatched_host = map(network.add_host, ("jobmanager", "mismatched"))
    (volume := tmp_path / "volume").mkdir()

    def mount_volume(host):
        host.run_command("mount", "--mkdir", "--bind", volume, f"{host.disk}/storage")

    def get_submit_error(name, steps):
        error = submit_job(tmp_path, name, 2, f"job.read([1, 2]).{steps}", check=False).stderr
        assert wait_for_job(name, lambda job: job.state == "failed").records_read == 0
        assert "mismatched" in error
        return error

    mount_volume(manager)
    start_role(build_compose_command, "jobmanager", manager)
    unauthorized_process = start_role(
        build_compose_command, "taskmanager", mismatched_host, env={"TIDEGATE_SECRET": "the secret of another cluster"}
    )
    connect_to_job_manager(manager, monkeypatch, workers=0)
    wait_until(
        lambda: "has another secret" in unauthorized_process.read_log(), "the task manager to log the secret mismatch"
    )
    unauthorized_process.kill()
    (site := tmp_path / "site").mkdir()
    write_script(site / "sitecustomize.py", SITECUSTOMIZE)
    start_role(build_compose_command, "taskmanager", mismatched_host, env={"PYTHONPATH": str(site)})
    _, python, *check = get_compose_service("jobmanager")["healthcheck"]["test"]
    assert python == "python"
    manager.run_command(sys.executable, *check)

    assert "`--storage s3://BUCKET/PREFIX`" in get_submit_error("unshared", "print()")

    mount_volume(mismatched_host)
    submit_job(tmp_path, "shared", 2, f"job.read([{{'n': 1}}, {{'n': 2}}]).write(tg.CsvSink('{volume}/out'))")
    assert read_csvs(volume / "out") == [(1,), (2,)]

    (site / "missing-yaml").touch()
    assert "requires 'yaml', which is not installed" in get_submit_error("package", "map(import_yaml).print()")
    (site / "is-newer").touch()
    assert "but mismatched has 3.99" in get_submit_error("version", "print()")
