"""Terminal output for a running job: its log, a progress line and the final summary."""

import shutil
import sys
from collections import deque
from collections.abc import Iterator

from tidegate.runtime.durations import format_timestamp
from tidegate.runtime.formatting import format_count
from tidegate.runtime.wire.messages import ClientResponse
from tidegate.runtime.wire.status import TERMINAL_STATES, JobStatus

_STALL_SECONDS = 5
_LOGGED_CAUSES = ("no_workers", "failure", "takeover", "failed")  # The job log already reports these causes.


class ProgressPrinter:
    """Prints a job's log, and explanations if its output stalls. On a terminal, it also updates a progress line."""

    def __init__(self, *, show_progress_line: bool) -> None:
        self._show_progress_line = show_progress_line and sys.stderr.isatty()
        self._is_line_visible = False
        self._history = deque[tuple[float, int]](maxlen=10)
        self._last_output_change: tuple[tuple[str, int], float] | None = (
            None  # ((state, records written), change time).
        )
        self._reported_causes: set[tuple[str, str | None]] = set()

    def print_update(self, response: ClientResponse) -> None:
        assert response.job
        if response.log:
            self.clear_line()
        for line in response.log:
            if line.stream != "event":
                print(line.text, end="", file=getattr(sys, line.stream), flush=True)
            elif not line.text.startswith("The job is ") and not line.text.startswith("The job failed."):
                print(line.text, file=sys.stderr, flush=True)  # The summary reports the final state.
        for text in self._explain_stall(response.job):
            self.clear_line()
            print(text, file=sys.stderr, flush=True)
        if self._show_progress_line and response.job.state not in TERMINAL_STATES:
            text = self._format_progress_line(response.job)[: shutil.get_terminal_size().columns - 1]
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
            self._is_line_visible = True

    def clear_line(self) -> None:
        if self._is_line_visible:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._is_line_visible = False

    def _explain_stall(self, job: JobStatus) -> Iterator[str]:
        """Yield each explanation of missing output, once."""
        if not self._last_output_change or self._last_output_change[0] != (job.state, job.records_written):
            self._last_output_change = (job.state, job.records_written), job.updated
        stalled = job.updated - self._last_output_change[1] >= _STALL_SECONDS
        for each in job.explanations if job.state not in TERMINAL_STATES else ():
            is_uncommitted = each.topic == "checkpoint" and each.warning  # Output is written but not committed.
            first_window = each.topic == "window" and not job.records_written and job.progress is None
            relevant = is_uncommitted or (stalled and (each.warning or first_window))
            if relevant and each.cause not in _LOGGED_CAUSES and (each.cause, each.step) not in self._reported_causes:
                self._reported_causes.add((each.cause, each.step))
                yield each.text

    def _format_progress_line(self, job: JobStatus) -> str:
        self._history.append((job.updated, job.records_read))
        sample_time, previous_count = self._history[0]
        rate = max(0, job.records_read - previous_count) / max(job.updated - sample_time, 0.1)
        parts = [
            f"{job.state}",
            f"{rate:,.0f} records/s",
            f"{job.records_read:,} read" if job.progress is None else f"{job.progress:.0%}",
            *([] if job.watermark is None else [f"watermark {format_timestamp(job.watermark)}"]),
            f"checkpoint {job.last_checkpoint or 'none'}",
        ]
        return " | ".join(parts)


def format_summary(job: JobStatus) -> str:
    restarts = f", {format_count(job.restarts, 'restart')}" if job.restarts else ""
    first_line = (
        f"Job {job.name!r} {job.state} after {job.updated - job.started:.1f} s: "
        f"{format_count(job.records_read, 'record')} read, {job.records_written:,} written{restarts}."
    )
    return "\n".join([first_line, *list_loss_messages(job)])


def list_loss_messages(job: JobStatus) -> list[str]:
    """Return the messages that explain why records are missing from the results."""
    causes = ("no_input", "all_dropped", "trigger") if not job.records_written else ()
    return [each.text for each in job.explanations if each.topic == "records" or each.cause in causes]
