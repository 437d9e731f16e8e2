"""Fault types, random fault schedules, and fault injection."""

import random
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from tidegate.cluster.simulation.scheduler import EPOCH, Process
from tidegate.cluster.simulation.simulated_cluster import KILLED_STATUS, SimulatedCluster

type FaultKind = Literal[
    "crash",
    "cluster crash",  # Every process crashes at once.
    "suspend",  # Suspends a process. A job manager that exceeds the heartbeat timeout is replaced, and then resumes.
    "takeover",  # A second job manager starts, with its own task managers, while the first still runs the job.
    "reset",  # A connection closes, and both ends are notified immediately.
    "partition",  # A connection drops all messages, and both ends are notified after the heartbeat timeout.
    "delay",
    "message loss",  # A connection drops one message, and closes after the heartbeat timeout.
    "full disk",
    "slow disk",
    "error after write",
    "savepoint",  # The last three are admin actions.
    "rescale",
    "cancel",
]
FAULT_KINDS: tuple[FaultKind, ...] = get_args(FaultKind.__value__)
_CRITICAL_INJECTION_POINTS = (
    "send AcknowledgeCheckpoint",
    "storage created",
    "receive NotifyCheckpointComplete",
    "receive CloseTasks",
)
_TARGET_ROLES = (None, None, None, "worker", "task manager", "job manager")


@dataclass(frozen=True)
class Fault:
    """Injected the `occurrence`-th time that any process reaches `injection_point`, such as "storage create"."""

    kind: FaultKind
    injection_point: str
    occurrence: int = 1
    role: str | None = None  # The target's role. None targets the process that reached the injection point.
    seconds: float = 2  # The duration, for the fault types that have one.


def draw_faults(
    seed: int, injection_point_counts: Mapping[str, int], count: int, kinds: Sequence[FaultKind] = FAULT_KINDS
) -> list[Fault]:
    """Draw `count` faults over the injection points of a baseline run, regardless of how often each was reached.

    Some occurrences exceed the baseline count, so those faults are injected only during recovery from another fault.
    """
    rng = random.Random(f"faults {seed}")
    names = [
        *sorted(injection_point_counts),
        *["work"] * (len(injection_point_counts) // 3),
        *[name for name in _CRITICAL_INJECTION_POINTS if name in injection_point_counts] * 2,
    ]
    weights = [4 if kind == "crash" else 2 if kind == "suspend" else 1 for kind in kinds]
    faults = []
    for index, kind in enumerate(rng.choices(kinds, weights, k=count)):
        injection_point = rng.choice(names)
        occurrence = rng.randint(1, injection_point_counts[injection_point] + min(index, 3))
        faults.append(
            Fault(kind, injection_point, occurrence, rng.choice(_TARGET_ROLES), rng.choice((0.05, 0.3, 0.7, 1.5, 2.5)))
        )
    return faults


class FaultInjector:
    def __init__(self, cluster: SimulatedCluster, faults: Iterable[Fault]) -> None:
        self.injected_faults: list[str] = []
        self.admin_actions = deque[FaultKind]()  # Executed by the admin client.
        self.faults_end_time = 0.0  # The latest end time of the faults injected so far.
        self._cluster, self._scheduler = cluster, cluster.scheduler
        self._scheduled_faults = defaultdict[tuple[str, int], list[Fault]](list)
        for fault in faults:
            self._scheduled_faults[fault.injection_point, fault.occurrence].append(fault)
        self._scheduler.on_injection_point = self._inject_due_faults

    def cancel_scheduled_faults(self) -> None:
        self._scheduled_faults.clear()

    def _inject_due_faults(self, current_process: Process, injection_point: str, count: int) -> None:
        for fault in self._scheduled_faults.pop((injection_point, count), ()):
            role = fault.role or (None if current_process.role != "client" else "job manager")
            if candidates := self._cluster.list_live_processes(role) if role else [current_process]:
                target = self._scheduler.random.choice(candidates)
                self.injected_faults.append(
                    f"{self._scheduler.now - EPOCH:.3f} s: {fault.kind}, {target.name}, at {injection_point!r}"
                )
                self._inject_fault(fault, target, current_process)

    def _inject_fault(self, fault: Fault, target: Process, current_process: Process) -> None:
        cluster, scheduler = self._cluster, self._scheduler
        end_time = scheduler.now + fault.seconds
        connections = [connection for connection in target.connections if connection.is_open]
        selected_connections = scheduler.random.sample(
            connections, min(len(connections), scheduler.random.choice((1, 1, 99)))
        )
        match fault.kind:
            case "crash":
                target.exit_process(KILLED_STATUS)
            case "cluster crash":
                for process in cluster.list_live_processes():
                    process.exit_process(KILLED_STATUS)
            case "suspend":
                self._suspend_target(target, fault.seconds, in_call=target is current_process)
            case "takeover":
                former_leader = cluster.leader
                scheduler.schedule_after(0, cluster.start_managers)
                scheduler.schedule_at(end_time, lambda: former_leader.exit_process(KILLED_STATUS))
                self.faults_end_time = max(self.faults_end_time, end_time)
            case "reset" | "partition":
                for connection in selected_connections:
                    connection.close_connection(
                        detection_delay=scheduler.latencies.heartbeat_timeout if fault.kind == "partition" else 0
                    )
            case "delay":
                for connection in selected_connections:
                    connection.delay_messages(min(fault.seconds, scheduler.latencies.heartbeat_timeout))
            case "message loss":
                for connection in connections:
                    connection.drops_next_message = True
            case "full disk":
                cluster.disk.full_until = end_time
            case "slow disk":
                cluster.disk.slow_until = end_time
            case "error after write":
                cluster.disk.fails_after_write = True
            case "savepoint" | "rescale" | "cancel":
                self.admin_actions.append(fault.kind)

    def _suspend_target(self, target: Process, seconds: float, *, in_call: bool) -> None:
        cluster, scheduler = self._cluster, self._scheduler
        self.faults_end_time = max(self.faults_end_time, scheduler.now + seconds + scheduler.latencies.start)
        target.suspend_process()
        if target is cluster.leader and seconds > scheduler.latencies.heartbeat_timeout:
            scheduler.schedule_after(scheduler.latencies.heartbeat_timeout, lambda: cluster.replace_leader(target))
            scheduler.schedule_after(seconds + scheduler.latencies.start, lambda: target.exit_process(KILLED_STATUS))
        if in_call:
            scheduler.run_events(seconds)
            target.resume_process()
        else:
            scheduler.schedule_after(seconds, target.resume_process)
