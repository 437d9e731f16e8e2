"""Times the tumble workload on different key distributions and file layouts, and through each job interface."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl
from bids import FILE_COUNT, generate_bid_chunks, get_bid_directory
from engines import run_workload, write_edited_job
from expected_output import COLUMNS, QUERIES, verify_output
from harness import BENCHMARKS_DIRECTORY, create_work_directory, measure_commands, parse_quick_flag, print_table

LARGE_EVENT_COUNT = 100_000 if parse_quick_flag(__doc__) else 10_000_000
TIDEGATE = [sys.executable, "-m", "tidegate.cli"]
TUMBLE_SQL = QUERIES["tumble"]
ROW_INDEX, AUCTION = pl.int_range(pl.len()), pl.col("auction")

SLIDING_DAY_SQL = """
    WITH panes AS (SELECT channel, ts // 1000 AS second, count(*) AS n, sum(price) AS s FROM bids GROUP BY 1, 2),
    grid AS (SELECT channel, unnest(range(min(second) - 86399, max(second) + 1)) AS second FROM panes GROUP BY 1)
    SELECT channel, second * 1000, sum(n) OVER day, sum(s) OVER day FROM grid LEFT JOIN panes USING (channel, second)
    WINDOW day AS (PARTITION BY channel ORDER BY second ROWS BETWEEN CURRENT ROW AND 86399 FOLLOWING)"""
ON_TIME_BIDS_SQL = f"""(
    FROM bids QUALIFY ts // 10000 * 10000 + 9999 >
    max(ts) OVER (PARTITION BY bidder % {FILE_COUNT} ORDER BY bidder ROWS UNBOUNDED PRECEDING) - 2001)"""


def partition_round_robin(bids: pl.DataFrame, file_count: int = FILE_COUNT) -> list[pl.DataFrame]:
    return [bids.gather_every(file_count, offset=n) for n in range(file_count)]


def with_columns(**columns: pl.Expr) -> Callable[[pl.DataFrame], list[pl.DataFrame]]:
    return lambda bids: partition_round_robin(bids.with_columns(**columns))


@dataclass
class Case:
    split_into_files: Callable[[pl.DataFrame], list[pl.DataFrame]] = partition_round_robin
    edits: dict[str, str] = field(default_factory=dict)  # Text replacements in jobs/tumble.py.
    query: str = TUMBLE_SQL
    columns: tuple[str, ...] = COLUMNS["tumble"]
    supports_bytewax: bool = True  # Whether Bytewax's tumble job produces the same output.


CASES = {
    "as generated": Case(),
    "text keys": Case(with_columns(auction=pl.format("lot-{}-of-the-sale", AUCTION))),
    "composite keys": Case(
        edits={'key_by("auction")': 'key_by("auction", "channel")'},
        query=TUMBLE_SQL.replace("auction,", "auction, channel,") + ", 3",
        columns=("auction", "channel", *COLUMNS["tumble"][1:]),
        supports_bytewax=False,
    ),
    "sparse 64-bit keys": Case(with_columns(auction=(AUCTION.hash() // 2).cast(pl.Int64))),
    "every key distinct": Case(with_columns(auction=(ROW_INDEX.hash() // 2).cast(pl.Int64))),
    "one key with 90%": Case(with_columns(auction=pl.when(ROW_INDEX.hash() % 10 > 0).then(7).otherwise(AUCTION))),
    "a day sliding by a second, 100 keys": Case(
        edits={'"auction"': '"channel"', 'Tumbling("10s")': 'Sliding("1d", every="1s")'},
        query=SLIDING_DAY_SQL,
        columns=COLUMNS["strkey"],
        supports_bytewax=False,
    ),
    "1,000 files, one after another": Case(
        lambda bids: list(bids.iter_slices(len(bids) // 1000)), supports_bytewax=False
    ),
    "1,000 files, side by side": Case(lambda bids: partition_round_robin(bids, 1000), supports_bytewax=False),
    "one file": Case(lambda bids: [bids]),
    "one unsorted file": Case(
        lambda bids: [bids[np.random.default_rng(1).permutation(len(bids))]],
        {', max_delay="2s"': ""},
        supports_bytewax=False,
    ),
    "20% late, to dead letters": Case(
        with_columns(bidder=ROW_INDEX, ts=pl.col("ts") - 20_000 * (ROW_INDEX.hash() % 5 == 0)),
        query=TUMBLE_SQL.replace("bids", ON_TIME_BIDS_SQL),
        supports_bytewax=False,
    ),
    "35 columns": Case(with_columns(**{f"extra{n}": pl.col("channel" if n % 3 else "price") for n in range(30)})),
    "parallelism 8": Case(edits={"parallelism=2": "parallelism=8"}, supports_bytewax=False),
}


def time_case(case: Case, event_count: int, peer: str | None) -> list[str]:
    with create_work_directory() as work_directory:
        (data_directory := work_directory / "data").mkdir()
        for number, frame in enumerate(case.split_into_files(pl.concat(generate_bid_chunks(event_count, seed=2)))):
            frame.write_csv(data_directory / f"{number:04}.csv")
        tidegate_run = measure_commands(
            [
                sys.executable,
                write_edited_job("tumble", work_directory, case.edits),
                data_directory,
                work_directory / "out",
            ],
            work_directory=work_directory,
        )
        verify_output(case.query, case.columns, data_directory, work_directory / "out")
        if peer == "DuckDB":
            peer_run = measure_commands(
                [
                    sys.executable,
                    BENCHMARKS_DIRECTORY / "expected_output.py",
                    case.query,
                    data_directory,
                    work_directory / "batch",
                ],
                work_directory=work_directory,
            )
            return [f"{tidegate_run.seconds:.1f} s", f"{tidegate_run.peak_mb:,.0f} MB", f"{peer_run.seconds:.1f} s"]
        return [
            f"{tidegate_run.seconds:.1f} s",
            f"{run_workload(peer, 'tumble', data_directory).seconds:.1f} s" if peer else "-",
        ]


def time_all_cases() -> Iterator[list[str]]:
    for name, case in CASES.items():
        small = time_case(case, LARGE_EVENT_COUNT // 10, "Bytewax" if case.supports_bytewax else None)
        yield [name, *small, *time_case(case, LARGE_EVENT_COUNT, "DuckDB")]


def time_interface(interface: str, event_count: int) -> str:
    data_directory = get_bid_directory(event_count)
    with create_work_directory() as work_directory:
        # The collected rows are not written out, so their counts are checked in the job.
        count_assertion = f"assert sum(row.count for row in rows) == {event_count}"
        collect_edits = {
            "(\n    job": "rows = (\n    job",
            ".write(tg.CsvSink(out))": ".collect()",
            "job.run()": count_assertion,
        }
        arguments = [
            write_edited_job("tumble", work_directory, collect_edits if interface == "collect()" else {}),
            data_directory,
            work_directory / "out",
        ]
        if interface != "tidegate submit":
            run = measure_commands([sys.executable, *arguments], work_directory=work_directory)
        else:
            measure_commands([*TIDEGATE, "cluster", "start", "--workers", 2], work_directory=work_directory)
            try:
                run = measure_commands([*TIDEGATE, "submit", *arguments], work_directory=work_directory)
            finally:
                measure_commands([*TIDEGATE, "cluster", "stop"], work_directory=work_directory)
        if interface != "collect()":
            verify_output(TUMBLE_SQL, COLUMNS["tumble"], Path(data_directory), work_directory / "out")
    return f"{run.seconds:.2f} s"


if __name__ == "__main__":
    sizes = [1000, LARGE_EVENT_COUNT // 10, LARGE_EVENT_COUNT]
    interfaces = ("python job.py", "tidegate submit", "collect()")
    rows = ([f"`{name}`", *(time_interface(name, event_count) for event_count in sizes)] for name in interfaces)
    print_table(["Events", *(f"{event_count:,}" for event_count in sizes)], rows)
    print_table(
        [
            "Input",
            f"{LARGE_EVENT_COUNT // 10:,} events",
            "Bytewax",
            f"{LARGE_EVENT_COUNT:,} events",
            "Peak memory",
            "DuckDB",
        ],
        time_all_cases(),
    )
