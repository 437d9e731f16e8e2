"""The feature cases and Nexmark queries in Bytewax. Arguments: CASE DATA_DIR OUT_DIR [PROCESS_ID ADDRESS...]

Each writes the same columns as Tidegate's job. Where Bytewax lacks a feature, the job uses a simple equivalent
with the same output, such as a list instead of an evictor.
"""

import sys
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import bytewax.operators as op
import bytewax.operators.windowing as win
from bytewax.connectors.files import DirSink, DirSource
from bytewax.dataflow import Dataflow
from bytewax_jobs import BATCH_SIZE, EPOCH, count_and_sum, count_sessions, create_event_clock, fold_windows, run_flow

case, data_dir, out_dir, *cluster = sys.argv[1:]
flow = Dataflow(case)


def read_records(extract, kind=""):
    """Emit `extract(fields)` for each line except headers, skipping falsy results."""

    def parse_batch(batch):
        return [item for line in batch if line[0].isdigit() and (item := extract(line.split(",")))]

    lines = op.input(f"lines{kind}", flow, DirSource(Path(data_dir, kind), "*.csv", BATCH_SIZE))
    return op.flat_map_batch(f"parse{kind}", lines, parse_batch)


def create_tumbling_windower(seconds):
    return win.TumblingWindower(timedelta(seconds=seconds), EPOCH)


def read_timestamped_prices():
    return read_records(lambda f: (f[0], (int(f[4]), int(f[2]))))


def format_window_results(folded, build_rows, seconds=10):
    """Emit one CSV line for each row of `build_rows(key, start, value)`."""

    def format_lines(item):
        key, (number, value) = item
        return [(key, ",".join(map(str, row))) for row in build_rows(key, number * seconds * 1000, value)]

    return op.flat_map("lines_out", folded, format_lines)


def format_keyed_lines(stream):
    return op.map("line", stream, lambda item: (item[0], f"{item[0]},{item[1]}"))


def append_item(items, item):
    items.append(item)
    return items


def collect_windows(keyed, seconds):
    return win.fold_window(
        "collect", keyed, create_event_clock(), create_tumbling_windower(seconds), list, append_item, max, ordered=False
    ).down


class CountAndCloseLogic(win.WindowLogic):
    def __init__(self, count):
        self.count = count or 0

    def on_value(self, value):
        self.count += 1
        return () if self.count % 10 else (self.count,)

    def on_merge(self, original):
        return ()

    def on_close(self):
        return (self.count,)

    def snapshot(self):
        return self.count


def build_trigger():
    counts = win.window(
        "window",
        read_timestamped_prices(),
        create_event_clock(),
        create_tumbling_windower(10),
        CountAndCloseLogic,
        ordered=False,
    )
    return format_window_results(counts.down, lambda key, start, count: [(key, start, start + 10_000, count)])


def build_evictor():
    def compute_totals(key, start, bids):
        cutoff = max(bids)[0] - 2000
        prices = [price for ts, price in bids if ts > cutoff]
        return [(key, start, len(prices), sum(prices))]

    return format_window_results(collect_windows(read_timestamped_prices(), 10), compute_totals)


def apply_stateful(update_state, extract=lambda f: (f[0], int(f[2]))):
    return format_keyed_lines(op.stateful_flat_map("step", read_records(extract), update_state))


def build_count_window():
    def update_state(state, price):
        count, total = state or (0, 0)
        return (None, (total + price,)) if count == 9 else ((count + 1, total + price), ())

    return apply_stateful(update_state)


def build_sliding_count_window():
    def update_state(state, price):
        count, prices = state or (0, ())
        count, prices = count + 1, (*prices[-9:], price)
        return (count, prices), () if count % 5 else (sum(prices),)

    return apply_stateful(update_state)


def add_to_total(total, number):
    total = (total or 0) + number
    return total, (total,)


def build_rolling_sum():
    return apply_stateful(add_to_total)


def build_rolling_max_by():
    def update_state(best, bid):
        best = bid if best is None or bid[1] > best[1] else best
        return best, (f"{best[0]},{best[1]}",)

    return apply_stateful(update_state, lambda f: (f[0], (f[1], int(f[2]))))


def join_by_bidder_parity(seconds, build_rows):
    def split_bidders(key, start, bids):
        return build_rows(
            key, [bidder for _, bidder in bids if not bidder % 2], [bidder for _, bidder in bids if bidder % 2]
        )

    return format_window_results(
        collect_windows(read_records(lambda f: (f[2], (int(f[4]), int(f[1])))), seconds), split_bidders
    )


def build_window_join():
    return join_by_bidder_parity(1, lambda price, even, odd: [(price, left, right) for left in even for right in odd])


def build_co_group():
    return join_by_bidder_parity(10, lambda price, even, odd: [(price, len(even), len(odd))])


def build_word_count():
    lines = op.input("lines", flow, DirSource(Path(data_dir), "*.csv", BATCH_SIZE))
    words = op.flat_map("split", lines, lambda line: [(word, 1) for word in line.split()])
    return format_keyed_lines(op.stateful_flat_map("count", words, add_to_total))


@dataclass
class Bid:
    auction: int
    bidder: int
    price: int


def aggregate_totals(keyed, add):
    folded = fold_windows("fold", keyed, create_tumbling_windower(10), (0, 0), add)
    return format_window_results(folded, lambda key, start, totals: [(key, start, start + 10_000, *totals)])


def build_dataclasses():
    bids = read_records(lambda f: (f[0], (int(f[4]), Bid(int(f[0]), int(f[1]), int(f[2])))))
    return aggregate_totals(bids, lambda totals, item: (totals[0] + 1, totals[1] + item[1].price))


def build_dicts():
    bids = read_records(lambda f: (f[0], (int(f[4]), {"auction": int(f[0]), "bidder": int(f[1]), "price": int(f[2])})))
    return aggregate_totals(bids, lambda totals, item: (totals[0] + 1, totals[1] + item[1]["price"]))


def build_q0():
    return read_records(lambda f: (f[0], f"{int(f[0])},{int(f[1])},{int(f[2])},{int(f[3])}"), "bid")


def build_q1():
    return read_records(lambda f: (f[0], f"{f[0]},{f[1]},{int(f[2]) * 908 // 1000},{f[3]}"), "bid")


def build_q2():
    return read_records(lambda f: int(f[0]) % 123 == 0 and (f[0], f"{f[0]},{f[2]}"), "bid")


def build_q3():
    def update_state(state, item):
        seller, pending = state or (None, [])
        seller, pending = (item, pending) if isinstance(item, str) else (seller, append_item(pending, item))
        return ((seller, []), [f"{seller},{auction}" for auction in pending]) if seller else ((None, pending), ())

    people = read_records(lambda f: f[3] in ("OR", "ID", "CA") and (f[0], ",".join(f[1:4])), "person")
    auctions = read_records(lambda f: f[2] == "10" and (f[1], int(f[0])), "auction")
    return op.stateful_flat_map("join", op.merge("both", people, auctions), update_state)


def build_q5():
    def key_by_window(item):
        auction, (number, (count, _)) = item
        return str(number * 2000 + 10_000), (-count, int(auction))

    sliding = win.SlidingWindower(timedelta(seconds=10), timedelta(seconds=2), EPOCH)
    counts = fold_windows("fold", read_records(lambda f: (f[0], (int(f[3]), 0)), "bid"), sliding, (0, 0), count_and_sum)
    hottest = op.reduce_final("hottest", op.map("by_window", counts, key_by_window), min)
    return op.map("line", hottest, lambda item: (item[0], f"{item[1][1]},{item[0]},{-item[1][0]}"))


def build_q7():
    bids = read_records(lambda f: ("all", (int(f[3]), (-int(f[2]), int(f[0]), int(f[1]), int(f[3])))), "bid")
    highest = fold_windows("fold", bids, create_tumbling_windower(10), (0,), lambda best, item: min(best, item[1]))
    return format_window_results(highest, lambda key, start, bid: [(bid[1], bid[2], -bid[0], bid[3])])


def build_q8():
    def find_sellers(key, start, items):
        return [(key, name, start) for _, name in items if name and len(items) > 1]

    people = read_records(lambda f: (f[0], (int(f[4]), f[1])), "person")
    auctions = read_records(lambda f: (f[1], (int(f[4]), None)), "auction")
    return format_window_results(collect_windows(op.merge("both", people, auctions), 10), find_sellers)


def build_q11():
    return count_sessions(read_records(lambda f: (f[1], (int(f[3]),)), "bid"))


def build_q12():
    bids = read_records(lambda f: (f[1], 1), "bid")
    counts = win.fold_window(
        "fold", bids, win.SystemClock(), create_tumbling_windower(10), int, int.__add__, max, ordered=False
    ).down
    return format_window_results(counts, lambda key, start, count: [(key, start, start + 10_000, count)])


op.output("out", globals()[f"build_{case}"](), DirSink(Path(out_dir), 2))
run_flow(flow, *cluster)
