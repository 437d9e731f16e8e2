"""The Tidegate version, and the check that a plan was built by it."""

import platform
from collections.abc import Mapping

from tidegate.runtime.errors import TidegateError

# A test keeps this equal to the version in pyproject.toml. Reading the package metadata would slow every start-up.
VERSION = "0.2.0"
_UNRECORDED_VERSION = "0.1.0"  # The only release whose plans do not name their version.


def check_plan_version(plan_versions: Mapping[str, str]) -> None:
    """Reject a plan from another Tidegate version. Its pickle names operator classes, which are not a stable format."""
    if (plan_version := plan_versions.get("Tidegate", _UNRECORDED_VERSION)) != VERSION:
        raise TidegateError(
            f"The job's plan was built by Tidegate {plan_version}, but {platform.node()} has Tidegate {VERSION}. "
            "Install one version on every machine, and submit the script again. The job's checkpoint is still valid: "
            "to continue from it, use `tidegate submit --resume SCRIPT`."
        )
