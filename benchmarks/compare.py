"""Compares Tidegate with Flink and Bytewax: throughput, start-up time, memory, and checkpoint overhead."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

from bids import get_bid_directory
from chart import render_chart
from engines import run_workload, write_edited_job
from harness import CACHE_DIRECTORY, Measurement, create_work_directory, measure_commands, parse_quick_flag, print_table

# (workload, event count, peer engine). The first six are in the README's chart.
COMPARISONS = [
    ("tumble", 20_000_000, "Flink"),
    ("strkey", 20_000_000, "Flink"),
    ("slide", 20_000_000, "Flink"),
    ("session", 10_000_000, "Flink"),
    ("udf", 20_000_000, "Flink"),
    ("process", 20_000_000, "Flink"),
    ("udf", 5_000_000, "Bytewax"),
    ("process", 10_000_000, "Bytewax"),
]
SIZE_DIVISOR, REPETITIONS = (100, 1) if parse_quick_flag(__doc__) else (1, 3)


def run_interleaved(*benchmarks: Callable[[], Measurement]) -> list[Measurement]:
    """Run `benchmarks` alternately, REPETITIONS times, and return the median measurements of each."""
    repetitions = [[benchmark() for benchmark in benchmarks] for _ in range(REPETITIONS)]
    return [
        Measurement(
            *(median(getattr(run, metric) for run in runs) for metric in ("seconds", "cpu_seconds", "peak_mb")), ""
        )
        for runs in zip(*repetitions)
    ]


def compare_engines(workload: str, event_count: int, *engines: str) -> list[Measurement]:
    return run_interleaved(
        *(partial(run_workload, engine, workload, get_bid_directory(event_count // SIZE_DIVISOR)) for engine in engines)
    )


def run_unverified(workload: str, event_count: int, edits: dict[str, str]) -> Measurement:
    data_directory = get_bid_directory(event_count // SIZE_DIVISOR)
    with create_work_directory() as work_directory:
        return measure_commands(
            [sys.executable, write_edited_job(workload, work_directory, edits), data_directory, work_directory / "out"],
            work_directory=work_directory,
        )


results: dict[tuple[str, str], list[Measurement]] = {}


def measure_throughput() -> Iterator[list[str]]:
    for workload, event_count, peer in COMPARISONS:
        tidegate_run, peer_run = results[workload, peer] = compare_engines(workload, event_count, "Tidegate", peer)
        rates = (
            f"{run.seconds:.2f} s, {event_count / SIZE_DIVISOR / run.seconds / 1e6:.2f}M/s"
            for run in (tidegate_run, peer_run)
        )
        memory = f"{tidegate_run.peak_mb:,.0f} / {peer_run.peak_mb:,.0f} MB"
        yield [
            workload,
            f"{event_count // SIZE_DIVISOR:,}",
            peer,
            *rates,
            f"{peer_run.seconds / tidegate_run.seconds:.1f}x",
            memory,
        ]


def measure_marginal_throughput() -> Iterator[list[str]]:
    """Compute the marginal rate between two input sizes, which also excludes most JVM warm-up."""
    for workload, event_count, peer in COMPARISONS[:2]:
        pairs = zip(results[workload, peer], compare_engines(workload, event_count // 10, "Tidegate", peer))
        tidegate_rate, peer_rate = (
            event_count * 0.9 / SIZE_DIVISOR / (large.seconds - small.seconds) / 1e6 for large, small in pairs
        )
        yield [workload, f"{tidegate_rate:.2f}M/s", f"{peer_rate:.2f}M/s", f"{tidegate_rate / peer_rate:.1f}x"]


def measure_checkpoint_overhead() -> Iterator[list[str]]:
    for workload, event_count in [("tumble", 20_000_000), ("process", 10_000_000)]:
        run_job = partial(run_unverified, workload, event_count)
        enabled, disabled = run_interleaved(
            partial(run_job, {}), partial(run_job, {'checkpoint_every="1s"': "checkpoint_every=None"})
        )
        yield [
            workload,
            f"{enabled.seconds:.2f} s",
            f"{disabled.seconds:.2f} s",
            f"{enabled.seconds / disabled.seconds - 1:+.1%}",
        ]


def measure_startup() -> Iterator[list[str]]:
    engines = ("Tidegate", "Flink", "Bytewax")
    for engine, run in zip(engines, compare_engines("startup", 100 * SIZE_DIVISOR, *engines)):
        yield [engine, f"{run.seconds:.2f} s", f"{run.peak_mb:,.0f} MB"]


def measure_large_input() -> Iterator[list[str]]:
    run = run_workload("Tidegate", "tumble", get_bid_directory(200_000_000 // SIZE_DIVISOR))
    yield [f"{200_000_000 // SIZE_DIVISOR:,}", f"{run.seconds:.1f} s", f"{run.peak_mb:,.0f} MB"]


run_workload("Tidegate", "startup", get_bid_directory(100))  # Compiles the bytecode.
print_table(["Eight records", "Time", "Peak memory"], measure_startup())
print_table(
    ["Workload", "Events", "Peer", "Tidegate", "The peer", "Ratio", "Peak memory, ours / its"], measure_throughput()
)
print_table(["Without start-up", "Tidegate", "Flink", "Ratio"], measure_marginal_throughput())
print_table(["Workload", "Checkpoints every second", "None", "Cost"], measure_checkpoint_overhead())
print_table(["Events in tumble", "Time", "Peak memory"], measure_large_input())
bars = [
    (w, peer, *(event_count / SIZE_DIVISOR / run.seconds for run in results[w, peer]))
    for w, event_count, peer in COMPARISONS[:6]
]
(CACHE_DIRECTORY / "throughput.svg").write_text(render_chart(bars))
print(f"The chart is in {CACHE_DIRECTORY / 'throughput.svg'}")
