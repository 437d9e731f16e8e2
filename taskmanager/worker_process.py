"""The worker process: sockets, the event loop, and termination when its parent exits or a call times out."""

import gc
import signal

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent process handles Ctrl-C.
    gc.disable()  # Imports create little garbage, and collection would take 10% of the start-up time.

import faulthandler
import os
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import NoReturn

import msgspec

from tidegate.runtime.env import mask_stream
from tidegate.runtime.errors import is_engine_file
from tidegate.runtime.wire.code_bundle import load_code_bundle
from tidegate.runtime.wire.messages import DeployTasks, RegisterWorker
from tidegate.runtime.wire.sockets import Network
from tidegate.state.storage_factory import open_storage
from tidegate.taskmanager.call_tracker import CallTracker
from tidegate.taskmanager.garbage_collection import enable_garbage_collection, start_garbage_collector
from tidegate.taskmanager.long_call_monitor import start_long_call_monitor
from tidegate.taskmanager.process_launcher import WorkerConfig
from tidegate.taskmanager.spawning import IN_WORKER
from tidegate.taskmanager.worker import Worker


class Watchdog:
    """Terminates the process if a user function call times out, and writes the traceback to the supervisor socket.

    It uses faulthandler's timer, which does not need the GIL. The watchdog thread resets the timer on progress.
    """

    def __init__(self, supervisor_fd: int) -> None:
        self.iteration_count = 0
        self._supervisor_fd = supervisor_fd
        self._main_thread_id = threading.get_ident()

    def start_thread(self, timeout: float) -> None:
        threading.Thread(
            target=self._monitor_progress, args=(timeout, self.iteration_count), name="tidegate-watchdog", daemon=True
        ).start()

    def _monitor_progress(self, timeout: float, first_iteration: int) -> None:
        last_position = None
        restore_position = (
            first_iteration,
            None,
        )  # Outside user code, a restore has no timeout: it scales with state size.
        while True:
            if (
                position := (self.iteration_count, self._find_user_call_frame())
            ) != last_position or position == restore_position:
                faulthandler.dump_traceback_later(timeout, exit=True, file=self._supervisor_fd)
            last_position = position
            time.sleep(min(1, timeout / 4))

    def _find_user_call_frame(self) -> FrameType | None:
        """Return the frame of the outermost call from the engine into other code. Its identity is unique per call."""
        frames = [frame for frame, _ in traceback.walk_stack(sys._current_frames()[self._main_thread_id])]
        engine_flags = [is_engine_file(frame.f_code.co_filename) for frame in frames]
        calls = [
            frame
            for frame, is_engine, is_engine_caller in zip(frames, engine_flags, engine_flags[1:])
            if is_engine_caller and not is_engine
        ]
        return calls[-1] if calls else None


def exit_process(status: int) -> NoReturn:
    """Exit immediately. All required state is durable, and a user's thread must not keep the process alive."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def main(supervisor_fd: int) -> NoReturn:
    os.environ[IN_WORKER] = str(os.getpid())
    os.set_inheritable(supervisor_fd, False)
    faulthandler.enable(supervisor_fd)
    messages = open(supervisor_fd, "rb", closefd=False)  # noqa: SIM115
    config = msgspec.json.decode(messages.readline() or os._exit(1), type=WorkerConfig)
    threading.Thread(
        target=_exit_with_parent, args=(supervisor_fd,), name="tidegate-parent-monitor", daemon=True
    ).start()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]

    network = Network(config.secret)
    port = network.listen_on_tcp(config.bind, range(*config.ports))
    local_address = network.listen_on_ipc(config.socket_path)
    network.connect_to_job_manager(config.job_manager)
    registration = RegisterWorker(
        config.name, config.manager, config.host, os.getpid(), f"tcp://{config.host}:{port}", local_address
    )
    worker = Worker(
        registration,
        network.send_message,
        time.time,
        partial(load_code_bundle, secret=config.secret),
        open_storage,
        ThreadPoolExecutor(1),
    )
    watchdog = Watchdog(supervisor_fd)
    enable_garbage_collection()
    while worker.exit_status is None:
        for peer, message in network.poll(worker.run_due_work() - time.time()):
            if isinstance(message, DeployTasks):
                watchdog.start_thread(message.job.settings.stuck_after)
                start_garbage_collector(message.job.settings.state_memory)
                start_long_call_monitor(config, lambda: watchdog.iteration_count)
                for stream in () if message.job.embedded else (sys.stdout, sys.stderr):  # Both are written to the log.
                    mask_stream(stream)
            worker.handle_message(peer, message)
            if isinstance(message, DeployTasks) and message.call_tracking_seconds:
                CallTracker(config.call_file_descriptor, message.call_tracking_seconds).start_tracking()
        watchdog.iteration_count += 1
    exit_process(worker.exit_status)


def _exit_with_parent(supervisor_fd: int) -> None:
    with suppress(OSError):
        os.read(supervisor_fd, 1)
    os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]))
