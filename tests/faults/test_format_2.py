"""Checkpoints and savepoints of format 2, which `write_format_2_fixture.py` wrote from the jobs of format 1."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from faults.format_1_environments import FileEnvironment, KafkaEnvironment, LiveEnvironment, PostgresEnvironment
from faults.test_format_1 import RESTORE_MODES, assert_expected_results, create_environment
from support.postgres import find_binaries
from support.services import require_dependency

FIXTURE = Path(__file__).parent / "format_2"


@pytest.mark.parametrize(
    ("environment_class", "archive_name"),
    [
        (FileEnvironment, "checkpoint"),
        (LiveEnvironment, "savepoint"),
        (KafkaEnvironment, "checkpoint"),
        (PostgresEnvironment, "checkpoint"),
    ],
)
@pytest.mark.sampled(4)
def test_fixture_restores_with_exact_output(tmp_path, environment_class, archive_name):
    if environment_class is KafkaEnvironment:
        require_dependency(find_spec("confluent_kafka"), "Requires confluent-kafka")
    if environment_class is PostgresEnvironment:
        require_dependency(find_spec("psycopg") and find_binaries(), "Requires psycopg or the PostgreSQL server")
    flags, message = RESTORE_MODES[archive_name]

    with create_environment(environment_class, tmp_path, archive_name, FIXTURE) as environment:
        [manifest_path] = [*tmp_path.glob("home/checkpoints/*/log/*"), *tmp_path.glob("savepoint/*.json")]
        assert json.loads(manifest_path.read_text())["format"] == 2
        assert message in environment.run_job(*flags)
        assert_expected_results(environment)
