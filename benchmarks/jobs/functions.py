"""Thirty jobs with Python functions, in the styles of Flink's, Bytewax's and Quix's examples.

Arguments: CASE DATA_DIR OUT_DIR. The bids also stand for payments, sensor readings, clicks and log lines.
"""

import math
import sys
from collections import namedtuple
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import tidegate as tg

CASES = {}
TEN_SECONDS = tg.Tumbling("10s")


def define_case(build_stream):
    CASES[build_stream.__name__.removeprefix("build_")] = build_stream
    return build_stream


# Transformations.

EXCHANGE_RATES = {f"ch-{n}": 0.5 + n / 80 for n in range(90)}
BLOCKED_BIDDERS = set(range(0, 100_000, 37))
REGIONS = ("emea", "apac", "amer", "latam")


@define_case
def build_currency_conversion(bids):
    def convert_price(bid):
        rate = EXCHANGE_RATES.get(bid.channel)
        return {"auction": bid.auction, "usd": None if rate is None else round(bid.price / 100 * rate, 2)}

    return bids.map(convert_price).filter(lambda row: row["usd"] is not None and row["usd"] > 5000)


@define_case
def build_block_list(bids):
    return bids.filter(lambda bid: bid.bidder in BLOCKED_BIDDERS or (bid.price > 900_000 and bid.channel != "ch-0"))


@define_case
def build_temperature_alerts(bids):
    def to_celsius(reading):
        return {"sensor": reading["bidder"], "celsius": (reading["price"] % 1200 / 10 - 32) * 5 / 9}

    def describe_alert(reading):
        return f"sensor {reading['sensor']} is at {reading['celsius']:.1f} °C"

    return bids.map(to_celsius).filter(lambda reading: reading["celsius"] > 47).map(describe_alert)


@dataclass(frozen=True)
class Order:
    customer: int
    amount: float
    tier: str = "standard"

    @property
    def total(self):
        return self.amount * (0.9 if self.tier == "gold" else 1.0) + (4.99 if self.amount < 50 else 0)


@define_case
def build_order_pricing(bids):
    def upgrade_tier(order):
        return replace(order, tier="gold") if order.customer % 7 == 0 else order

    orders = bids.map(lambda bid: Order(bid.bidder, bid.price / 100)).map(upgrade_tier)
    return orders.filter(lambda order: order.total > 8000)


@define_case
def build_status_classes(bids):
    def classify_request(request):
        match 200 + request.price % 7 * 50:
            case 200 | 250:
                return request.channel, "ok", 1
            case 400 | 450:
                return request.channel, "client error", 1
            case 500:
                return request.channel, "server error", 1
            case _:
                return request.channel, "other", 1

    return bids.map(classify_request).key_by(lambda row: (row[0], row[1])).window(tg.Tumbling("1m")).sum(2)


@define_case
def build_haversine(bids):
    def measure_distance(latitude, longitude, origin=(40.64, -73.78)):
        north, east = math.radians(latitude - origin[0]), math.radians(longitude - origin[1])
        scale = math.cos(math.radians(latitude)) * math.cos(math.radians(origin[0]))
        return 2 * 6371 * math.asin(math.sqrt(math.sin(north / 2) ** 2 + scale * math.sin(east / 2) ** 2))

    trips = bids.map(
        lambda ride: (ride.auction, measure_distance(40 + ride.price % 997 / 997, -74 + ride.bidder / 1e5))
    )
    return trips.filter(lambda trip: trip[1] < 3)


@define_case
def build_word_count(bids):
    def split_words(line):
        for word in f"Bid on {line.channel}".lower().split():
            yield word, 1

    return bids.flat_map(split_words).key_by(lambda pair: pair[0]).window(TEN_SECONDS).sum(1)


@define_case
def build_log_parsing(bids):
    def parse_line(line):
        method, path, size = line.split(" ")
        return {"method": method, "section": path.split("/")[1].upper(), "bytes": int(size)}

    lines = bids.map(lambda bid: f"GET /{bid.channel}/item {bid.price % 5000}")
    return lines.map(parse_line).filter(lambda entry: entry["section"].endswith("7") and entry["bytes"] > 4000)


@define_case
def build_hourly_labels(bids):
    def add_calendar_fields(click):
        time = datetime.fromtimestamp(click.ts / 1000, UTC) + timedelta(hours=click.bidder % 24)
        return {"period": "night" if time.hour < 6 else "day", "is_weekend": time.weekday() >= 5, "clicks": 1}

    return bids.map(add_calendar_fields).key_by("period", "is_weekend").window(TEN_SECONDS).sum("clicks")


@define_case
def build_ledger_entries(bids):
    def post_entries(payment):
        if payment.price < 500_000:
            return []
        fee = payment.price * 29 // 1000 + 30
        return [(f"user-{payment.bidder}", -payment.price), ("seller", payment.price - fee), ("platform", fee)]

    return bids.flat_map(post_entries)


@define_case
def build_checksum(bids):
    def is_luhn_valid(payment):
        number, total = payment.bidder * 1000 + payment.price % 1000, 0
        for position in range(8):
            number, digit = divmod(number, 10)
            if position % 2:
                digit = digit * 2 - 9 if digit > 4 else digit * 2
            total += digit
        return total % 10 == 0

    return bids.filter(is_luhn_valid).map(lambda payment: (payment.bidder, payment.price))


class RiskScorer:
    def __init__(self, threshold):
        self.threshold = threshold

    def open(self):
        self.weights = (0.8, -0.00002, 0.3)

    def __call__(self, payment):
        features = (math.log10(payment.price), payment.bidder, len(payment.channel))
        score = 1 / (1 + math.exp(5 - sum(weight * x for weight, x in zip(self.weights, features))))
        return [(payment.bidder, round(score, 3))] if score > self.threshold else []


@define_case
def build_risk_scores(bids):
    return bids.flat_map(RiskScorer(0.75))


EXPENSIVE = tg.SideOutput("expensive")


@define_case
def build_side_outputs(bids):
    def route_bid(bid, ctx):
        if bid.price > 800_000:
            ctx.output(EXPENSIVE, (bid.auction, bid.price, ctx.timestamp))
        elif bid.price < 105:
            yield bid.auction, 0, ctx.timestamp

    routed = bids.process(route_bid)
    return routed.union(routed.get_side_output(EXPENSIVE))


# Windows.


class AveragePrice(tg.AggregateFunction):
    def create_accumulator(self):
        return 0, 0

    def add(self, bid, accumulator):
        return accumulator[0] + bid.price, accumulator[1] + 1

    def get_result(self, accumulator):
        return accumulator[0] / accumulator[1]

    def merge(self, first, second):
        return first[0] + second[0], first[1] + second[1]


def attach_window(key, ctx, results):
    yield key, ctx.window.end, results[0]


@define_case
def build_window_average(bids):
    return bids.key_by(lambda bid: bid.auction).window(TEN_SECONDS).aggregate(AveragePrice(), attach_window)


@define_case
def build_sliding_average(bids):
    return bids.key_by("channel").window(tg.Sliding("30s", every="10s")).aggregate(AveragePrice(), attach_window)


@define_case
def build_session_average(bids):
    return bids.key_by("auction").window(tg.Session("5s")).aggregate(AveragePrice(), attach_window)


@define_case
def build_candles(bids):
    def update_candle(candle, trade):
        if candle["volume"] == 0:
            candle["low"] = trade.price
        candle["high"] = max(candle["high"], trade.price)
        candle["low"] = min(candle["low"], trade.price)
        candle["volume"] += 1
        return candle

    def format_candle(symbol, ctx, candles):
        yield {"symbol": symbol, "start": ctx.window.start, **candles[0]}

    empty_candle = {"high": 0, "low": None, "volume": 0}
    return bids.key_by("channel").window(TEN_SECONDS).fold(empty_candle, update_candle, format_candle)


@dataclass
class Moments:
    count: int = 0
    total: int = 0
    squares: int = 0


class StandardDeviation(tg.AggregateFunction):
    def create_accumulator(self):
        return Moments()

    def add(self, bid, moments):
        moments.count += 1
        moments.total += bid.price
        moments.squares += bid.price**2
        return moments

    def get_result(self, moments):
        mean = moments.total / moments.count
        return round(math.sqrt(max(moments.squares / moments.count - mean * mean, 0)), 1)


@define_case
def build_standard_deviation(bids):
    return bids.key_by(lambda bid: bid.bidder % 1000).window(TEN_SECONDS).aggregate(StandardDeviation(), attach_window)


@define_case
def build_histogram(bids):
    def add_to_bucket(buckets, request):
        buckets[min(len(str(request.price)) - 3, 3)] += 1
        return buckets

    windows = bids.key_by(lambda request: REGIONS[request.bidder % 4]).window(TEN_SECONDS)
    return windows.fold([0, 0, 0, 0], add_to_bucket, lambda region, ctx, results: [(region, *results[0])])


class Sale(NamedTuple):
    shop: str
    cents: int
    largest: int


@define_case
def build_window_reduce(bids):
    sales = bids.map(lambda bid: Sale(bid.channel.replace("ch", "shop"), bid.price, bid.price))
    windows = sales.key_by(lambda sale: sale.shop).window(TEN_SECONDS)
    return windows.reduce(lambda a, b: Sale(a.shop, a.cents + b.cents, max(a.largest, b.largest)))


@define_case
def build_built_in_after_map(bids):
    sales = bids.map(lambda bid: {"region": REGIONS[bid.bidder % 4], "net": bid.price * 100 // 119})
    return sales.key_by("region").window(TEN_SECONDS).aggregate(sales=tg.Count(), revenue=tg.Sum("net"))


@define_case
def build_count_window(bids):
    counts = bids.map(lambda bid: (bid.auction, 1)).key_by(0).count_window(50)
    return counts.reduce(lambda a, b: (a[0], a[1] + b[1]))


# Keyed state.

Visits = namedtuple("Visits", "user count")


@define_case
def build_running_count(bids):
    visits = bids.map(lambda click: Visits(click.bidder, 1)).key_by(lambda visit: visit.user)
    totals = visits.reduce(lambda a, b: a._replace(count=a.count + b.count))
    return totals.filter(lambda total: total.count % 100 == 0)


@define_case
def build_rolling_sum(bids):
    totals = bids.map(lambda bid: (bid.channel, 1)).key_by(0).sum(1)
    return totals.filter(lambda total: total[1] % 1000 == 0)


@define_case
def build_first_seen(bids):
    def is_new(click, seen=tg.ValueState(False)):
        was_seen = seen.value()
        seen.update(True)
        return not was_seen

    return bids.key_by("bidder").filter(is_new).map(lambda click: click.bidder)


@define_case
def build_moving_average(bids):
    def detect_spike(reading, history=tg.ValueState([])):
        recent = [*history.value(), reading.price][-5:]
        history.update(recent)
        return reading.auction, reading.price / (sum(recent) / len(recent))

    return bids.key_by("auction").map(detect_spike).filter(lambda spike: spike[1] > 4.9)


class AnomalyDetector(tg.ProcessFunction):
    statistics = tg.ValueState()

    def __init__(self, alpha):
        self.alpha = alpha

    def process_element(self, reading, ctx):
        value = math.log(reading.price)
        mean, variance = self.statistics.value() or (value, 4.0)
        deviation = value - mean
        if abs(deviation) > 2.5 * variance**0.5:
            yield {"sensor": ctx.key, "time": ctx.timestamp, "z": round(deviation / variance**0.5, 2)}
        self.statistics.update(
            (mean + self.alpha * deviation, (1 - self.alpha) * (variance + self.alpha * deviation**2))
        )


@define_case
def build_anomaly_detection(bids):
    return bids.key_by("auction").process(AnomalyDetector(0.05))


TRANSITIONS = {("idle", "small"): "probing", ("probing", "small"): "probing", ("probing", "large"): "alert"}


class StateMachine(tg.ProcessFunction):
    phase = tg.ValueState("idle")

    def process_element(self, payment, ctx):
        event = "small" if payment.price < 200 else "large" if payment.price > 500_000 else "normal"
        phase = TRANSITIONS.get((self.phase.value(), event), "idle")
        self.phase.update(phase)
        if phase == "alert":
            return [(payment.bidder, payment.price)]
        return None


@define_case
def build_state_machine(bids):
    return bids.key_by(lambda payment: payment.bidder).process(StateMachine())


class FraudDetector(tg.ProcessFunction):
    """A small payment, followed within a minute by a large one."""

    timer = tg.ValueState()

    def process_element(self, payment, ctx):
        if self.timer.value() is not None:
            if payment.price > 500_000:
                yield ctx.key, payment.price
            ctx.delete_event_time_timer(self.timer.value())
            self.timer.clear()
        if payment.price < 200:
            self.timer.update(ctx.timestamp + 60_000)
            ctx.register_event_time_timer(ctx.timestamp + 60_000)

    def on_timer(self, time, ctx):
        self.timer.clear()


@define_case
def build_fraud_detection(bids):
    return bids.key_by("bidder").process(FraudDetector())


@dataclass
class Activity:
    count: int
    last_time: int


class CountWithTimeout(tg.ProcessFunction):
    activity = tg.ValueState()

    def process_element(self, bid, ctx):
        activity = self.activity.value() or Activity(0, 0)
        activity.count += 1
        activity.last_time = max(activity.last_time, ctx.timestamp)
        self.activity.update(activity)
        ctx.register_event_time_timer(activity.last_time + 10_000)

    def on_timer(self, time, ctx):
        activity = self.activity.value()
        if activity and time == activity.last_time + 10_000:
            yield ctx.key, activity.count
            self.activity.clear()


@define_case
def build_inactivity_timeout(bids):
    return bids.key_by("auction").process(CountWithTimeout())


if __name__ == "__main__":
    case, data_directory, output_directory = sys.argv[1:]
    job = tg.Job(case, parallelism=2, checkpoint_every="1s")
    CASES[case](job.read(tg.CsvSource(f"{data_directory}/*.csv"), time="ts", max_delay="2s")).write(
        tg.CsvSink(output_directory)
    )
    job.run()
