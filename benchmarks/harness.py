"""Shared benchmark utilities: process tree measurement, the input cache, and table output. Linux only."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent
# Peer installations and generated input are cached here between runs.
CACHE_DIRECTORY = Path(os.environ.get("PEERS_HOME", "~/.cache/peers")).expanduser().absolute()

type Command = Sequence[str | Path | int]


@dataclass(frozen=True)
class Measurement:
    seconds: float
    cpu_seconds: float
    peak_mb: float  # Resident memory, summed over all processes.
    stdout: str


def parse_quick_flag(description: str | None) -> bool:
    """Parse the command line, and return whether --quick is set."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="use small inputs, as a smoke test")
    return bool(parser.parse_args().quick)


def find_peer_python(name: str) -> Path:
    """Return the Python interpreter that `peers/install` created for the peer `name`."""
    python = CACHE_DIRECTORY / name / "bin" / "python"
    if not python.exists():
        sys.exit(f"{name} is not installed in {CACHE_DIRECTORY}. Run benchmarks/peers/install first.")
    return python


@contextmanager
def create_work_directory() -> Iterator[Path]:
    """Yield an empty temporary directory for one run."""
    with tempfile.TemporaryDirectory(prefix="tidegate-bench-") as directory:
        yield Path(directory)


def build_environment(work_directory: Path) -> dict[str, str]:
    """Return an environment with a separate TIDEGATE_HOME, and with cached bytecode as in an installed package."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return inherited | {
        "TIDEGATE_HOME": str(work_directory / "home"),
        "PYTHONPYCACHEPREFIX": str(CACHE_DIRECTORY / "pycache"),
    }


def measure_commands(
    *commands: Command, work_directory: Path, env: Mapping[str, str] | None = None, timeout: float = 900
) -> Measurement:
    """Run `commands` concurrently in `work_directory`, and measure their process trees. Exit if one fails."""
    with open(work_directory / ".stdout", "w+") as stdout, open(work_directory / ".stderr", "w+") as stderr:
        options = {
            "cwd": work_directory,
            "env": build_environment(work_directory) | dict(env or {}),
            "stdout": stdout,
            "stderr": stderr,
        }
        start = time.perf_counter()
        children = [subprocess.Popen(list(map(str, command)), **options) for command in commands]
        with ResourceMonitor([child.pid for child in children], start + timeout) as monitor:
            failed = any(child.wait() for child in children)
            seconds = time.perf_counter() - start
        if failed:
            stderr.seek(0)
            sys.exit(f"{' '.join(map(str, commands[0]))} failed after {seconds:.0f} s:\n{stderr.read()[-4000:]}")
        stdout.seek(0)
        return Measurement(seconds, sum(monitor.cpu_seconds_by_pid.values()), monitor.peak_bytes / 1e6, stdout.read())


class ResourceMonitor(threading.Thread):
    """Samples the memory and CPU time of `root_pids` and their descendants. Kills them on exit or at `deadline`."""

    def __init__(self, root_pids: list[int], deadline: float) -> None:
        super().__init__(daemon=True)
        self.root_pids, self.deadline = root_pids, deadline
        self.peak_bytes = 0
        self.cpu_seconds_by_pid: dict[int, float] = {}
        self.stop_event = threading.Event()

    def __enter__(self) -> ResourceMonitor:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_event.set()
        self.join()

    def run(self) -> None:
        while not self.stop_event.wait(0.05) and time.perf_counter() < self.deadline:
            resident_bytes = 0
            for pid in self.list_process_tree():
                with suppress(OSError):
                    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
                    resident_bytes += int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
                    self.cpu_seconds_by_pid[pid] = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
            self.peak_bytes = max(self.peak_bytes, resident_bytes)
        for pid in self.list_process_tree():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def list_process_tree(self) -> list[int]:
        child_pids = list_child_pids(os.getpid())
        pids = [pid for pid in self.root_pids if pid in child_pids]
        for pid in pids:
            pids.extend(list_child_pids(pid))
        return pids


def list_child_pids(pid: int) -> list[int]:
    children: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError):
                children += map(int, Path(f"/proc/{pid}/task/{thread}/children").read_text().split())
    return children


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, flushing each row as it is produced."""
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()
