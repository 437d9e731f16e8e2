"""Testing jobs without a cluster."""

from tidegate.api.testing.crash_testing import CrashReport, crash_test
from tidegate.api.testing.harness import Harness, Input, Output

__all__ = ["CrashReport", "Harness", "Input", "Output", "crash_test"]
