"""`status` reports the cause when a job is stalled, slow or failing."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tidegate as tg
from support.cluster import run_in_background, run_python, run_tidegate, wait_for_job, wait_until


def wait_for_explanation(cause, job="job"):
    def find_explanation(status):
        return next((item for item in status.explanations if item.cause == cause), None)

    return find_explanation(wait_for_job(job, find_explanation))


def test_empty_split_blocking_window_is_reported_in_status_and_stderr(write_job_script):
    path = write_job_script("""
        job = tg.Job(parallelism=2)
        source = Live(p0=[("a", 1000), ("a", 2000), ("a", 60_000)], p1=[])
        events = job.read(source, time=1, max_delay="0s", idle_after="1h")
        events.key_by(0).window(tg.Tumbling("10s")).sum(1).name("sums").print()
        job.run()
    """)
    with open("errors", "w") as errors, run_in_background([sys.executable, path], stderr=errors):
        explanation = wait_for_explanation("empty_split")
        assert explanation.warning and explanation.step == "sums"
        assert "needs the watermark at 9999" in explanation.text
        assert "split 'p1' of 'read Live'" in explanation.text and 'idle_after="1h"' in explanation.text
        assert f"! {explanation.text}" in run_tidegate("status", "job").stdout
        wait_until(lambda: explanation.text in Path("errors").read_text(), "the explanation on stderr")
    assert Path("errors").read_text().count("'p1'") == 1


def test_each_cause_of_unfired_window_is_reported(write_job_script):
    path = write_job_script("""
        import polars as pl
        job = tg.Job()
        def add_window(name, events, assigner=tg.Tumbling("1h")):
            events.key_by("k").window(assigner).aggregate(n=tg.Count()).name(name).print()
        def make_records(*timestamps):
            return [{"k": 1, "t": timestamp} for timestamp in timestamps]
        def read_source(source, **options):
            return job.read(source, time="t", **options)
        large_table = pl.DataFrame({"k": 1, "t": range(100_000)})
        skewed_source = Live(p0=make_records(1, 2), p1=make_records(1, 2, 9_000_000, 9_000_001))
        add_window("quiet", read_source(Live(p0=make_records(1, 2, 3)), max_delay="0s"))
        add_window("behind", read_source(skewed_source, max_delay="0s", idle_after="1h"))
        add_window("delayed", read_source(Live(p0=make_records(*range(0, 10**7, 10**6))), max_delay="30d"))
        add_window("unmarked", read_source(large_table, rate=50))
        add_window("early", read_source(large_table, rate=50, max_delay="5s"))
        add_window("session", read_source(large_table, rate=50, max_delay="0s"), tg.Session("1h"))
        add_window("by clock", job.read(Live(p0=make_records(1))), tg.Tumbling("3650d", clock="processing"))
        job.read(Live(p0=[1, 2])).count_window_all(5).sum().name("count").print()
        job.read(Live(p0=[1, 2])).filter(lambda n: n > 5).name("none").key_by(lambda n: n).sum().print()
        job.read(Live(p0=[])).name("empty").print()
        job.run()
    """)
    expected = {
        "quiet": "quiet_input",
        "behind": "quiet_split",
        "delayed": "max_delay",
        "unmarked": "no_max_delay",
        "early": "event_time",
        "session": "event_time",
        "by clock": "clock",
        "count": "trigger",
        "none": "all_dropped",
        "empty": "no_input",
    }
    with run_in_background([sys.executable, path]):
        wait_for_job("job", lambda job: expected.items() <= {(item.step, item.cause) for item in job.explanations})


@pytest.mark.parametrize("key, cause", [("n", "slow_step"), ("0", "skew")])
def test_a_slow_step_is_the_bottleneck(write_job_script, key, cause):
    path = write_job_script(f"""
        job = tg.Job(parallelism=2)
        numbers = job.read(Live(p0=range(10**9), p1=range(10**9))).map(lambda n: n + 1).name("quick")
        numbers.key_by(lambda n: {key}).filter(lambda n: time.sleep(0.005)).name("slow").print()
        job.run()
    """)
    with run_in_background([sys.executable, path]):
        explanation = wait_for_explanation(cause)
        assert explanation.step == "slow" and explanation.warning and "'slow' is the bottleneck" in explanation.text
        wait_for_job("job", lambda job: job.steps["quick"].back_pressure > 0.5 > job.steps["slow"].back_pressure)


def test_busy_worker_without_backlog_has_no_bottleneck_warning(write_job_script):
    path = write_job_script("""
        class ThrottledReader(PartitionReader):
            def read(self, limit):
                self.start_time = getattr(self, "start_time", time.time() - 1)
                return super().read(min(limit, int((time.time() - self.start_time) * 200) - self.offset))

        Live.open = lambda self, split, position, context: ThrottledReader(self.partitions[split], 0)
        job = tg.Job()
        job.read(Live(p0=range(10**9))).map_batches(lambda frame: time.sleep(0.02) or frame).name("call").print()
        job.run()
    """)

    def is_busy_without_backlog(job):
        return job.steps and job.steps["call"].load > 0.7 and "keeping_up" in [item.cause for item in job.explanations]

    with run_in_background([sys.executable, path], stdout=subprocess.DEVNULL):
        explanations = wait_for_job("job", is_busy_without_backlog).explanations
    assert [(item.step, item.warning) for item in explanations if item.topic == "bottleneck"] == [("call", False)]


def test_blocked_checkpoint_names_blocking_call(write_job_script):
    path = write_job_script("""
        class BlockingSink(tg.Sink, tg.Writer):
            def open(self, context):
                self.subtask = context.subtask
                return self
            def write(self, records):
                pass
            def prepare(self, checkpoint, close):
                if self.subtask == 1:
                    wait_for("go")

        job = tg.Job(parallelism=2, checkpoint_every="100ms")
        job.read(Live(p0=[1, 2, 3])).write(BlockingSink(), name="archive")
        job.run()
    """)

    def find_checkpoint_explanation(job):
        return next((item for item in job.explanations if item.topic == "checkpoint" and item.step), None)

    with run_in_background([sys.executable, path]):
        explanation = find_checkpoint_explanation(wait_for_job("job", find_checkpoint_explanation))
        assert (explanation.cause, explanation.step) == ("long_call", "archive")
        assert "Checkpoint 1 has been pending" in explanation.text and "worker 1 has spent" in explanation.text
        assert f"in wait_for ({path}, line" in explanation.text
        Path("go").touch()
        wait_for_job("job", lambda job: job.last_checkpoint and not any(item.warning for item in job.explanations))


def test_late_record_explanation_suggests_sufficient_max_delay():
    def run_job(max_delay):
        job = tg.Job(f"late {max_delay}")
        events = job.read([("a", 1000), ("a", 2000), ("a", 14_500), ("a", 3000)], time=1, max_delay=max_delay)
        events.key_by(0).window(tg.Tumbling("10s")).sum(1).print()
        return job.run(inline=True)

    run_job("1s")
    status = json.loads(run_tidegate("status", "late 1s", "--json").stdout)
    [late] = [item["text"] for item in status["explanations"] if item["cause"] == "late"]
    assert late == '1 record came too late for any window. max_delay="4s501ms" would have kept it.'
    assert (run_job("4s500ms").late_records, run_job("4s501ms").late_records) == (1, 0)


def test_late_records_are_reported_by_step_with_the_delay_of_their_source():
    job = tg.Job()
    late = job.read([("a", 1000), ("a", 14_500), ("a", 3000)], time=1, max_delay="1s").name("late")
    events = late.union(job.read([("a", 1000), ("a", 2000)], time=1, max_delay="1h"))
    for size in ("10s", "5s"):
        events.key_by(0).window(tg.Tumbling(size)).sum(1).name(size).print()

    explanations = job.run(inline=True).explanations

    assert [item.text for item in explanations if item.cause == "late"] == [
        f"In step {step!r}, 1 record came too late for any window. "
        f"max_delay=\"{delay}\" on 'time of late' would have kept it."
        for step, delay in [("10s", "4s501ms"), ("5s", "9s501ms")]
    ]


def test_flow_warning_survives_restart(write_job_script):
    path = write_job_script("""
        job = tg.Job(checkpoint_every="100ms")
        job.read(Live(p0=[1, 2])).filter(lambda n: n > 5).print()
        job.run()
    """)
    with run_in_background([sys.executable, path]):
        first = wait_for_job("job", lambda job: job.records_read == 2).last_checkpoint or 0
        os.kill(wait_for_job("job", lambda job: (job.last_checkpoint or 0) > first + 1).workers[0].pid, signal.SIGKILL)
        wait_for_job("job", lambda job: job.restored_from and job.steps)

        assert "received 2 records" in wait_for_explanation("all_dropped").text


def test_the_last_restart_is_explained(write_job_script):
    path = write_job_script("""
        job = tg.Job(checkpoint_every="100ms")
        job.read(Live(p0=[1])).print()
        job.run()
    """)
    with run_in_background([sys.executable, path]):
        pid = wait_for_job("job", lambda job: job.last_checkpoint).workers[0].pid
        os.kill(pid, signal.SIGKILL)
        text = wait_for_explanation("failure").text
        assert "restarted once" in text and f"pid {pid}" in text and "SIGKILL" in text


def test_run_without_output_names_step_that_buffered_records(capsys):
    assert tg.Job("few").read([1, 2]).count_window_all(5).sum().name("fives").collect(inline=True) == []
    assert "'fives' has received 2 records, and no key's trigger has fired" in capsys.readouterr().err


def test_startup_does_not_import_unused_libraries(write_job_script):
    path = write_job_script("""
        tg.Job().read([1]).collect()
        print(*{"aiohttp", "prometheus_client"} & set(sys.modules))
    """)
    assert run_python(path).stdout.strip() == ""
    imports = "import sys, tidegate.cli.main, tidegate.jobmanager.dashboard.web; print('polars' in sys.modules)"
    assert run_python("-c", imports).stdout.strip() == "False"
