import pytest

from tidegate.state import memory_manager


@pytest.fixture
def small_read_budget(monkeypatch):
    """Lower the minimum read budget, so that a few hundred records produce many segments, pages and parts."""
    monkeypatch.setattr(memory_manager, "_MIN_READ_BUDGET_BYTES", 2000)
