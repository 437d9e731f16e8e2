"""One relational operator into a sink that only sums its changelog. Usage: relational.py NAME DATA OUTPUT"""

import sys
from pathlib import Path

import tidegate as tg

name, data_directory, output_directory = sys.argv[1:]
job = tg.Job(parallelism=2)


class ChecksumSink(tg.Sink):
    """Writes each subtask's net number of rows and sum of the column `checked`."""

    accepts_weights = True

    def open(self, context):
        return ChecksumWriter(Path(output_directory, str(context.subtask)))


class ChecksumWriter(tg.Writer):
    def __init__(self, path):
        self.path, self.row_count, self.total = path, 0, 0

    def write(self, records):
        weights = records.get_column("__tg_weight", default=None)
        self.row_count += len(records) if weights is None else weights.sum()
        self.total += (records["checked"] if weights is None else records["checked"] * weights).sum()

    def prepare(self, checkpoint, close):
        self.path.write_text(f"{self.row_count} {self.total}")


def read_table(table, *columns, timed=True):
    options = {"time": "ts", "max_delay": "2s"} if timed else {}
    return job.read(tg.CsvSource(f"{data_directory}/{table}/*.csv"), **options).select(*columns)


def read_bids(*, timed=True):
    return read_table("bids", "auction", "bidder", "price", timed=timed)


def read_auctions(*, timed=True):
    return read_bids(timed=timed).key_by("auction")


def read_totals():
    totals = read_auctions(timed=False).aggregate(total=tg.Sum("price"))
    return totals.with_columns(category=tg.col("auction") % 100).key_by("category")


def join_offers(how):
    offers = read_table("offers", "auction", "bidder", tg.col("price").alias("checked"), timed=False)
    return read_bids(timed=False).join(offers, on=["auction", "bidder"], how=how)


def join_by_price(**options):
    offers = read_table("offers", "price", tg.col("bidder").alias("checked"))
    return read_bids().join(offers, on="price", how="left", **options)


def deduplicate_bids(keep):
    bids = read_table("bids", "auction", "bidder", "price", tg.col("ts").alias("checked"))
    return bids.key_by("auction", "bidder").deduplicate(keep)


def select_top(keyed, n, column, **options):
    return keyed.top(n, by=column, rank="row_rank", **options).with_columns(checked=column)


BUILDERS = {
    "upsert": lambda: read_bids(timed=False).upsert("bidder").with_columns(checked="bidder"),
    "aggregate": lambda: read_auctions(timed=False).aggregate(
        bids=tg.Count(), highest=tg.Max("price"), checked=tg.Sum("price")
    ),
    "count_distinct": lambda: read_auctions(timed=False).aggregate(checked=tg.CountDistinct("bidder")),
    "changelog_aggregate": lambda: read_totals().aggregate(auctions=tg.Count(), checked=tg.Max("total")),
    "inner_join": lambda: join_offers("inner"),
    "left_join": lambda: join_offers("left"),
    "interval_join": lambda: join_by_price(between=("-1s", "1s")),
    "window_join": lambda: join_by_price(window=tg.Tumbling("1s")),
    "asof_join": lambda: read_bids().join_asof(
        read_table("offers", "auction", tg.col("ts").alias("checked")), "auction"
    ),
    "rolling_range": lambda: (
        read_auctions().rolling("10001ms").aggregate(highest=tg.Max("price"), checked=tg.Sum("price"))
    ),
    "rolling_rows": lambda: read_auctions().rolling(rows=5).aggregate(total=tg.Sum("price"), checked=tg.Count()),
    "lag": lambda: read_auctions().rolling().aggregate(previous_price=tg.Lag("price"), checked=tg.Lag("auction")),
    "top_n": lambda: select_top(read_auctions(timed=False), 10, "price"),
    "changelog_top_n": lambda: select_top(read_totals(), 10, "total"),
    "window_top_n": lambda: select_top(read_auctions(), 3, "price", window=tg.Tumbling("10s")),
    "first_row": lambda: deduplicate_bids("first"),
    "last_row": lambda: deduplicate_bids("last"),
    "cumulative": lambda: read_auctions().window(tg.Cumulative("1m", every="10s")).aggregate(checked=tg.Sum("price")),
}

BUILDERS[name]().write(ChecksumSink())
job.run()
