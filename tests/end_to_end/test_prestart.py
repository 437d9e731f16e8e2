"""The workers that a script's first `Job` spawns behave like workers that `run` would spawn."""

import sys

from support.cluster import run_command, write_script

SCRIPT = """
    import os, sys
    import tidegate as tg
    from tidegate.taskmanager import spawning

    assert tg.Job and "polars" not in sys.modules
    job = tg.Job("prestart")
    [(prestarted, _)] = spawning._prestarted_workers
    {change}
    values = job.read([0]).map(lambda _: (os.getpid(), os.environ.get("COLOR"), os.umask(0o22))).collect({options})
    print(values[0][0] == prestarted.process.pid, prestarted.process.poll() is None, values[0][1], oct(values[0][2]))
"""


def run_script(directory, change="", options=""):
    script = write_script(directory / "job.py", SCRIPT.format(change=change, options=options))
    return run_command([sys.executable, script]).stdout.split()


def test_prestarted_worker_runs_the_job(tmp_path):
    assert run_script(tmp_path)[:2] == ["True", "False"]


def test_worker_has_the_environment_at_the_time_of_the_run(tmp_path):
    assert run_script(tmp_path, 'os.environ["COLOR"] = "red"')[:3] == ["False", "False", "red"]
    assert run_script(tmp_path, "os.umask(0o71)")[3] == "0o71"


def test_inline_run_terminates_the_prestarted_worker(tmp_path):
    assert run_script(tmp_path, options="inline=True")[:2] == ["False", "False"]
