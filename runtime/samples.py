"""Samples of late and rejected records, for the dashboard."""

from collections import Counter
from collections.abc import Iterable

from tidegate.runtime.wire.status import RecordSample

SAMPLES_PER_REASON = 3
_MAX_RECORD_LENGTH = 1000
_MAX_DETAIL_LENGTH = 4000


def create_sample(time: float, step: str, reason: str, detail: str, record: str) -> RecordSample:
    """Truncate the texts. The end of `detail` is kept, because a traceback ends with its exception."""
    if len(detail) > _MAX_DETAIL_LENGTH:
        detail = f"…{detail[-_MAX_DETAIL_LENGTH:]}"
    if len(record) > _MAX_RECORD_LENGTH:
        record = f"{record[:_MAX_RECORD_LENGTH]}…"
    return RecordSample(time, step, reason, detail, record)


def keep_latest_samples(samples: Iterable[RecordSample]) -> list[RecordSample]:
    """Return the last `SAMPLES_PER_REASON` samples of each step and reason, in order."""
    counts, latest = Counter[tuple[str, str]](), []
    for sample in reversed(list(samples)):
        counts[sample.step, sample.reason] += 1
        if counts[sample.step, sample.reason] <= SAMPLES_PER_REASON:
            latest.append(sample)
    return latest[::-1]
