"""Generates the benchmark input: Nexmark-style auction bids, as four CSV files. Usage: bids.py EVENTS"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import polars as pl
from harness import CACHE_DIRECTORY

FILE_COUNT = 4
START_MS = 1_700_000_000_000
EVENTS_PER_MS = 10
MAX_DISORDER_MS = 1_900  # Below the jobs' max_delay of 2 s, so no bid is late.
ACTIVE_AUCTION_COUNT = 10_000
EVENTS_PER_NEW_AUCTION = 200
HOT_STRIDE = 1_000  # Every 1000th auction is hot, so ten are hot at a time.
HOT_RATIO = 0.2
BIDDER_COUNT = 100_000
CHANNELS = pl.Series([f"ch-{n}" for n in range(100)])
CHUNK_SIZE = 1_000_000  # A multiple of FILES.


def generate_bid_chunks(event_count: int, seed: int = 1) -> Iterator[pl.DataFrame]:
    """Yield frames of auction, bidder, price, channel and ts, at most MAX_DISORDER_MS out of order."""
    rng = np.random.default_rng(seed)
    for first_index in range(0, event_count, CHUNK_SIZE):
        event_index = np.arange(first_index, min(first_index + CHUNK_SIZE, event_count))
        row_count = len(event_index)
        auction = event_index // EVENTS_PER_NEW_AUCTION + rng.integers(ACTIVE_AUCTION_COUNT, size=row_count)
        hot_auction = -(-auction // HOT_STRIDE) * HOT_STRIDE
        yield pl.DataFrame(
            {
                "auction": np.where(rng.random(row_count) < HOT_RATIO, hot_auction, auction),
                "bidder": (BIDDER_COUNT * rng.random(row_count) ** 3).astype(np.int64),
                "price": (10 ** rng.uniform(2, 6, row_count)).astype(np.int64),
                "channel": CHANNELS.gather((len(CHANNELS) * rng.random(row_count) ** 2).astype(np.int64)),
                "ts": START_MS + event_index // EVENTS_PER_MS - rng.integers(MAX_DISORDER_MS, size=row_count),
            }
        )


def get_bid_directory(event_count: int) -> Path:
    """Return the directory of bids-N.csv, generating it on first use, and load its files into the page cache."""
    directory = CACHE_DIRECTORY / "bids" / str(event_count)
    if not directory.exists():
        temporary_directory = directory.with_suffix(".partial")
        temporary_directory.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            files = [stack.enter_context((temporary_directory / f"bids-{n}.csv").open("wb")) for n in range(FILE_COUNT)]
            for index, chunk in enumerate(generate_bid_chunks(event_count)):
                for n, file in enumerate(files):
                    chunk.gather_every(FILE_COUNT, offset=n).write_csv(file, include_header=index == 0)
        temporary_directory.rename(directory)
    for path in directory.iterdir():
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass
    return directory


if __name__ == "__main__":
    print(get_bid_directory(int(sys.argv[1])))
