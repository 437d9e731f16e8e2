import pytest

from support.cluster import Cluster
from tidegate.compiler.warm_up import WarmUp


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Set TIDEGATE_HOME to a new directory for each test."""
    path = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("TIDEGATE_HOME", str(path))
    for name in ("TIDEGATE_JOBMANAGER", "TIDEGATE_SECRET", "TIDEGATE_SECRET_FILE"):
        monkeypatch.delenv(name, raising=False)
    return path


@pytest.fixture(autouse=True)
def reset_warm_ups(monkeypatch):
    """A large inline job skips the warm-ups of its whole process, which must not affect a later test."""
    monkeypatch.setattr(WarmUp, "is_skipped", False)


@pytest.fixture
def cluster(home):
    """A real local cluster. Call `cluster.start(workers)`; it is stopped when the test ends."""
    with Cluster(home) as local_cluster:
        yield local_cluster
