"""Faults that only a heartbeat timeout detects, and one long call that is no fault. The scenarios run concurrently."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from faults.cluster_fixture import ClusterFixture, Proxy
from support.cluster import is_alive, wait_until
from tidegate.cluster.client import resolve_cluster_address
from tidegate.runtime.home import HomeDirectory


def check_holding_gil_for_30_seconds_causes_no_restart(live_cluster):
    """The function holds the GIL on its first batch, while a worker on another host is connecting."""
    live_cluster.start_job_manager()
    live_cluster.start_task_manager(1), live_cluster.start_task_manager(1)
    live_cluster.request_fault("hold the GIL")
    client = live_cluster.submit_job()

    assert live_cluster.finish_and_verify(client).restarts == 0
    assert not (live_cluster.directory / "hold the GIL").exists()


def check_frozen_worker_and_job_manager_are_replaced(live_cluster):
    live_cluster.run_tidegate("cluster", "start", "--workers", 2)
    client, job = live_cluster.submit_job(), live_cluster.wait_for_checkpoint()

    os.kill(frozen_pid := job.workers[1].pid, signal.SIGSTOP)
    job = live_cluster.wait_for_checkpoint(after=job)
    assert not is_alive(frozen_pid)

    os.kill(frozen_pid := live_cluster.get_cluster_status().pid, signal.SIGSTOP)
    wait_until(lambda: not is_alive(frozen_pid), "the supervisor to kill the job manager")
    live_cluster.wait_for_checkpoint(after=job)
    live_cluster.finish_and_verify(client)


def check_partitioned_or_resumed_host_is_fenced(live_cluster):
    live_cluster.start_job_manager()
    proxy = live_cluster.enter_context(Proxy(resolve_cluster_address(live_cluster.home)))
    host, client, job = (
        live_cluster.start_task_manager(proxy=proxy),
        live_cluster.submit_job(),
        live_cluster.wait_for_checkpoint(),
    )

    proxy.block_connections()
    job = live_cluster.wait_for_checkpoint(after=job)

    os.killpg(host.pid, signal.SIGSTOP)
    live_cluster.start_task_manager()
    live_cluster.wait_for_checkpoint(after=job)
    os.killpg(host.pid, signal.SIGCONT)
    wait_until(lambda: not any(is_alive(worker.pid) for worker in job.workers), "the old workers to exit")
    live_cluster.finish_and_verify(client)


def check_resumed_cluster_is_fenced_after_takeover(live_cluster):
    storage = "--storage", live_cluster.directory / "shared"
    old = live_cluster.start_job_manager(*storage), live_cluster.start_task_manager()
    live_cluster.run_tidegate("submit", "--detach", live_cluster.script, live_cluster.directory)
    job = live_cluster.wait_for_checkpoint()

    for process in old:
        os.killpg(process.pid, signal.SIGSTOP)
    live_cluster.home = HomeDirectory(live_cluster.directory / "second home")
    live_cluster.start_job_manager(*storage), live_cluster.start_task_manager()
    taken_over = live_cluster.wait_for_checkpoint(after=job)
    for process in old:
        os.killpg(process.pid, signal.SIGCONT)

    wait_until(lambda: not any(is_alive(worker.pid) for worker in job.workers), "the old workers to exit")
    live_cluster.wait_for_status(lambda job: job.last_checkpoint > taken_over.last_checkpoint + 2)
    live_cluster.finish_and_verify()


def check_suspended_script_resumes(live_cluster):
    """The workers exit on a heartbeat timeout, as they may after Ctrl-Z."""
    script, job = live_cluster.run_script(), live_cluster.wait_for_checkpoint()

    script.send_signal(signal.SIGSTOP)
    wait_until(lambda: not any(is_alive(worker.pid) for worker in job.workers), "the workers to time out")
    script.send_signal(signal.SIGCONT)

    live_cluster.wait_for_checkpoint(after=job)
    live_cluster.finish_and_verify(script)


SCENARIOS = [
    check_holding_gil_for_30_seconds_causes_no_restart,
    check_frozen_worker_and_job_manager_are_replaced,
    check_partitioned_or_resumed_host_is_fenced,
    check_resumed_cluster_is_fenced_after_takeover,
    check_suspended_script_resumes,
]


@pytest.mark.slow
def test_heartbeat_timeout_scenarios(tmp_path):
    def run_scenario(number, scenario):
        with ClusterFixture(tmp_path / str(number)) as live_cluster:
            scenario(live_cluster)

    with ThreadPoolExecutor(len(SCENARIOS)) as pool:
        runs = [pool.submit(run_scenario, *numbered) for numbered in enumerate(SCENARIOS)]
    if errors := [run.exception() for run in runs if run.exception()]:
        raise BaseExceptionGroup("Some scenarios failed.", errors)
