"""Processes and connections on a virtual clock. One seed determines every delay, so a run is reproducible."""

import heapq
import itertools
import math
import random
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from tidegate.runtime.wire import messages as m

EPOCH = 1_700_000_000.0


@dataclass(frozen=True)
class SimulatedLatencies:
    """Mean durations, in virtual seconds."""

    message: float = 0.001
    iteration: float = 0.002  # One iteration of a worker's event loop.
    write: float = 0.005  # Writing one snapshot file.
    start: float = 0.02  # Starting one process.
    heartbeat_timeout: float = 1  # A connection to an unresponsive peer is closed after this duration.


class ProcessKilled(BaseException):
    """Unwinds the stack of a process that was killed during a call."""


class EventScheduler:
    def __init__(self, seed: int, latencies: SimulatedLatencies) -> None:
        self.now = EPOCH
        self.random, self.latencies = random.Random(seed), latencies
        self.injection_point_counts = Counter[str]()
        self.on_injection_point: Callable[[Process, str, int], None] = lambda *_: None
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._sequence_numbers = itertools.count()

    def draw_duration(self, seconds: float) -> float:
        """Return a random duration whose mean is `seconds`."""
        return seconds * (0.2 + self.random.expovariate(1.25))

    def schedule_at(self, time: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._events, (time, next(self._sequence_numbers), action))

    def schedule_after(self, seconds: float, action: Callable[[], object]) -> None:
        self.schedule_at(self.now + seconds, action)

    def run_events(self, seconds: float, until: Callable[[], object] = lambda: False) -> None:
        """Run events for `seconds`, or until `until()` is true. Reentrant, so a process can be suspended mid-call."""
        end = self.now + seconds
        while not until():
            if not self._events or self._events[0][0] > end:
                self.now = max(self.now, end)
                return
            time, _, action = heapq.heappop(self._events)
            self.now = max(self.now, time)
            action()


class Process:
    """Drives one state machine, in place of its event loop."""

    def __init__(self, scheduler: EventScheduler, name: str, role: str, iteration_seconds: float = 0) -> None:
        self.scheduler, self.name, self.role = scheduler, name, role
        self.node: m.MessageHandler | None = None
        self.alive = True
        self.suspend_count = 0  # Suspensions can overlap.
        self.inbox = deque[tuple[str, m.Message]]()
        self.routes: dict[str, Connection] = {}  # By peer name.
        self.connections: list[Connection] = []
        self.after_message: Callable[[], None] = lambda: None
        self.on_exit: Callable[[int], None] = lambda _: None
        self._iteration_seconds, self._busy_until, self._wakeup_time = iteration_seconds, 0.0, math.inf
        self._deferred: list[Callable[[], object]] = []

    def hit_injection_point(self, injection_point: str) -> None:
        """Count one pass through `injection_point`, and inject any fault that is scheduled for it."""
        if self.alive:
            count = self.scheduler.injection_point_counts[injection_point] = (
                self.scheduler.injection_point_counts[injection_point] + 1
            )
            self.scheduler.on_injection_point(self, injection_point, count)
        if not self.alive:
            raise ProcessKilled

    def read_clock(self) -> float:
        self.hit_injection_point("work")
        return self.scheduler.now

    def send_message(self, peer: str, message: m.Message) -> None:
        self.hit_injection_point(f"send {type(message).__name__}")
        if connection := self.routes.get(peer):
            connection.transmit_message(self, message)

    def deliver_message(self, peer: str, message: m.Message) -> None:
        self.inbox.append((peer, message))
        self.schedule_wakeup(self.scheduler.now)

    def run_action(self, action: Callable[[], object]) -> None:
        """Run `action` in this process now, or when the process resumes if it is suspended."""
        if self.suspend_count:
            self._deferred.append(action)
        elif self.alive:
            with suppress(ProcessKilled):
                action()

    def schedule_wakeup(self, time: float) -> None:
        if self.node and (time := max(time, self._busy_until, self.scheduler.now)) < self._wakeup_time:
            self._wakeup_time = time
            self.scheduler.schedule_at(
                time, lambda: self.run_action(self._run_iteration) if self._wakeup_time == time else None
            )

    def exit_process(self, status: int) -> None:
        if self.alive:
            self.alive = False
            for connection in self.connections:  # In-flight messages are delivered or dropped at random.
                close_time = max(connection.last_arrival_times.values()) if self.scheduler.random.random() < 0.5 else 0
                self.scheduler.schedule_at(close_time, connection.close_connection)
            self.on_exit(status)

    def suspend_process(self) -> None:
        self.suspend_count += 1
        for connection in self.connections:
            connection.start_heartbeat_timeout(self)

    def resume_process(self) -> None:
        self.suspend_count -= 1
        deferred, self._deferred = self._deferred, []
        for action in deferred:
            self.scheduler.schedule_after(0, partial(self.run_action, action))

    def _run_iteration(self) -> None:
        assert self.node
        self._wakeup_time = math.inf
        while self.inbox:
            peer, message = self.inbox.popleft()
            self.hit_injection_point(f"receive {type(message).__name__}")
            self.node.handle_message(peer, message)
            self.after_message()
        self.hit_injection_point("work")
        wakeup_time = self.node.run_due_work()
        self._busy_until = self.scheduler.now + self.scheduler.draw_duration(self._iteration_seconds or 1e-5)
        self.schedule_wakeup(wakeup_time)


@dataclass(eq=False)
class Connection:
    """FIFO in each direction. On close, in-flight messages are dropped and both ends receive `ConnectionLost`."""

    scheduler: EventScheduler
    peer_names: dict[Process, str]  # By endpoint: its name for the other endpoint.
    last_arrival_times: dict[Process, float] = field(default_factory=dict)  # By sender.
    is_open: bool = True
    drops_next_message: bool = False  # Drop one `ChannelData`, like an undetected reconnect, and close later.

    def __post_init__(self) -> None:
        for process, name in self.peer_names.items():
            self.last_arrival_times[process], process.routes[name] = 0, self
            process.connections.append(self)
            if process.suspend_count or not process.alive:
                self.start_heartbeat_timeout(process)

    def transmit_message(self, sender: Process, message: m.Message) -> None:
        if self.drops_next_message and isinstance(message, m.ChannelData):
            self.drops_next_message = False
            self.scheduler.schedule_after(self.scheduler.latencies.heartbeat_timeout, self.close_connection)
            return
        first, second = self.peer_names
        receiver = second if sender is first else first
        arrival = max(
            self.last_arrival_times[sender],
            self.scheduler.now + self.scheduler.draw_duration(self.scheduler.latencies.message),
        )
        self.last_arrival_times[sender] = arrival
        self.scheduler.schedule_at(
            arrival, lambda: receiver.deliver_message(self.peer_names[receiver], message) if self.is_open else None
        )

    def delay_messages(self, seconds: float) -> None:
        self.last_arrival_times = {
            endpoint: max(last, self.scheduler.now + seconds) for endpoint, last in self.last_arrival_times.items()
        }

    def start_heartbeat_timeout(self, process: Process) -> None:
        self.scheduler.schedule_after(
            self.scheduler.latencies.heartbeat_timeout,
            lambda: self.close_connection() if process.suspend_count or not process.alive else None,
        )

    def close_connection(self, detection_delay: float = 0) -> None:
        if self.is_open:
            self.is_open = False
            for process, name in self.peer_names.items():
                delay = self.scheduler.draw_duration(detection_delay + self.scheduler.latencies.message)
                self.scheduler.schedule_after(delay, partial(process.deliver_message, name, m.ConnectionLost()))
