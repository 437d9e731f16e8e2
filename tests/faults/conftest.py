import pytest

from faults.cluster_fixture import ClusterFixture


@pytest.fixture
def live_cluster(tmp_path):
    with ClusterFixture(tmp_path) as fixture:
        yield fixture
