"""Runs `live_job` on real processes. Each fixture has its own home directory, so several can run concurrently."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import polars as pl

from faults import live_job
from support.cluster import TIDEGATE, read_csvs, run_command, wait_until
from tidegate.cluster.client import RemoteClient, resolve_cluster_address
from tidegate.cluster.job_queries import find_job
from tidegate.cluster.local import stop_cluster
from tidegate.runtime.errors import TidegateError
from tidegate.runtime.home import HomeDirectory, read_published_address
from tidegate.runtime.wire.messages import GetClusterStatus


class ClusterFixture(ExitStack):
    def __init__(self, directory):
        super().__init__()
        directory.mkdir(exist_ok=True)
        self.directory, self.home, self.start_time = directory, HomeDirectory(directory / "home"), time.time()
        self.secret, self.script = self.home.load_secret(), Path(live_job.__file__)
        (directory / "start_time").write_text(str(self.start_time))
        self.callback(stop_cluster, self.home)

    def build_environment(self, **overrides):
        return os.environ | {"TIDEGATE_HOME": str(self.home.path), "TIDEGATE_SECRET": self.secret.decode()} | overrides

    def run_tidegate(self, *arguments, check=True, **environment):
        return run_command([*TIDEGATE, *arguments], check=check, env=self.build_environment(**environment))

    def start_process(self, command, **environment):
        """Start `command` in a new process group, which is killed when the fixture exits."""
        with (self.directory / "output").open("a") as output:
            options = {
                "stdout": output,
                "stderr": output,
                "env": self.build_environment(**environment),
                "process_group": 0,
            }
            process = subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, **options)
        self.callback(kill_process_group, process)
        return process

    def start_job_manager(self, *options):
        process = self.start_process([*TIDEGATE, "jobmanager", *options])
        wait_until(lambda: read_published_address(self.home.address_file), "the job manager")
        return process

    def start_task_manager(self, workers=2, proxy=None):
        route = {"TIDEGATE_JOBMANAGER": proxy.address} if proxy else {}
        return self.start_process([*TIDEGATE, "taskmanager", "--workers", workers], **route)

    def submit_job(self, **settings):
        return self.start_process([*TIDEGATE, "submit", self.script, self.directory, json.dumps(settings)])

    def run_script(self, **settings):
        return self.start_process([sys.executable, self.script, self.directory, json.dumps(settings)])

    def send_request(self, request):
        with RemoteClient(self.secret, lambda: resolve_cluster_address(self.home)) as client:
            return client.send_request(request)

    def get_cluster_status(self):
        return self.send_request(GetClusterStatus()).cluster

    def request_fault(self, fault):
        (self.directory / fault).touch()

    def wait_for_status(self, condition):
        """Return the job's status once it satisfies `condition`."""

        def poll_status():
            with suppress(TidegateError):
                status = find_job(self.home, "live")
                assert status.state != "failed", status.error
                return status if condition(status) else time.sleep(0.05)

        return wait_until(poll_status, f"the job in {self.directory}")

    def wait_for_checkpoint(self, after=None):
        """Wait until an attempt completes a checkpoint. If `after` is a status, the attempt must be a later one."""
        restarts = after.restarts + 1 if after else 0
        return self.wait_for_status(
            lambda job: (
                job.state == "running"
                and job.restarts >= restarts
                and job.records_read
                and (job.last_checkpoint or 0) > (job.restored_from or 0)
            )
        )

    def finish_and_verify(self, client=None):
        """End the input, and compare the output with the result of a batch query."""
        length = int(time.time() - self.start_time + 5) * live_job.RATE
        (self.directory / "ending").write_text(str(length))
        (self.directory / "ending").rename(self.directory / "end")
        status = self.wait_for_status(lambda job: job.state == "finished")
        assert not client or client.wait(120) == 0, self.read_output()
        log = pl.concat(live_job.generate_records(split, 0, length) for split in range(live_job.SPLITS))
        start = pl.col("at") // 2000 * 2000
        windows = log.group_by("key", start=start, end=start + 2000).agg(pl.len(), pl.col("value").sum())
        numbers = log.select("key", number=pl.int_range(1, pl.len() + 1).over("key"))
        for name, expected in ("windows", windows), ("numbers", numbers):
            assert read_csvs(self.directory / "out" / name) == sorted(expected.rows(), key=repr)
        assert (status.records_read, status.late_records) == (len(log), 0)
        return status

    def read_output(self):
        return (self.directory / "output").read_text()


def kill_process_group(process):
    if process.returncode is None:  # The PID cannot be reused until the process is reaped.
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Proxy(ExitStack):
    """A TCP proxy for a job manager on loopback. It can reset the open connections, or stop forwarding on them."""

    def __init__(self, target):
        super().__init__()
        self.target = ("127.0.0.1", int(target.rpartition(":")[2]))
        self.listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.peers, self.client_sockets, self.blocked_sockets = {}, set(), set()
        self.drop_response_threshold = None  # Responses are dropped after a request of at least this many bytes.
        self.is_running, thread = True, threading.Thread(target=self.serve_connections)
        thread.start()
        self.callback(thread.join)
        self.callback(setattr, self, "is_running", False)

    def reset_connections(self):
        for connection in list(self.peers):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def block_connections(self):
        self.blocked_sockets = set(self.peers)

    def serve_connections(self):
        while self.is_running:
            readable, _, _ = select.select([self.listener, *self.peers.keys() - self.blocked_sockets], [], [], 0.05)
            for connection in readable:
                if connection is self.listener:
                    client, server = connection.accept()[0], socket.create_connection(self.target)
                    self.peers |= {client: server, server: client}
                    self.client_sockets.add(client)
                elif connection in self.peers:
                    self.forward_data(connection, self.peers[connection])
        for connection in self.peers:
            connection.close()

    def forward_data(self, source, destination):
        with suppress(OSError):
            if content := source.recv(1 << 20):
                if (
                    source in self.client_sockets
                    and self.drop_response_threshold
                    and len(content) >= self.drop_response_threshold
                ):
                    self.blocked_sockets, self.drop_response_threshold = {destination}, None
                destination.sendall(content)
                return
        for connection in source, destination:
            del self.peers[connection]
            connection.close()
