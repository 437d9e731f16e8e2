"""Locates a job's dead letters by the job's name."""

from tidegate.cluster.job_queries import find_job
from tidegate.connectors.dead_letters import DeadLetterFileSource
from tidegate.runtime.errors import PlanError
from tidegate.runtime.home import HomeDirectory


class DeadLetterSource(DeadLetterFileSource):
    """Reads the committed dead letters of the latest run of the job `job_name`, or only those of its step `step`.

    A late or failed record is read as the step received it, and unparsed input as text.
    """

    def __init__(self, job_name: str, step: str | None = None) -> None:
        job = find_job(HomeDirectory.from_environment(), job_name)
        if step is not None and step not in (step_names := [each.name for each in job.list_steps()]):
            raise PlanError(f"Job {job_name!r} has no step named {step!r}. It has {', '.join(map(repr, step_names))}.")
        super().__init__(job_name, job.dead_letter_folder, step)
        if job.dead_letters and not self.splits():
            raise PlanError(
                f"The dead letters of job {job_name!r} are not committed yet, or are in {job.dead_letter_folder} on "
                "another host. Wait for its next checkpoint, or run this script there."
            )
