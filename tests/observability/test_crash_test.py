import os
import random
import signal

import pytest

import tidegate as tg
from tidegate.testing import crash_test

WORDS = [f"w{n % 7}" for n in range(400)]


def build_job(function, output_directory):
    job = tg.Job("words", parallelism=2)
    job.read(WORDS).key_by(lambda word: word).map(function).write(tg.JsonSink(output_directory))
    return job


def test_job_with_keyed_state_passes_without_writing_to_sink(tmp_path):
    def count_word(word, seen=tg.ValueState(0)):
        seen.update(seen.value() + 1)
        return {"word": word, "seen": seen.value()}

    report = crash_test(build_job(count_word, tmp_path / "out"), seeds=range(4))
    assert report, report
    assert report.runs == 4 and report.restarts >= 4
    assert not (tmp_path / "out").exists()


def test_state_in_attribute_is_detected(tmp_path):
    class Count:
        def __init__(self):
            self.seen = {}

        def __call__(self, word):
            self.seen[word] = self.seen.get(word, 0) + 1
            return word, self.seen[word]

    report = crash_test(build_job(Count(), tmp_path / "out"), seeds=range(4))
    assert not report
    assert "missing record" in str(report) and "tg.ValueState" in str(report)


def test_nondeterminism_is_distinguished_from_recovery_errors(tmp_path):
    report = crash_test(build_job(lambda word: random.random(), tmp_path / "out"))
    assert not report and "even without a crash" in str(report)


def test_failing_or_unbounded_job_is_rejected(tmp_path):
    with pytest.raises(tg.JobFailed, match=r"(?s)without any crash.*ZeroDivisionError"):
        crash_test(build_job(lambda word: 1 / 0, tmp_path / "out"))
    unbounded_job = tg.Job("live")
    unbounded_job.read(tg.TextSource(tmp_path, watch=True)).print()
    with pytest.raises(tg.PlanError, match="bounded input"):
        crash_test(unbounded_job)


def test_user_counter_is_exactly_once_across_worker_kill(tmp_path):
    seen, marker = tg.Counter("seen"), str(tmp_path / "killed")

    def count_record(number):
        seen.inc()
        if number == 150 and not os.path.exists(marker):
            open(marker, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return False

    job = tg.Job("counted", parallelism=2, checkpoint_every="20ms")
    job.read(range(200), rate=400).rebalance().filter(count_record).print()
    status = job.run()
    assert (status.restarts, status.counters) == (1, {"seen": 200})
