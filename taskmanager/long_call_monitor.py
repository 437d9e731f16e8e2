"""A thread that reports the main thread's location while a long call prevents it from sending metrics reports."""

import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

from tidegate.runtime.errors import is_engine_file
from tidegate.runtime.wire.messages import JOB_MANAGER, LongCallReport
from tidegate.runtime.wire.sockets import Network
from tidegate.runtime.wire.status import LongCall
from tidegate.taskmanager.chained_operator import find_running_step
from tidegate.taskmanager.process_launcher import WorkerConfig

_POLL_INTERVAL_SECONDS = 1


def start_long_call_monitor(config: WorkerConfig, get_iteration_count: Callable[[], int]) -> None:
    """`get_iteration_count` returns the number of iterations of the main thread's event loop."""
    threading.Thread(
        target=_monitor_long_calls, args=(config, get_iteration_count), name="tidegate-long-call-monitor", daemon=True
    ).start()


def _monitor_long_calls(config: WorkerConfig, get_iteration_count: Callable[[], int]) -> None:
    network, last_count, last_progress_time = None, get_iteration_count(), time.monotonic()
    while True:
        time.sleep(_POLL_INTERVAL_SECONDS)
        if (count := get_iteration_count()) != last_count:
            last_count, last_progress_time = count, time.monotonic()
            continue
        if not network:  # Connect lazily: most workers never make a long call.
            network = Network(config.secret)
            network.connect_to_job_manager(config.job_manager)
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        network.send_message(
            JOB_MANAGER,
            LongCallReport(config.name, LongCall(time.monotonic() - last_progress_time, *_locate_running_call(frame))),
        )
        network.poll(0)
        del frame  # The frame would keep a batch from being freed.


def _locate_running_call(innermost: FrameType) -> tuple[str | None, str | None]:
    """Return the name of the running step, and the location of the innermost user-code frame."""
    libraries = ("<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
    locations = (
        f"{code.co_qualname} ({code.co_filename}, line {line})"
        for frame, line in traceback.walk_stack(innermost)
        if not (is_engine_file((code := frame.f_code).co_filename) or code.co_filename.startswith(libraries))
    )
    return find_running_step(innermost), next(locations, None)
