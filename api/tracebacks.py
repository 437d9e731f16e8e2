"""Prints an uncaught `TidegateError` as its message and the user's source line, without the engine's frames."""

import os
import sys
import traceback
from functools import cache
from types import TracebackType

from tidegate.runtime.errors import PlanError, TidegateError, is_engine_file


def format_error(error: TidegateError) -> str:
    """Return the message, preceded for a `PlanError` by the user's line that caused it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_user_file(frame.filename)]
    location = traceback.format_list(frames[-1:]) if isinstance(error, PlanError) else []
    return f"{''.join(location)}Error: {error}"


def _is_user_file(filename: str) -> bool:
    """The frames of click are the only others when a command runs SQL."""
    return not is_engine_file(filename) and f"{os.sep}click{os.sep}" not in filename


@cache
def install_exception_hook() -> None:
    """Set `sys.excepthook`, unless the program has set its own."""

    def print_exception(error_type: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, TidegateError):
            print(format_error(error), file=sys.stderr)
        elif not getattr(error, "reported", False):
            sys.__excepthook__(error_type, error, trace)

    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = print_exception
