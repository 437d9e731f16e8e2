"""Runs every benchmark sequentially, and prints the tables of docs/performance.md."""

import subprocess
import sys

from harness import BENCHMARKS_DIRECTORY, parse_quick_flag

NAMES = [
    "compare",
    "latency",
    "shapes",
    "features",
    "functions",
    "connectors",
    "kafka",
    "recovery",
    "dashboard",
    "large_state",
    "nexmark",
    "relational",
    "table_state",
    "scale",
    "watch",
    "growth",  # Last, because it exits with status 1 if a case exceeds its limits.
]

flags = ["--quick"] * parse_quick_flag(__doc__)
for name in NAMES:
    print(f"## {name}\n", flush=True)
    subprocess.run([sys.executable, BENCHMARKS_DIRECTORY / f"{name}.py", *flags], check=True)
