"""What works inline works on workers, and the stored code reveals no secret."""

import base64

import pytest

from support.cluster import run_python, run_tidegate, wait_for_job, write_script
from tidegate.runtime.wire.user_modules import select_used_modules

PASSWORD = "correct-horse-battery-staple"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_values_that_the_script_assigns_to_a_module_reach_workers(tmp_path):
    write_script(
        tmp_path / "settings.py",
        """
        import os, threading
        MINIMUM, LOCK = 100, threading.Lock()
        SCALE = int(os.environ.get("NO_SUCH_VARIABLE", "1"))
        LABELS = {}
        connection = None
        class Limits:
            maximum = 1000
        def connect():
            global connection
            connection = threading.Lock()
        def format_amount(amount):
            return amount
        """,
    )
    script = write_script(
        tmp_path / "job.py",
        """
        import settings, tidegate as tg
        settings.MINIMUM, settings.SCALE, settings.Limits.maximum = 10, 2, 100
        settings.LABELS[50] = "fifty"
        settings.format_amount = lambda amount: (settings.LABELS.get(amount), amount * settings.SCALE)
        settings.connect()
        amounts = tg.Job().read([5, 50, 500]).filter(lambda n: settings.MINIMUM < n < settings.Limits.maximum)
        print(amounts.map(lambda amount: settings.format_amount(amount)).collect())
        settings.MINIMUM = settings.LOCK
        amounts.collect()
        """,
    )

    result = run_python(script, check=False)

    assert result.stdout == "[('fifty', 100)]\n"
    assert "The script sets settings.MINIMUM to a value that cannot be sent to a worker" in result.stderr


def test_process_pool_in_a_step_finds_the_definitions_of_the_script(tmp_path):
    script = write_script(
        tmp_path / "job.py",
        """
        import dataclasses, multiprocessing, tidegate as tg
        @dataclasses.dataclass
        class Square:
            area: int
        def create_square(side):
            return Square(side * side)
        def list_squares(count):
            with multiprocessing.Pool(1) as pool:
                return pool.map(create_square, range(count))
        print(tg.Job().read([3]).flat_map(list_squares).collect() == [Square(0), Square(1), Square(4)])
        """,
    )

    assert run_python(script).stdout == "True\n"


def test_module_of_a_package_runs_with_relative_imports(tmp_path):
    (package := tmp_path / "shop" / "jobs").mkdir(parents=True)
    write_script(package.parent / "prices.py", "def add_tax(price): return price + 1")
    write_script(
        package / "totals.py",
        """
        import sys, tidegate as tg
        def compute_total(price):
            from ..prices import add_tax
            return add_tax(price)
        job = tg.Job()
        job.read([int(sys.argv[1])]).map(compute_total).print()
        job.run()
        """,
    )

    assert run_tidegate("run", "-m", "shop.jobs.totals", "41").stdout == "42\n"
    assert "No module named shop.absent" in run_tidegate("run", "-m", "shop.absent", check=False).stderr


def test_only_modules_that_the_code_refers_to_are_selected():
    sources = {"app": b"", "app.steps": b"from . import rates", "app.rates": b"", "app.mail": b"", "lazy": b""}
    modules = {name: (name, source) for name, source in sources.items()}

    used = select_used_modules(modules, ["app.steps"], [compile("import lazy", "step", "exec")])

    assert used.keys() == {"app", "app.steps", "app.rates", "lazy"}


def test_stored_code_is_encrypted_and_a_new_secret_keeps_the_checkpoint(tmp_path, home, cluster):
    (tmp_path / "input").mkdir()
    (tmp_path / "input" / "first.txt").write_text("first\n")
    script = write_script(
        tmp_path / "job.py",
        f"""
        import tidegate as tg
        job = tg.Job(checkpoint_every="100ms")
        lines = job.read(tg.TextSource("input", watch=True))
        lines.filter(lambda line: line != {PASSWORD!r}).write(tg.JsonSink("output"))
        job.run()
        """,
    )
    cluster.start(1)
    run_tidegate("submit", "--detach", script, "--password", PASSWORD)
    checkpoint = wait_for_job("job", lambda job: job.last_checkpoint).last_checkpoint
    run_tidegate("cluster", "stop")

    patterns = [PASSWORD.encode(), *(base64.b64encode(PASSWORD[offset:].encode())[:-4] for offset in range(3))]
    contents = [path.read_bytes() for path in home.rglob("*") if path.is_file()]
    assert not any(pattern in content for pattern in patterns for content in contents)

    (home / "secret").unlink()
    cluster.start(1)
    assert "tidegate submit --resume" in wait_for_job("job", lambda job: job.state == "failed").error
    run_tidegate("submit", "--detach", "--resume", script)
    assert wait_for_job("job", lambda job: job.state == "running").restored_from >= checkpoint
