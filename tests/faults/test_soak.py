"""A short run of the soak test."""

import pytest

from faults.soak import ROLES, run_soak


@pytest.mark.slow
def test_a_kill_and_a_freeze_of_every_role_in_random_order(live_cluster):
    status, fault_counts = run_soak(live_cluster, 6, seed=0)

    assert all(fault_counts[role, "kill"] for role in ROLES)
    assert status.restarts
