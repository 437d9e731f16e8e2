"""Decides whether a failed attempt is restarted, and after what delay."""

from collections import deque
from re import sub

from tidegate.runtime.durations import format_duration
from tidegate.runtime.wire.messages import JobSpec, TaskFailed

_MAX_IDENTICAL_FAILURES = 3
_REPEATED_FAILURE_MESSAGE = f"This happened {_MAX_IDENTICAL_FAILURES} times, so the job was not restarted again."
_FAILURE_WINDOW_SECONDS = 3600  # An error that recurs less often than this is not caused by replaying the same record.
_MAX_DELAY_SECONDS = 10
_ADDRESS = r"0x[0-9a-f]+"
# By the number of recent worker deaths. Tracking slows the replay, and a single death rarely depends on a record.
_CALL_TRACKING_SECONDS = (0, 0.2, 30)


class RestartStrategy:
    def __init__(self, job: JobSpec) -> None:
        self._job = job
        self._death_count = 0  # Since the last progress, or with the same cause.
        self._last_running_call = ""
        self._errors = deque[tuple[float, str]](maxlen=1000)
        self._failing_since: float | None = None
        self._failure_count = 0
        self._running_since = 0.0

    @property
    def call_tracking_seconds(self) -> float:
        """For the next attempt. See `DeployTasks`."""
        return _CALL_TRACKING_SECONDS[min(self._death_count, len(_CALL_TRACKING_SECONDS) - 1)]

    def record_attempt_start(self, now: float) -> None:
        self._running_since = now

    def record_checkpoint(self, now: float, *, has_new_records: bool) -> None:
        """Reset the failure count if the job made progress.

        A checkpoint with no new records counts only after `give_up_after / 10`: the next record may fail again.
        """
        if has_new_records or now - self._running_since >= self._job.settings.give_up_after / 10:
            self._failing_since, self._failure_count, self._death_count = None, 0, 0

    def check_progress_timeout(self, message: str, now: float) -> str | None:
        """Record a failure. Return a fatal error message if the job has made no progress for `give_up_after`."""
        self._failing_since = now if self._failing_since is None else self._failing_since
        if now - self._failing_since < (timeout := self._job.settings.give_up_after):
            return None
        duration = format_duration(int(timeout * 1000))
        return f"No checkpoint has saved any progress for {duration}. The last failure was:\n{message}"

    def decide_restart(self, failure: TaskFailed, now: float) -> float | str:
        """Return the restart delay in seconds, or an error message if the job must not restart."""
        if failure.kind == "fatal" or (failure.kind == "user" and self._job.embedded):
            return failure.message
        if failure.kind in ("user", "crash", "killed") and self._record_failure(failure, now):
            lines = failure.message, failure.running_call, _REPEATED_FAILURE_MESSAGE
            return "\n".join(filter(None, lines))
        self._failure_count += 1
        delay = min(_MAX_DELAY_SECONDS, 0.1 * 2 ** min(self._failure_count, 10)) if self._failure_count > 1 else 0
        return self.check_progress_timeout(failure.message, now) or delay

    def _record_failure(self, failure: TaskFailed, now: float) -> bool:
        """Return whether `failure` has recurred so often that another replay would fail too."""
        self._errors.append((now, cause := _get_failure_signature(failure)))
        count = sum(other == cause and now - failed_at < _FAILURE_WINDOW_SECONDS for failed_at, other in self._errors)
        if failure.kind == "crash":
            self._death_count = max(self._death_count + 1, count)
        elif failure.kind == "killed":  # A signal usually has an external cause, unless it recurs in the same call.
            self._death_count += 1
            previous_call, self._last_running_call = self._last_running_call, sub(_ADDRESS, "", failure.running_call)
            if not previous_call or previous_call != self._last_running_call:
                return False
        return count >= _MAX_IDENTICAL_FAILURES


def _get_failure_signature(failure: TaskFailed) -> str:
    """Return a key that is equal for recurrences of `failure`.

    An error's first line names the step and the record. Worker ids and memory addresses differ between attempts.
    """
    text = failure.message if failure.kind == "crash" else failure.message.partition("\n")[0]
    return sub(rf"{_ADDRESS}|^Worker \d+ \(.*?\)", "", text)
