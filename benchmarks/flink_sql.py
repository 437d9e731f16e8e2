"""Runs SQL statements on Flink, in one JVM, with the configuration of the other Flink benchmarks."""

from collections.abc import Sequence
from pathlib import Path

from engines import build_flink_java_command
from harness import Measurement, create_work_directory, measure_commands

SETTINGS = {
    "table.local-time-zone": "UTC",
    # The tuning of Nexmark's own Flink configuration.
    "table.exec.mini-batch.enabled": "true",
    "table.exec.mini-batch.allow-latency": "2s",
    "table.exec.mini-batch.size": "50000",
    "table.optimizer.distinct-agg.split.enabled": "true",
}


def format_csv_table(name: str, columns: str, directory: Path) -> str:
    """Flink has one watermark for each subtask, so with more than two files in `directory`, some rows would be late."""
    return f"""CREATE TABLE {name} ({columns}) WITH (
        'connector' = 'filesystem', 'path' = '{str(directory).replace("'", "''")}', 'format' = 'csv',
        'csv.ignore-first-line' = 'true', 'csv.null-literal' = '', 'source.report-statistics' = 'NONE')"""


def format_discarded_query(query: str, sink_name: str = "discarded") -> str:
    return f"CREATE TABLE {sink_name} WITH ('connector' = 'blackhole') AS {query}"


def measure_flink_sql(statements: Sequence[str]) -> Measurement:
    """Measure the whole process. Each statement completes before the next starts."""
    with create_work_directory() as work_directory:
        command = build_flink_java_command("PeerFlinkSql", work_directory)
        with (work_directory / "config.yaml").open("a") as config:
            config.writelines(f"{key}: {value}\n" for key, value in SETTINGS.items())
        paths = [work_directory / f"{index}.sql" for index in range(len(statements))]
        for path, statement in zip(paths, statements):
            path.write_text(statement)
        environment = {"FLINK_CONF_DIR": str(work_directory)}
        return measure_commands([*command, *paths], work_directory=work_directory, env=environment)
