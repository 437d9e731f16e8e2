"""Kills and suspends cluster processes while `live_job` runs: `python tests/faults/soak.py FAULTS [SEED]`.

The seed determines the order and duration of the faults, but not the state of the processes at injection time.
"""

import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from faults.cluster_fixture import ClusterFixture
from support.cluster import run_command, wait_until
from tidegate.runtime.wire.sockets import HEARTBEAT_TIMEOUT_SECONDS

# A substring that identifies the command line of each role.
ROLES = {"worker": "worker_process", "task manager": "cli taskmanager", "job manager": "cli jobmanager"}


def generate_faults(rng):
    """Yield (role, fault type, freeze seconds). Each group of six faults kills and freezes every role once."""
    while True:
        for role, kill in rng.sample(list(itertools.product(ROLES, [True, False])), 6):
            if kill:
                yield role, "kill", 0
            elif rng.random() < 0.25:  # Exceeds the heartbeat timeout, sometimes only just.
                yield role, "long freeze", HEARTBEAT_TIMEOUT_SECONDS + rng.uniform(0, 4)
            else:
                yield role, "short freeze", rng.uniform(0.05, 2)


def list_role_pids(group, role):
    """List PIDs with `ps`, because the job manager may be frozen and does not list processes that are starting."""
    rows = [
        line.split(maxsplit=2) for line in run_command(["ps", "-Aww", "-o", "pgid=,pid=,args="]).stdout.splitlines()
    ]
    return [int(pid) for pgid, pid, *command in rows if int(pgid) == group and ROLES[role] in "".join(command)]


def send_signal(group, pid, signal_number):
    """Send `signal_number` to `pid` if it is still in `group`. Return whether it was sent."""
    with suppress(ProcessLookupError):
        if os.getpgid(pid) == group:
            os.kill(pid, signal_number)
            return True
    return False


def signal_random_process(group, role, signal_number, rng):
    def try_signal():
        pids = list_role_pids(group, role)
        return pids and send_signal(group, pid := rng.choice(pids), signal_number) and pid

    return wait_until(try_signal, f"a {role}")


def wait_for_recovery(live_cluster, resume_timers):
    """Wait until every frozen process is resumed and the job has then completed another checkpoint."""
    while resume_timers:
        resume_timers.pop().join()
    before = live_cluster.wait_for_checkpoint().last_checkpoint
    live_cluster.wait_for_status(lambda job: job.last_checkpoint > before)


def run_soak(live_cluster, fault_count, seed):
    """Return the final job status and the fault counts by role and type. Fail unless the output is exact."""
    live_cluster.run_tidegate("cluster", "start", "--workers", 2)
    client, group = live_cluster.submit_job(), os.getpgid(live_cluster.get_cluster_status().pid)
    live_cluster.wait_for_checkpoint()
    rng, target_rng, fault_counts, resume_timers = random.Random(seed), random.Random(seed), Counter(), []
    for role, kind, seconds in itertools.islice(generate_faults(rng), fault_count):
        pid = signal_random_process(group, role, signal.SIGKILL if kind == "kill" else signal.SIGSTOP, target_rng)
        fault_counts[role, kind] += 1
        print(f"{time.strftime('%X')}  {fault_counts.total()}. {kind} of {role} {pid}", file=sys.stderr, flush=True)
        if seconds:
            resume_timers.append(resume_timer := threading.Timer(seconds, send_signal, [group, pid, signal.SIGCONT]))
            resume_timer.start()
        if rng.random() < 2 / 3:  # Otherwise the next fault overlaps this one or its recovery.
            wait_for_recovery(live_cluster, resume_timers)
        time.sleep(rng.uniform(0, 1))
    wait_for_recovery(live_cluster, resume_timers)
    return live_cluster.finish_and_verify(client), fault_counts


def main(fault_count, seed=0):
    directory = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"Seed {seed}. If it fails, its logs and output stay in {directory}.", flush=True)
    with ClusterFixture(directory) as live_cluster:
        status, fault_counts = run_soak(live_cluster, fault_count, seed)
    shutil.rmtree(directory)
    for (role, kind), occurrences in sorted(fault_counts.items()):
        print(f"{role:14}{kind:14}{occurrences:4}")
    print(
        f"{fault_counts.total()} faults, {status.restarts} restarts, {status.records_read:,} records. "
        "The output is exact."
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
