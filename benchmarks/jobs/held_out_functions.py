"""Ten more jobs with Python functions. They were written from the manual alone, so they test the compiler's coverage.

Arguments: CASE DATA_DIR OUT_DIR. The channel of a bid also stands for a URL, a city and a status.
"""

import math
import sys
from collections import namedtuple
from dataclasses import dataclass, field
from datetime import UTC, datetime

import tidegate as tg

RATES = {"ch-0": 1.08, "ch-1": 1.27, "ch-2": 0.0067}
INVALID = tg.SideOutput("invalid")
Visit = namedtuple("Visit", "user start end pages spent")


def build_access_log(bids):
    def parse_request(bid):
        path, _, query = bid.channel.partition("?")
        section = path.strip("/").split("/")[0] or "home"
        return {"section": section.lower(), "is_error": bid.channel in ("ch-4", "ch-5"), "has_query": bool(query)}

    requests = bids.filter(lambda bid: bid.channel is not None).map(parse_request)
    return requests.key_by("section").window(tg.Tumbling("10s")).aggregate(hits=tg.Count(), errors=tg.Sum("is_error"))


class CardTestDetector(tg.ProcessFunction):
    SMALL, LARGE = 200, 400_000
    flag = tg.ValueState()
    timer = tg.ValueState()

    def process_element(self, payment, ctx):
        if payment.price is None:
            return
        if self.flag.value():
            if payment.price > self.LARGE:
                yield {"account": ctx.key, "amount": payment.price}
            ctx.delete_event_time_timer(self.timer.value())
            self.clear_state()
        if payment.price < self.SMALL:
            self.flag.update(True)
            self.timer.update(ctx.timestamp + 1000)
            ctx.register_event_time_timer(ctx.timestamp + 1000)

    def on_timer(self, time, ctx):
        self.clear_state()

    def clear_state(self):
        self.flag.clear()
        self.timer.clear()


def build_card_tests(bids):
    return bids.key_by("bidder").process(CardTestDetector())


@dataclass
class RecentValues:
    values: list = field(default_factory=list)
    mean: float | None = None
    deviation: float | None = None

    def push_value(self, value):
        self.values.insert(0, value)
        del self.values[10:]
        self.mean = sum(self.values) / len(self.values)
        self.deviation = (sum((item - self.mean) ** 2 for item in self.values) / len(self.values)) ** 0.5

    def is_anomalous(self, value, threshold):
        if self.mean and self.deviation:
            return abs(value - self.mean) / self.deviation > threshold
        return False


def build_recent_anomalies(bids):
    def detect_anomaly(bid, state=tg.ValueState()):
        recent = state.value() or RecentValues()
        is_anomalous = recent.is_anomalous(bid.price, 2.0)
        recent.push_value(bid.price)
        state.update(recent)
        return bid.bidder, bid.price, is_anomalous

    return bids.filter(lambda bid: bid.price is not None).key_by("bidder").map(detect_anomaly).filter(lambda r: r[2])


def build_price_candles(bids):
    def add_trade(candle, trade):
        price, volume = trade.price, candle["volume"] + (trade.bidder or 0)
        if candle["open"] is None:
            return {"open": price, "high": price, "low": price, "close": price, "volume": volume}
        high, low = max(candle["high"], price), min(candle["low"], price)
        return {**candle, "high": high, "low": low, "close": price, "volume": volume}

    windows = bids.filter(lambda bid: bid.price is not None).key_by("channel").window(tg.Tumbling("5s"))
    return windows.fold({"open": None, "high": None, "low": None, "close": None, "volume": 0}, add_trade)


def build_token_counts(bids):
    def split_tokens(bid):
        for token in (bid.channel or "").lower().replace("-", "/").split("/"):
            if token:
                yield token, 1

    return bids.flat_map(split_tokens).key_by(0).window(tg.Tumbling("10s")).reduce(lambda a, b: (a[0], a[1] + b[1]))


def build_row_enrichment(bids):
    def enrich_row(bid):
        row = dict(bid)
        row["usd"] = round((row["price"] or 0.0) * RATES.get(row["channel"], 1.0), 2)
        row["hour"] = datetime.fromtimestamp(row["ts"] / 1000, tz=UTC).hour
        row["label"] = f"{row['channel']}:{row['bidder']:05d}"
        return row

    return bids.map(enrich_row).filter(lambda row: row["usd"] > 100_000)


class RunningDeviation(tg.AggregateFunction):
    def create_accumulator(self):
        return [0, 0.0, 0.0]

    def add(self, bid, moments):
        if bid.price is None or math.isnan(bid.price):
            return moments
        moments[0] += 1
        delta = bid.price - moments[1]
        moments[1] += delta / moments[0]
        moments[2] += delta * (bid.price - moments[1])
        return moments

    def merge(self, first, second):
        if not (count := first[0] + second[0]):
            return first
        delta = second[1] - first[1]
        squares = first[2] + second[2] + delta * delta * first[0] * second[0] / count
        return [count, first[1] + delta * second[0] / count, squares]

    def get_result(self, moments):
        return moments[0], moments[1], math.sqrt(moments[2] / moments[0]) if moments[0] else None


def build_sliding_deviation(bids):
    return bids.key_by("channel").window(tg.Sliding("10s", every="5s")).aggregate(RunningDeviation())


def build_unit_prices(bids):
    def validate_order(bid, ctx):
        try:
            unit_price = bid.price / bid.bidder
        except TypeError, ZeroDivisionError:
            ctx.output(INVALID, (bid.auction, "no quantity"))
            return
        if unit_price < 0:
            ctx.output(INVALID, (bid.auction, "negative"))
        else:
            yield bid.auction, f"{unit_price:.2f}"

    valid = bids.process(validate_order)
    return valid.union(valid.get_side_output(INVALID))


def build_status_changes(bids):
    def detect_change(bid, last=tg.ValueState(), cents=tg.ValueState(0)):
        cents.update(cents.value() + (bid.price or 0) * 1999)
        previous = last.value()
        last.update(bid.channel)
        if previous is not None and previous != bid.channel:
            yield {"user": bid.bidder, "from": previous, "to": bid.channel, "cents": cents.value()}

    return bids.key_by("bidder").flat_map(detect_change)


def build_visit_sessions(bids):
    def merge_visits(a, b):
        start, end = min(a.start, b.start), max(a.end, b.end)
        return a._replace(start=start, end=end, pages=a.pages + b.pages, spent=a.spent + b.spent)

    visits = bids.map(lambda bid: Visit(bid.bidder, bid.ts, bid.ts, 1, bid.price if bid.channel == "ch-0" else 0))
    return visits.key_by(lambda visit: visit.user).window(tg.Session("5s")).reduce(merge_visits)


CASES = {name.removeprefix("build_"): value for name, value in globals().items() if name.startswith("build_")}

if __name__ == "__main__":
    job = tg.Job(sys.argv[1], parallelism=2, checkpoint_every="1s")
    source = tg.CsvSource(f"{sys.argv[2]}/*.csv")
    CASES[sys.argv[1]](job.read(source, time="ts", max_delay="2s")).write(tg.CsvSink(sys.argv[3]))
    job.run()
