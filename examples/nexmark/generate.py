"""Writes the events of an auction site, in Nexmark's proportions: 1 person and 3 auctions to 46 bids.

Usage: python generate.py DATA_DIR EVENTS [SEED]

Each event type gets a directory of two CSV files. The output is deterministic for a given seed.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

START_MS = 1_700_000_000_000
EVENTS_PER_MS = 10
MAX_DISORDER_MS = 900
FILE_COUNT = 2
STATES = ["AZ", "CA", "ID", "OR", "WA", "WY"]
CITIES = ["Phoenix", "Los Angeles", "Boise", "Portland", "Seattle", "Cheyenne"]


def generate_events(count, seed=0, events_per_ms=EVENTS_PER_MS):
    """Return one table per event type, at most MAX_DISORDER_MS out of order."""
    rng = np.random.default_rng(seed)
    number = np.arange(count)
    ts = START_MS + (number / events_per_ms).astype(int) - rng.integers(MAX_DISORDER_MS, size=count)
    group_index, offset = np.divmod(number, 50)
    is_person, is_auction, is_bid = offset == 0, (offset >= 1) & (offset <= 3), offset > 3

    def sample_recent_ids(newest, active_count, hot_ratio):
        """Sample from the `active_count` newest ids, or take the current hot id with probability `hot_ratio`."""
        active_ids = newest - rng.integers(np.minimum(active_count, newest + 1))
        return np.where(rng.random(len(newest)) < hot_ratio, newest // 100 * 100, active_ids)

    def sample_prices(size):
        return (10 ** rng.uniform(2, 8, size)).astype(int)

    location_indices = rng.integers(len(STATES), size=is_person.sum())
    person = {
        "id": group_index[is_person],
        "name": [f"user{id}" for id in group_index[is_person]],
        "city": np.array(CITIES)[location_indices],
        "state": np.array(STATES)[location_indices],
        "ts": ts[is_person],
    }
    auction = {
        "id": np.arange(is_auction.sum()),
        "seller": sample_recent_ids(group_index[is_auction], 1000, 0.75),
        "category": rng.integers(10, 15, size=is_auction.sum()),
        "reserve": sample_prices(is_auction.sum()),
        "ts": ts[is_auction],
        "expires": ts[is_auction] + rng.integers(1000, 10_000, size=is_auction.sum()),
    }
    bid = {
        "auction": sample_recent_ids(group_index[is_bid] * 3 + 2, 1000, 0.5),
        "bidder": sample_recent_ids(group_index[is_bid], 1000, 0.75),
        "price": sample_prices(is_bid.sum()),
        "ts": ts[is_bid],
    }
    return {"person": pl.DataFrame(person), "auction": pl.DataFrame(auction), "bid": pl.DataFrame(bid)}


def write_tables(directory, tables):
    for event_type, table in tables.items():
        (directory / event_type).mkdir(parents=True, exist_ok=True)
        for n in range(FILE_COUNT):
            table.gather_every(FILE_COUNT, offset=n).write_csv(directory / event_type / f"{n}.csv")


if __name__ == "__main__":
    write_tables(Path(sys.argv[1]), generate_events(*map(int, sys.argv[2:])))
