"""Runs a workload on Tidegate or a peer engine, and verifies its output."""

import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from expected_output import COLUMNS, QUERIES, verify_output
from harness import (
    BENCHMARKS_DIRECTORY,
    CACHE_DIRECTORY,
    Command,
    Measurement,
    create_work_directory,
    find_peer_python,
    measure_commands,
)

JVM_OPTIONS = [
    "-XX:+UseParallelGC",
    "-Xmx6g",
    "-Xmn1g",
    *(f"--add-opens=java.base/{name}=ALL-UNNAMED" for name in ("java.lang", "java.util", "java.nio", "sun.nio.ch")),
]
FLINK_HOSTS = ("jobmanager.bind-host", "taskmanager.bind-host", "taskmanager.host", "rest.bind-address", "rest.address")


def build_tidegate_commands(workload: str, data_directory: Path, work_directory: Path) -> list[Command]:
    return [[sys.executable, BENCHMARKS_DIRECTORY / "jobs" / f"{workload}.py", data_directory, work_directory / "out"]]


def write_edited_job(workload: str, work_directory: Path, edits: Mapping[str, str]) -> Path:
    """Write a copy of the script of `workload`, with the text replacements in `edits` applied."""
    source = (BENCHMARKS_DIRECTORY / "jobs" / f"{workload}.py").read_text()
    for old, new in edits.items():
        assert old in source, old
        source = source.replace(old, new)
    (work_directory / "job.py").write_text(source)
    return work_directory / "job.py"


def build_flink_java_command(main_class: str, work_directory: Path, *jar_directories: Path) -> Command:
    """Compile peers/`main_class`.java, write Flink's configuration to `work_directory`, and return the command."""
    jars = f"{next(find_peer_python('flink').parents[1].glob('lib/*/site-packages/pyflink/lib'))}/*"
    source, classes = BENCHMARKS_DIRECTORY / "peers" / f"{main_class}.java", CACHE_DIRECTORY / "flink" / "classes"
    compiled = classes / f"{main_class}.class"
    if not compiled.exists() or compiled.stat().st_mtime < source.stat().st_mtime:
        subprocess.run(["javac", "-nowarn", "-proc:none", "-cp", jars, "-d", classes, source], check=True)
    config = dict.fromkeys(FLINK_HOSTS, "127.0.0.1") | {
        "parallelism.default": "2",
        "execution.runtime-mode": "STREAMING",
        "execution.checkpointing.interval": "1s",
        "execution.checkpointing.dir": (work_directory / "checkpoints").as_uri(),
        "state.backend.type": "hashmap",
        "restart-strategy.type": "none",
        "pipeline.object-reuse": "true",
        "taskmanager.memory.managed.size": "1g",
        "io.tmp.dirs": str(work_directory),
    }
    (work_directory / "config.yaml").write_text("".join(f"{key}: {value}\n" for key, value in config.items()))
    class_path = ":".join([str(classes), jars, *(f"{directory}/*" for directory in jar_directories)])
    return ["java", *JVM_OPTIONS, "-cp", class_path, main_class]


def build_flink_commands(workload: str, data_directory: Path, work_directory: Path) -> list[Command]:
    return [[*build_flink_java_command("PeerFlink", work_directory), workload, data_directory, work_directory / "out"]]


def build_bytewax_commands(
    workload: str, data_directory: Path, work_directory: Path, script: str = "bytewax_jobs.py"
) -> list[Command]:
    python = find_peer_python("bytewax")
    command = [python, BENCHMARKS_DIRECTORY / "peers" / script, workload, data_directory, work_directory / "out"]
    (work_directory / "out").mkdir()
    if workload == "startup":
        return [command]
    (work_directory / "recovery").mkdir()
    subprocess.run([python, "-m", "bytewax.recovery", work_directory / "recovery", "2"], check=True)
    with ExitStack() as stack:
        free_ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(2)]
    return [[*command, process, *(f"127.0.0.1:{port}" for port in free_ports)] for process in range(2)]


def build_duckdb_commands(workload: str, data_directory: Path, work_directory: Path) -> list[Command]:
    return [
        [sys.executable, BENCHMARKS_DIRECTORY / "expected_output.py", workload, data_directory, work_directory / "out"]
    ]


ENGINES = {
    "Tidegate": build_tidegate_commands,
    "Flink": build_flink_commands,
    "Bytewax": build_bytewax_commands,
    "DuckDB": build_duckdb_commands,
}


def run_workload(engine: str, workload: str, data_directory: Path) -> Measurement:
    with create_work_directory() as work_directory:
        run = measure_commands(
            *ENGINES[engine](workload, data_directory, work_directory),
            work_directory=work_directory,
            env={"FLINK_CONF_DIR": str(work_directory)},
        )
        if workload == "startup":  # This workload writes its result to stdout.
            (work_directory / "out").mkdir(exist_ok=True)
            (work_directory / "out" / "stdout").write_text(run.stdout)
        verify_output(QUERIES[workload], COLUMNS[workload], data_directory, work_directory / "out")
        return run
