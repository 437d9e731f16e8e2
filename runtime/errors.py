"""Job exceptions. The exception type determines whether the job restarts."""

import os
import platform
import reprlib
import traceback
from pathlib import Path

from tidegate.state.errors import PlanError, RestoreError, TidegateError

__all__ = ["DataError", "JobFailed", "Outage", "PlanError", "RestoreError", "TidegateError", "UserCodeError"]

_PACKAGE = Path(__file__).parent.parent
_TRUNCATING_REPR = reprlib.Repr(maxlevel=4, maxdict=30, maxlist=30, maxtuple=30, maxstring=200, maxother=600)


class DataError(TidegateError):
    """Input that cannot be read or written. A replay would fail again, so the job fails without a restart."""


class ConversionError(DataError):
    """A value has no exact representation in the required type. The message names the column and the value."""


class UserCodeError(TidegateError):
    """A user function raised. A cluster restarts the job until it fails repeatedly on the same record."""


class PartialOutputError(Exception):
    """A generator raised the exception in `args[0]` after some of its results had left the step."""


class JobFailed(TidegateError):
    """The job ended without finishing."""


class Outage(Exception):
    """A source or sink is temporarily unavailable. The job restarts, with back-off, until it is available."""


def truncate_repr(record: object) -> str:
    """Return the `repr` of `record`, truncated to a bounded length."""
    return _TRUNCATING_REPR.repr(record)


def build_missing_module_error(module: str | None) -> TidegateError:
    return TidegateError(
        f"The job requires {module!r}, which is not installed on {platform.node()}. Install it where task managers run."
    )


def is_engine_file(filename: str) -> bool:
    return filename.startswith(f"{_PACKAGE}{os.sep}")


def format_user_traceback(error: BaseException) -> str:
    """Format an exception without the engine's own frames."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not is_engine_file(frame.filename)]
    return "".join(report.format()).rstrip()
