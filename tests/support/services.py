"""Tests that need an optional service."""

import os

import pytest


def require_dependency(is_available, reason):
    """Skip the test if a dependency is missing, or fail it if TIDEGATE_REQUIRE_SERVICES=1."""
    if not is_available:
        (pytest.fail if os.environ.get("TIDEGATE_REQUIRE_SERVICES") == "1" else pytest.skip)(reason)
