"""Checkpoints and savepoints that the first release wrote in format 1, and that every release must restore.

`write_format_1_fixtures.py` wrote them, and each `expected.jsonl` from an uninterrupted run. These tests use only the
command line and the documented stored formats.
"""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from faults.format_1_environments import (
    TIMEOUT_SECONDS,
    FileEnvironment,
    KafkaEnvironment,
    LiveEnvironment,
    PostgresEnvironment,
    parse_json_lines,
)
from support.postgres import find_binaries
from support.services import require_dependency

FIRST_FIXTURE = Path(__file__).parent / "format_1"
FULL_FIXTURE = Path(__file__).parent / "format_1_full"
EXPECTED_LINES = (FIRST_FIXTURE / "expected.txt").read_text().splitlines()

# The flags that restore each archive, and the message that confirms it.
RESTORE_MODES = {
    "checkpoint": (["--resume"], "Resuming from checkpoint 2"),
    "savepoint": (["--from", "savepoint"], "Starting from the savepoint"),
}


def run_script(*arguments):
    command = [sys.executable, "-P", "-m", "tidegate.cli", "run", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert result.returncode == 0, result.stderr
    return result


def create_environment(environment_class, directory, archive_name, stored_directory=FULL_FIXTURE / "stored"):
    shutil.copytree(FULL_FIXTURE / "input", directory / "input")
    shutil.copy(FULL_FIXTURE / f"{environment_class.job_name}.py", directory)
    shutil.unpack_archive(stored_directory / environment_class.job_name / f"{archive_name}.tar.gz", directory)
    return environment_class(directory)


def assert_expected_results(environment):
    expected = {}
    path = FULL_FIXTURE / "stored" / environment.job_name / "expected.jsonl"
    for name, record in parse_json_lines(path.read_text()):
        expected.setdefault(name, []).append(record)
    assert environment.read_results() == expected


def assert_restores(environment_class, directory, archive_name, *extra_flags):
    flags, message = RESTORE_MODES[archive_name]
    with create_environment(environment_class, directory, archive_name) as environment:
        assert message in environment.run_job(*flags, *extra_flags)
        assert_expected_results(environment)


def test_first_savepoint_has_state_for_every_step_and_a_pending_transaction():
    manifest = json.loads((FIRST_FIXTURE / "savepoint/savepoint.json").read_text())["content"]

    steps = {line.partition(":")[0] for line in EXPECTED_LINES} | {"read Readings", "write Report"}
    assert {part["step"] for part in manifest["parts"] if part["blobs"]} == steps
    assert manifest["counters"]["read Readings"]["read"] == 100


def test_first_expected_output_equals_an_uninterrupted_run():
    assert sorted(run_script(FIRST_FIXTURE / "job.py").stdout.splitlines()) == EXPECTED_LINES


@pytest.mark.parametrize("parallelism", [2, 3])
@pytest.mark.sampled(2)
def test_first_savepoint_restores_from_another_directory(tmp_path, parallelism):
    directory = shutil.copytree(FIRST_FIXTURE, tmp_path / "copy")

    result = run_script("-p", parallelism, "--from", directory / "savepoint", directory / "job.py")

    assert "Starting from the savepoint" in result.stderr
    assert sorted(result.stdout.splitlines()) == EXPECTED_LINES


@pytest.mark.parametrize(("archive_name", "parallelism"), [("checkpoint", 2), ("savepoint", 3)])
def test_operator_state_and_file_connectors_restore(tmp_path, archive_name, parallelism):
    assert_restores(FileEnvironment, tmp_path, archive_name, "-p", parallelism)


@pytest.mark.parametrize("archive_name", RESTORE_MODES)
@pytest.mark.sampled(2)
def test_watched_files_and_socket_restore(tmp_path, archive_name):
    assert_restores(LiveEnvironment, tmp_path, archive_name)


def test_drained_savepoint_is_rejected_while_it_has_keyed_state(tmp_path):
    with create_environment(LiveEnvironment, tmp_path, "drained") as environment:
        result = environment.run_tidegate("run", "--from", "drained", "live_job.py", check=False)

    assert result.returncode != 0
    assert "stop --drain" in result.stderr
    assert "--drop-state 'counts'" in result.stderr


@pytest.mark.parametrize("archive_name", RESTORE_MODES)
def test_kafka_offsets_and_transactions_restore(tmp_path, archive_name):
    require_dependency(find_spec("confluent_kafka"), "Requires confluent-kafka")
    assert_restores(KafkaEnvironment, tmp_path, archive_name)


def test_postgres_transactions_restore(tmp_path):
    require_dependency(find_spec("psycopg") and find_binaries(), "Requires psycopg or the PostgreSQL server")
    assert_restores(PostgresEnvironment, tmp_path, "checkpoint")
