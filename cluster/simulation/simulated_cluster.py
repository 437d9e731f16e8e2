"""The real job manager, task managers and workers as simulated processes, which are restarted when they exit."""

import copy
import itertools
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tidegate.cluster.client import UnreachableError, check_response
from tidegate.cluster.simulation.disk import BackgroundWriter, DiskFaults, SimulatedStorage
from tidegate.cluster.simulation.scheduler import Connection, EventScheduler, Process
from tidegate.jobmanager.manager import JobManager
from tidegate.runtime.home import HomeDirectory
from tidegate.runtime.wire import messages as m
from tidegate.runtime.wire.code_bundle import ExecutablePlan
from tidegate.state.storage import Storage
from tidegate.taskmanager.manager import TaskManager
from tidegate.taskmanager.worker import Worker

KILLED_STATUS = -signal.SIGKILL
_RESPONSE_TIMEOUT_SECONDS = 3600  # In virtual time.


class SimulatedCluster:
    def __init__(
        self, scheduler: EventScheduler, home: HomeDirectory, executable_plan: ExecutablePlan, hosts: int, slots: int
    ) -> None:
        self.scheduler, self.home, self.executable_plan, self.disk = scheduler, home, executable_plan, DiskFaults()
        self.processes: dict[str, Process] = {}
        self._host_count, self._slots = hosts, slots
        self._process_ids = itertools.count(1)
        self._client: Process | None = None
        self.start_managers()

    def start_managers(self) -> None:
        """Start a job manager and its task managers. Existing processes keep running, and are not notified."""
        self.start_job_manager()
        for _ in range(self._host_count):
            self._start_task_manager()

    def start_job_manager(self) -> None:
        """Start a job manager as the leader, to which new clients and task managers connect."""
        self.release_locks()
        process = self.leader = self.spawn_process("job manager")
        arguments = self.home, str(self.home.path), self.create_storage_factory(process), process.name
        manager = process.node = JobManager(
            *arguments, process.send_message, process.read_clock, BackgroundWriter(self.disk, process)
        )

        def handle_exit(_: int) -> None:
            manager.close()
            self._schedule_after_start_delay(lambda: self.replace_leader(process))

        process.on_exit = handle_exit
        process.run_action(manager.recover_jobs)
        process.schedule_wakeup(self.scheduler.now)

    def replace_leader(self, job_manager: Process) -> None:
        if job_manager is self.leader:
            self.start_job_manager()

    def release_locks(self) -> None:
        """Release all job locks. A lock file is local to one host, so only the metadata log fences job managers."""
        for process in self.processes.values():
            if isinstance(process.node, JobManager):
                process.node.close()

    def send_request(self, request: m.Message) -> m.ClientResponse:
        if not (client := self._client):
            client = self._client = Process(self.scheduler, self._generate_name("client"), "client")
            connect_to_job_manager(client, self.leader)
        client.send_message(m.JOB_MANAGER, request)
        self.scheduler.run_events(_RESPONSE_TIMEOUT_SECONDS, until=lambda: client.inbox)
        assert client.inbox, f"The job manager never responded to {type(request).__name__}."
        if isinstance(response := client.inbox.popleft()[1], m.ClientResponse):
            return check_response(response)
        self._client = None
        raise UnreachableError("The job manager does not respond.")

    def list_live_processes(self, role: str | None = None) -> list[Process]:
        return [each for each in self.processes.values() if each.alive and role in (None, each.role)]

    def spawn_process(self, role: str, name: str | None = None, iteration_seconds: float = 0) -> Process:
        process = Process(self.scheduler, name or self._generate_name(role), role, iteration_seconds)
        self.processes[process.name] = process
        return process

    def create_storage_factory(self, process: Process) -> Callable[[str], Storage]:
        return lambda location: SimulatedStorage(Path(location), self.disk, process)

    def _start_task_manager(self) -> None:
        if not self.leader.alive:
            self._schedule_after_start_delay(self._start_task_manager)
            return
        process = self.spawn_process("task manager")
        connect_to_job_manager(process, self.leader)
        launcher = _SimulatedLauncher(self, process, self.leader)

        def handle_exit(_: int) -> None:
            for worker in launcher.children:  # Each detects the exit itself, so a suspended worker exits on resume.
                self._schedule_after_start_delay(
                    partial(worker.run_action, partial(worker.exit_process, KILLED_STATUS))
                )
            self._schedule_after_start_delay(self._start_task_manager)

        def initialize_process() -> None:
            registration = m.RegisterTaskManager(process.name, process.name, 0, self._slots)
            manager = process.node = TaskManager(
                registration, process.send_message, process.read_clock, launcher, single_job=False
            )
            process.after_message = lambda: process.exit_process(1) if manager.is_disconnected else None
            process.schedule_wakeup(self.scheduler.now)  # Messages may have arrived while it was suspended.

        process.on_exit = handle_exit
        process.run_action(initialize_process)

    def _generate_name(self, role: str) -> str:
        return f"{role} {next(self._process_ids)}"

    def _schedule_after_start_delay(self, action: Callable[[], object]) -> None:
        self.scheduler.schedule_after(self.scheduler.draw_duration(self.scheduler.latencies.start), action)


class _SimulatedLauncher:
    """One task manager's launcher."""

    def __init__(self, cluster: SimulatedCluster, parent: Process, job_manager: Process) -> None:
        self.children: list[Process] = []
        self._cluster, self._parent, self._job_manager = cluster, parent, job_manager

    def start_worker(self, name: str) -> None:
        scheduler = self._cluster.scheduler
        self.children.append(process := self._cluster.spawn_process("worker", name, scheduler.latencies.iteration))
        process.on_exit = lambda status: self._parent.deliver_message(name, m.WorkerExited(name, status))
        scheduler.schedule_after(
            scheduler.draw_duration(scheduler.latencies.start),
            lambda: process.run_action(partial(self._initialize_worker, process)),
        )

    def kill_worker(self, name: str) -> None:
        self._cluster.processes[name].exit_process(KILLED_STATUS)

    def _initialize_worker(self, process: Process) -> None:
        cluster = self._cluster
        connect_to_job_manager(process, self._job_manager)

        def send_message(peer: str, message: m.Message) -> None:
            if peer not in process.routes:
                Connection(cluster.scheduler, {process: peer, cluster.processes[peer]: ""})
            process.send_message(peer, message)

        registration = m.RegisterWorker(process.name, self._parent.name, self._parent.name, 0, process.name)
        load_plan = lambda _: copy.deepcopy(cluster.executable_plan)  # noqa: E731
        storage, writer = cluster.create_storage_factory(process), BackgroundWriter(cluster.disk, process)
        worker = process.node = Worker(registration, send_message, process.read_clock, load_plan, storage, writer)
        process.after_message = lambda: None if worker.exit_status is None else process.exit_process(worker.exit_status)
        process.schedule_wakeup(cluster.scheduler.now)


def connect_to_job_manager(caller: Process, job_manager: Process) -> None:
    Connection(caller.scheduler, {caller: m.JOB_MANAGER, job_manager: caller.name})
