import pytest

from support.schema_registry import MockRegistry


@pytest.fixture
def registry():
    with MockRegistry() as server:
        yield server
