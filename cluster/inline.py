"""Runs the cluster's state machines in the calling thread, on an in-memory network."""

import copy
import math
import os
import signal
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, Self

from tidegate.cluster.client import check_response
from tidegate.jobmanager.manager import JobManager
from tidegate.runtime.home import HomeDirectory
from tidegate.runtime.wire import messages as m
from tidegate.runtime.wire.code_bundle import ExecutablePlan
from tidegate.state.storage_factory import open_storage
from tidegate.taskmanager.manager import TaskManager
from tidegate.taskmanager.worker import Worker

_CLIENT, _MANAGER = "client", "inline"


class ImmediateExecutor(Executor):
    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future = Future[T]()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


class InlineCluster:
    """Each worker gets a deep copy of the job's objects. Functions are not copied, so breakpoints work."""

    def __init__(
        self,
        home: HomeDirectory,
        worker_count: int,
        executable_plan: ExecutablePlan,
        clock: Callable[[], float] = time.time,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._executable_plan, self._clock, self._sleep = executable_plan, clock, sleep
        self._message_queue = deque[tuple[str, str, m.Message]]()
        self._responses = deque[m.ClientResponse]()
        self.job_manager = JobManager(
            home, str(home.path), open_storage, "inline", self._create_sender(m.JOB_MANAGER), clock, ImmediateExecutor()
        )
        registration = m.RegisterTaskManager(_MANAGER, "inline", os.getpid(), worker_count)
        task_manager = TaskManager(registration, self._create_sender(_MANAGER), clock, self, single_job=True)
        self.nodes: dict[str, m.MessageHandler] = {m.JOB_MANAGER: self.job_manager, _MANAGER: task_manager}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.job_manager.close()

    def send_request(self, request: m.Message) -> m.ClientResponse:
        self._responses.clear()
        self._message_queue.append((_CLIENT, m.JOB_MANAGER, request))
        while not self._responses:
            if (delay := self.run_iteration() - self._clock()) > 0 and not self._responses:
                self._sleep(min(delay, 1))
        return check_response(self._responses.popleft())

    def run_iteration(self) -> float:
        """Deliver the queued messages and run each node once. Return the time at which more work is due."""
        while self._message_queue:
            sender, receiver, message = self._message_queue.popleft()
            if isinstance(message, m.ClientResponse):
                self._responses.append(message)
            elif node := self.nodes.get(receiver):
                node.handle_message(sender, message)
                if isinstance(node, Worker) and node.exit_status is not None:
                    self._remove_worker(receiver, node.exit_status)
        wakeup_time = min([node.run_due_work() for node in list(self.nodes.values())], default=math.inf)
        return -math.inf if self._message_queue else wakeup_time

    def start_worker(self, name: str) -> None:
        registration = m.RegisterWorker(name, _MANAGER, "inline", os.getpid(), name)
        load_plan = lambda _: copy.deepcopy(self._executable_plan)  # noqa: E731
        self.nodes[name] = Worker(
            registration, self._create_sender(name), self._clock, load_plan, open_storage, ImmediateExecutor()
        )

    def kill_worker(self, name: str) -> None:
        self._remove_worker(name, -signal.SIGKILL)

    def _remove_worker(self, name: str, status: int) -> None:
        if self.nodes.pop(name, None):
            self._message_queue.append((name, _MANAGER, m.WorkerExited(name, status)))

    def _create_sender(self, name: str) -> m.Send:
        return lambda receiver, message: self._message_queue.append((name, receiver, message))
