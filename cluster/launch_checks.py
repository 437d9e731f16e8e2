"""The checks before a submission that need the user's code or input, and so run in the client."""

import hashlib
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from tidegate.cluster.client import Client
from tidegate.runtime.errors import RestoreError
from tidegate.runtime.sink import Sink
from tidegate.runtime.source import Source
from tidegate.runtime.wire import messages as m
from tidegate.state.passwords import mask_passwords
from tidegate.state.stored_values import find_class_layout

# Each source, with each sink that it feeds, and the names of both steps.
type SourceSinkPairs = Sequence[tuple[Source[Any], Sink[Any], set[str]]]


def prepare_submission(client: Client, job: m.JobSpec, options: m.RestoreOptions, pairs: SourceSinkPairs) -> m.JobSpec:
    """Return `job` with its inputs and the classes of its saved state, or refuse it if it would repeat output."""
    guarded = [(source, sink, steps, name) for source, sink, steps in pairs if (name := sink.identify_destination())]
    restores_state = options.resume or options.savepoint is not None
    if not guarded and not restores_state:
        return job
    saved = client.send_request(m.DescribeSavedJob(job.name, job.fingerprint, options.savepoint)).saved_job
    assert saved
    is_guarded = not (restores_state or job.fresh or options.rewind)
    earlier_inputs = saved.written_inputs if is_guarded else []
    inputs: m.InputsByDestination = {}
    for source, sink, steps, destination in guarded:
        key, versions = _hash_name(destination), source.list_inputs()
        inputs.setdefault(key, {}).update((_hash_name(name), version) for name, version in versions.items())
        sink_text = mask_passwords(sink.describe())
        if is_guarded and versions and steps.issubset(saved.unrecorded_steps):
            raise RestoreError(
                f"The last run of job {job.name!r} wrote {mask_passwords(source.describe())} to {sink_text} under "
                "Tidegate 0.1.0, which did not record its input. If the input is new, or may be written again, run the "
                "job once with `tidegate run --rewind`."
            )
        for name in versions if earlier_inputs else ():
            earlier_versions = {run.get(key, {}).get(_hash_name(name)) for run in earlier_inputs}
            if any(version is not None and source.contains_input(name, version) for version in earlier_versions):
                raise RestoreError(
                    f"An earlier run of job {job.name!r} wrote {mask_passwords(name)} to {sink_text}, and this run "
                    "would write it again. Give the job only new input. To write it again, use `tidegate run --fresh` "
                    "or job.run(fresh=True). That deletes earlier output files, but no rows or messages."
                )
    return replace(job, inputs=inputs, class_layouts={name: find_class_layout(name) for name in saved.class_names})


def _hash_name(name: str) -> str:
    return hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:16]
