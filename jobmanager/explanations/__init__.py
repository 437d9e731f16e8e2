"""Diagnostic messages about a job's behavior. Each is a pure function of the `JobStatus`."""

from tidegate.jobmanager.explanations.checkpoints import explain_checkpoints
from tidegate.jobmanager.explanations.load import explain_load
from tidegate.jobmanager.explanations.records import explain_flow, explain_losses
from tidegate.jobmanager.explanations.windows import explain_windows
from tidegate.jobmanager.explanations.workers import explain_restart, explain_workers
from tidegate.runtime.wire.status import Explanation, JobStatus


def explain_job(job: JobStatus) -> list[Explanation]:
    """Return the explanations, warnings first."""
    topics = (
        explain_workers,
        explain_flow,
        explain_windows,
        explain_load,
        explain_checkpoints,
        explain_restart,
        explain_losses,
    )
    return sorted((each for topic in topics for each in topic(job)), key=lambda each: not each.warning)
