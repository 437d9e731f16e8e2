from importlib.util import find_spec
from uuid import uuid4

import pytest

from support.kafka import MockKafka
from support.postgres import Postgres, find_binaries
from support.services import require_dependency


@pytest.fixture(scope="session")
def postgres_server():
    require_dependency(find_spec("psycopg"), 'psycopg is not installed: pip install ".[postgres]"')
    require_dependency(find_binaries(), "PostgreSQL's server is not installed: apt-get install postgresql")
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    """A running server with an empty schema `public`."""
    postgres_server.start()
    postgres_server.execute_sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return postgres_server


@pytest.fixture(scope="session")
def kafka():
    require_dependency(find_spec("confluent_kafka"), 'confluent-kafka is not installed: pip install ".[kafka]"')
    with MockKafka() as cluster:
        yield cluster


@pytest.fixture
def topic():
    return f"tidegate-test-{uuid4().hex}"
