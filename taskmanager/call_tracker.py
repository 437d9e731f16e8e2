"""Records which user function call is running, so that the cause is known if the process dies without notice."""

import inspect
import math
import os
import sys
import sysconfig
import time
from types import CodeType, FrameType

from tidegate.runtime.env import mask_secrets
from tidegate.runtime.errors import is_engine_file, truncate_repr
from tidegate.runtime.rows import Row
from tidegate.taskmanager.chained_operator import find_running_step

_TOOL_ID = 4  # One of the ids that `sys.monitoring` does not reserve.
_EVENTS = sys.monitoring.events
_ENGINE_DEPENDENCIES = ("polars", "numpy", "msgspec", "zmq", "lmdb", "cloudpickle")


class CallTracker:
    """Keeps a NUL-terminated description of the running call at the start of a file that the task manager reads.

    This costs microseconds per call, so it runs only after a worker has died, and only for `duration_seconds`.
    """

    def __init__(self, file_descriptor: int, duration_seconds: float) -> None:
        self._file_descriptor, self._duration_seconds = file_descriptor, duration_seconds
        self._deadline = math.inf
        self._frame: FrameType | None = None
        self._stdlib_path = sysconfig.get_path("stdlib")

    def start_tracking(self) -> None:
        sys.monitoring.use_tool_id(_TOOL_ID, "tidegate")
        for event in _EVENTS.PY_START, _EVENTS.PY_RESUME:
            sys.monitoring.register_callback(_TOOL_ID, event, self._handle_call)
        for event in _EVENTS.PY_RETURN, _EVENTS.PY_YIELD:
            sys.monitoring.register_callback(_TOOL_ID, event, self._handle_return)
        sys.monitoring.register_callback(_TOOL_ID, _EVENTS.PY_UNWIND, self._handle_exception)
        sys.monitoring.set_events(
            _TOOL_ID, _EVENTS.PY_START | _EVENTS.PY_RESUME | _EVENTS.PY_RETURN | _EVENTS.PY_YIELD | _EVENTS.PY_UNWIND
        )

    def _handle_call(self, code: CodeType, offset: int) -> object:
        if not self._is_user_code(frame := sys._getframe(1)):
            return sys.monitoring.DISABLE
        is_called_by_engine = frame.f_back and is_engine_file(frame.f_back.f_code.co_filename)
        if not (is_called_by_engine and (step := find_running_step(frame))):
            return None
        self._deadline = min(self._deadline, time.monotonic() + self._duration_seconds)
        if time.monotonic() > self._deadline:
            sys.monitoring.set_events(_TOOL_ID, 0)
            self._set_running_call(None, "")
        else:
            self._set_running_call(frame, f"Step {step!r} was in the call {_format_call(frame)}")
        return None

    def _handle_return(self, code: CodeType, offset: int, value: object) -> object:
        if (frame := sys._getframe(1)) is self._frame:
            self._set_running_call(None, "")
        return None if self._is_user_code(frame) else sys.monitoring.DISABLE

    def _handle_exception(self, code: CodeType, offset: int, error: BaseException) -> None:
        if sys._getframe(1) is self._frame:
            self._set_running_call(None, "")

    def _set_running_call(self, frame: FrameType | None, description: str) -> None:
        self._frame = frame
        os.pwrite(self._file_descriptor, mask_secrets(description).encode(errors="replace") + b"\0", 0)

    def _is_user_code(self, frame: FrameType) -> bool:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in sys.stdlib_module_names:
            return not frame.f_code.co_filename.startswith((self._stdlib_path, "<"))
        return package != "tidegate" and package not in _ENGINE_DEPENDENCIES


def _format_call(frame: FrameType) -> str:
    """Format the call with its arguments, except for `self` and for engine objects such as contexts and states."""
    names, variadic_name, _, values = inspect.getargvalues(frame)
    arguments = ((name, values[name]) for name in [*names, variadic_name] if name and name != "self" and name in values)
    texts = (
        f"{name}={truncate_repr(value)}"
        for name, value in arguments
        if isinstance(value, Row) or not type(value).__module__.startswith("tidegate.")
    )
    return f"{frame.f_code.co_qualname}({', '.join(texts)})"
