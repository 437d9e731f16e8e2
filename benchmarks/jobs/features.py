"""One job for each feature that the main workloads omit. Arguments: CASE DATA_DIR OUT_DIR"""

import operator
import sys
from dataclasses import dataclass

import tidegate as tg

case, data_dir, out_dir = sys.argv[1:]
job = tg.Job(case, parallelism=2, checkpoint_every="1s")
TEN_SECONDS = tg.Tumbling("10s")


def read_bids():
    return job.read(tg.CsvSource(f"{data_dir}/*.csv"), time="ts", max_delay="2s")


class CountAndEventTimeTrigger(tg.Trigger):
    count = tg.ReducingState(operator.add)

    def on_element(self, record, timestamp, window, ctx):
        self.count.add(1)
        return tg.TriggerResult.CONTINUE if self.count.get() % 10 else tg.TriggerResult.FIRE

    def on_event_time(self, time, window, ctx):
        return tg.TriggerResult.FIRE


def build_trigger():
    return (
        read_bids()
        .key_by("auction")
        .window(TEN_SECONDS)
        .trigger(CountAndEventTimeTrigger())
        .aggregate(count=tg.Count())
    )


def build_evictor():
    def compute_totals(auction, window, records):
        yield auction, window.start, len(records), sum(bid.price for bid in records)

    return read_bids().key_by("auction").window(TEN_SECONDS).evictor(tg.TimeEvictor("2s")).apply(compute_totals)


def build_count_window():
    return read_bids().select("auction", "price").key_by("auction").count_window(10).sum("price")


def build_sliding_count_window():
    return read_bids().select("auction", "price").key_by("auction").count_window(10, 5).sum("price")


def build_rolling_sum():
    return read_bids().select("auction", "price").key_by("auction").sum("price")


def build_rolling_max_by():
    return read_bids().select("auction", "bidder", "price").key_by("auction").max_by("price")


class OneHourTimer(tg.ProcessFunction):
    def process_element(self, bid, ctx):
        ctx.register_event_time_timer(ctx.timestamp + 3_600_000)

    def on_timer(self, time, ctx):
        yield ctx.key, time


def build_timers():
    return read_bids().key_by("bidder").process(OneHourTimer())


def split_by_bidder_parity():
    stream = read_bids().select("bidder", "price")
    return stream.filter(tg.col("bidder") % 2 == 0), stream.filter(tg.col("bidder") % 2 == 1)


def build_window_join():
    even, odd = split_by_bidder_parity()
    windows = even.join(odd).where("price").equal_to("price").window(tg.Tumbling("1s"))
    return windows.apply(lambda left, right: (left.price, left.bidder, right.bidder))


def build_co_group():
    even, odd = split_by_bidder_parity()
    windows = even.co_group(odd).where("price").equal_to("price").window(TEN_SECONDS)
    return windows.apply(lambda left, right: [((left or right)[0].price, len(left), len(right))])


def build_interval_join():
    even, odd = split_by_bidder_parity()
    joined = even.key_by("price").interval_join(odd.key_by("price")).between("-500ms", "500ms")
    return joined.process(lambda left, right, ctx: [(left.price, left.bidder, right.bidder)])


def build_word_count():
    lines = job.read(tg.TextSource(f"{data_dir}/*.csv"))
    return lines.flat_map(lambda line: [(word, 1) for word in line.split()]).key_by(0).sum(1)


@dataclass
class Bid:
    auction: int
    bidder: int
    price: int


def aggregate_totals(records):
    return records.key_by("auction").window(TEN_SECONDS).aggregate(count=tg.Count(), sum=tg.Sum("price"))


def build_dataclasses():
    return aggregate_totals(read_bids().map(lambda bid: Bid(bid.auction, bid.bidder, bid.price)))


def build_dicts():
    return aggregate_totals(
        read_bids().map(lambda bid: {"auction": bid.auction, "bidder": bid.bidder, "price": bid.price})
    )


globals()[f"build_{case}"]().write(tg.CsvSink(out_dir))
job.run()
