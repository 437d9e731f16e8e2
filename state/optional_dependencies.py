"""Checks for optional dependencies."""

import platform
from importlib.util import find_spec

from tidegate.state.errors import PlanError


def require_module(module: str, extra: str) -> None:
    """Raise `PlanError` if `module`, provided by `extra`, is not installed. Avoids the cost of importing it."""
    if find_spec(module) is None:
        raise PlanError(
            f"The module {module} is required but is not installed on {platform.node()}. In a clone of Tidegate, "
            f'run `pip install ".[{extra}]"`, on this host and on every task manager host.'
        )
