"""Writes the format-1 fixtures with the first release. It records how they were made: never replace the stored ones.

    PYTHONPATH=tests RELEASE/.venv/bin/python tests/faults/write_format_1_fixtures.py OUTPUT_DIRECTORY [JOB_NAME...]

RELEASE is a checkout of commit b8ba585 with the test dependencies, and PostgreSQL must be installed. A stored plan has
absolute paths, so the jobs and the release's packages are run from `WORK_DIRECTORY`.
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
import venv
from datetime import UTC, date, datetime, timedelta
from importlib.util import find_spec
from pathlib import Path

import polars as pl

from faults.format_1_environments import (
    SOCKET_LINES,
    FileEnvironment,
    KafkaEnvironment,
    LiveEnvironment,
    PostgresEnvironment,
    wait_until,
)
from faults.interrupt_job import DEFAULT_LIMITS

SOURCE_DIRECTORY = Path(__file__).parent
WORK_DIRECTORY = Path("/tmp/tidegate-format-1")
START_TIME = datetime(2024, 3, 30, tzinfo=UTC)  # Daylight saving time starts in Berlin on the next day.
START_MS = int(START_TIME.timestamp()) * 1000

# No command keeps pending transactions in a savepoint. These are internal names of the release, and are not renamed.
CONVERT_CHECKPOINT = """
import sys
from pathlib import Path
from tidegate.runtime.home import folder_name
from tidegate.state.log import Log
from tidegate.state.savepoints import write_savepoint
from tidegate.state.storage import Storage

checkpoints = Storage(Path("home/checkpoints", folder_name("format 1")).absolute())
write_savepoint(Log(checkpoints).latest().checkpoint, checkpoints, Storage(Path(sys.argv[1])))
"""


def create_interpreter():
    """Return an interpreter whose `sys.path` has the release's packages, and no path of a checkout."""
    root = WORK_DIRECTORY / "venv"
    venv.create(root, symlinks=True)
    [packages] = root.glob("lib/*/site-packages")
    for path in Path(pl.__file__).parents[1].iterdir():
        if path.suffix != ".pth" and path.name != "tidegate":
            (packages / path.name).symlink_to(path)
    shutil.copytree(Path(find_spec("tidegate").origin).parent, packages / "tidegate")
    return root / "bin/python"


def format_json_lines(records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def write_inputs(directory):
    def write_events(name, keys, seconds):
        rows = [
            f"{index},{keys[index % len(keys)]},{START_MS + round(second * 1000)},{index * 37 % 101}\n"
            for index, second in enumerate(seconds)
        ]
        (directory / name).write_text("id,key,time,value\n" + "".join(rows))

    (directory / "disordered").mkdir(parents=True)
    (directory / "watched").mkdir()
    write_events("events.csv", "abc", range(75))
    delays = [30.25 if index % 17 == 16 else 7.5 if index % 5 == 4 else 0 for index in range(75)]
    for name, keys, offset in ("1.csv", "ab", 0), ("2.csv", "cd", 15):
        seconds = [offset + index + index // 8 * 2 - delay for index, delay in enumerate(delays)]
        write_events(f"disordered/{name}", keys, seconds)
    (directory / "unconfirmed.jsonl").write_text(
        format_json_lines({"id": index, "time": START_MS + second * 1000} for index, second in enumerate([20, 1, 21]))
    )
    (directory / "stdin.txt").write_text("".join(f"line {index}\n" for index in range(60)))
    (directory / "short.txt").write_text("first\nsecond\n")
    rows = [f"{index};{index},25;{str(index % 2 == 0).lower()};café {index};\n" for index in range(60)]
    (directory / "european.csv").write_text("id;price;flag;name;empty\n" + "".join(rows), encoding="cp1252")

    lines = format_json_lines(
        {
            "id": index,
            "long": 2**60 + index,
            "huge": 2**70,
            "float": index + 0.5,
            "flag": index % 2 == 0,
            "name": f"name {index}",
            "stated": f"text {index}",
            "nested": {"items": [index]},
        }
        for index in range(60)
    ).splitlines(keepends=True)
    lines[20] = lines[55] = "{malformed\n"
    (directory / "objects.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode(), mtime=0))
    for name, indexes in ("log.jsonl.1", range(10)), ("log.jsonl", range(10, 40)):
        (directory / "watched" / name).write_text(format_json_lines({"id": index} for index in indexes))

    rows = [f"{index},{index}.5,{str(index % 2 == 0).lower()},name {index}\n" for index in range(60)]
    (directory / "watched/table.csv").write_text("id,price,flag,name\n" + "".join(rows))

    def create_row(index):
        time = START_TIME + timedelta(minutes=40 * index)
        seconds = int(time.timestamp())
        return {
            "id": index,
            "value": index * 37 % 101,
            "s": seconds,
            "us": seconds * 10**6,
            "ns": seconds * 10**9,
            "naive": time.replace(tzinfo=None),
            "utc": time,
            "flag": index % 2 == 0,
            "integer": index % 3 - 1,
            "float": index % 3 / 2,
            "date": date(2024, 1, 1 + index % 3),
            "nullable": ["x", None][index % 2],
            "instant": START_TIME + timedelta(hours=index % 3),
        }

    pl.DataFrame(map(create_row, range(75))).write_parquet(directory / "table.parquet", row_group_size=30)


def create_job_directory(fixture_directory):
    directory = WORK_DIRECTORY / "job"
    shutil.rmtree(directory, ignore_errors=True)
    shutil.copytree(fixture_directory / "input", directory / "input")
    for path in [*fixture_directory.glob("*.py"), SOURCE_DIRECTORY / "interrupt_job.py"]:
        shutil.copy(path, directory)
    return directory


def archive_state(environment, archive_path, *patterns, unsent_lines=()):
    """Archive the job's output and the directories that match `patterns`. Most of a snapshot file is padding."""
    target = WORK_DIRECTORY / "archive"
    target.mkdir()
    for pattern in ("output", "home/jobs/*/dead-letters", *patterns):
        for path in environment.directory.glob(pattern):
            shutil.copytree(path, target / path.relative_to(environment.directory))
    environment.save_server_state(target)
    if isinstance(environment, LiveEnvironment):
        (target / "socket.txt").write_text("".join(unsent_lines))
    shutil.make_archive(archive_path, "gztar", target)
    shutil.rmtree(target)


def write_expected_results(environment, target):
    """Run the job without interruption, and write one result on each line."""
    environment.run_job()
    results = environment.read_results()
    records = ([name, record] for name in sorted(results) for record in results[name])
    (target / "expected.jsonl").write_text(format_json_lines(records))


def write_checkpoint_and_savepoint(environment, target):
    name, directory = environment.job_name, environment.directory
    if name == "job":
        (directory / "output/csv/.tidegate").mkdir(parents=True)  # This sink then stages inside its directory.
    if name == "live_job":  # The reader stops after a complete record whose newline has not been written.
        path = directory / "input/watched/log.jsonl"
        path.write_text("\n".join(path.read_text().splitlines()[:15]))
        # A position has column types only if the file was absent when the job was planned.
        hidden_file = (directory / "input/watched/table.csv").rename(directory / "table.csv")

    with environment.start_python("interrupt_job.py", "fail", f"{name}.py") as process:
        if name == "live_job":
            wait_until((directory / "home/checkpoints").exists, process)
            hidden_file.move_into(directory / "input/watched")
        stderr = process.communicate()[1]
    assert "Interrupted after checkpoint 2." in stderr, stderr
    archive_state(environment, target / "checkpoint", "home/checkpoints", "home/jobs/*/sources")
    if name == "postgres_job":  # A savepoint has no transactions, so it would have no state of these sinks.
        return

    def is_running():
        status = environment.run_tidegate("status", "--json", name, check=False).stdout
        return status and json.loads(status)["state"] == "running"

    with environment.start_python("interrupt_job.py", "pause", f"{name}.py") as process:
        wait_until(is_running, process)
        environment.run_tidegate("stop", name, "savepoint")
        process.communicate()
    archive_state(environment, target / "savepoint", "savepoint", unsent_lines=SOCKET_LINES[DEFAULT_LIMITS[1] :])


def write_full_fixture(directory, interpreter, job_names):
    directory.mkdir(parents=True)
    for path in (SOURCE_DIRECTORY / "format_1_full").glob("*.py"):
        shutil.copy(path, directory)
    write_inputs(directory / "input")
    for environment_class in FileEnvironment, LiveEnvironment, KafkaEnvironment, PostgresEnvironment:
        if job_names and environment_class.job_name not in job_names:
            continue
        target = directory / "stored" / environment_class.job_name
        target.mkdir(parents=True)
        with environment_class(create_job_directory(directory), interpreter) as environment:
            write_expected_results(environment, target)
            if environment_class is LiveEnvironment:
                archive_state(environment, target / "drained", "drained")
        with environment_class(create_job_directory(directory), interpreter) as environment:
            write_checkpoint_and_savepoint(environment, target)


def write_first_fixture(directory, interpreter):
    script = shutil.copy(SOURCE_DIRECTORY / "format_1/job.py", WORK_DIRECTORY)
    options = {"cwd": WORK_DIRECTORY, "env": {"TIDEGATE_HOME": str(WORK_DIRECTORY / "home")}}
    failed = subprocess.run([interpreter, script, "interrupt"], capture_output=True, text=True, **options)
    assert "Halfway." in failed.stderr, failed.stderr
    subprocess.run([interpreter, "-c", CONVERT_CHECKPOINT, directory / "savepoint"], check=True, **options)


def write_fixtures(output_directory, *job_names):
    output_directory = Path(output_directory).absolute()
    os.environ.pop("PYTHONPATH", None)  # A stored plan would have this path.
    WORK_DIRECTORY.mkdir()
    try:
        interpreter = create_interpreter()
        write_full_fixture(output_directory / "format_1_full", interpreter, job_names)
        if not job_names:
            write_first_fixture(output_directory / "format_1", interpreter)
    finally:
        shutil.rmtree(WORK_DIRECTORY)


if __name__ == "__main__":
    write_fixtures(*sys.argv[1:])
