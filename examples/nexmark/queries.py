"""Queries 0 to 5, 7, 8, 11 and 12 of the Nexmark benchmark, over the files that generate.py writes.

Usage: python queries.py QUERY DATA_DIR OUT_DIR, where QUERY is q0, q1 and so on.
"""

import sys

import tidegate as tg

TEN_SECONDS = tg.Tumbling("10s")


def build_q0(read):
    """Pass through."""
    return read("bid")


def build_q1(read):
    """Currency conversion: dollars to euros."""
    return read("bid").with_columns(price=tg.col("price") * 908 // 1000)


def build_q2(read):
    """Selection: the bids on some auctions."""
    return read("bid").filter(tg.col("auction") % 123 == 0).select("auction", "price")


class SellersAndAuctions(tg.CoProcessFunction):
    """Joins without a window: an auction is buffered until its seller arrives."""

    seller = tg.ValueState()
    pending_auctions = tg.ListState()

    def process_element1(self, person, ctx):
        self.seller.update(seller := (person.name, person.city, person.state))
        results = [(*seller, auction) for auction in self.pending_auctions]
        self.pending_auctions.clear()
        return results

    def process_element2(self, auction, ctx):
        if seller := self.seller.value():
            yield (*seller, auction.id)
        else:
            self.pending_auctions.add(auction.id)


def build_q3(read):
    """Local item suggestion: who in three states sells in one category."""
    people = read("person").filter(tg.col("state").is_in(["OR", "ID", "CA"]))
    auctions = read("auction").filter(tg.col("category") == 10)
    return people.connect(auctions).key_by("id", "seller").process(SellersAndAuctions())


class WinningBid(tg.CoProcessFunction):
    """Emits an auction's category and highest price when it expires."""

    auction = tg.ValueState()
    highest = tg.ReducingState(max)
    early_bids = tg.MapState()  # Timestamp -> highest price, for bids that arrived before their auction.

    def process_element1(self, auction, ctx):
        self.auction.update(auction)
        ctx.register_event_time_timer(auction.expires)
        for ts, price in self.early_bids.items():
            if auction.ts <= ts <= auction.expires:
                self.highest.add(price)
        self.early_bids.clear()

    def process_element2(self, bid, ctx):
        if (auction := self.auction.value()) is None:
            self.early_bids.put(bid.ts, max(bid.price, self.early_bids.get(bid.ts, 0)))
            ctx.register_event_time_timer(bid.ts)  # An auction that arrives after this timer started after the bid.
        elif auction.ts <= bid.ts <= auction.expires:
            self.highest.add(bid.price)

    def on_timer(self, time, ctx):
        self.early_bids.remove(time)
        if (auction := self.auction.value()) and time == auction.expires:
            if self.highest.get() is not None:
                yield {"category": auction.category, "price": self.highest.get()}
            self.auction.clear()
            self.highest.clear()


def update_running_average(closed, totals=tg.ValueState((0, 0))):
    count, total = totals.value()
    count, total = count + closed.count, total + closed.total
    totals.update((count, total))
    return closed.category, closed.window_end, total // count


def build_q4(read):
    """Average price for a category: of all auctions that have closed, every ten seconds."""
    winners = read("auction").connect(read("bid")).key_by("id", "auction").process(WinningBid())
    closed = winners.key_by("category").window(TEN_SECONDS).aggregate(count=tg.Count(), total=tg.Sum("price"))
    return closed.key_by("category").map(update_running_average)


def build_q5(read):
    """Hot items: every two seconds, the auction with the most bids in the last ten."""
    counts = read("bid").key_by("auction").window(tg.Sliding("10s", every="2s")).aggregate(count=tg.Count())
    return counts.select("auction", "window_end", "count").window_all(tg.Tumbling("2s")).top(1, by="count")


def build_q7(read):
    """Highest bid: of each ten seconds."""
    return read("bid").window_all(TEN_SECONDS).top(1, by="price")


def build_q8(read):
    """Monitor new users: those who open an auction in the ten seconds in which they joined."""

    def find_sellers(people, auctions):
        return [(person.id, person.name, person.ts // 10_000 * 10_000) for person in people if auctions]

    return (
        read("person").co_group(read("auction")).where("id").equal_to("seller").window(TEN_SECONDS).apply(find_sellers)
    )


def build_q11(read):
    """User sessions: the number of bids in each."""
    return read("bid").key_by("bidder").window(tg.Session("10s")).aggregate(count=tg.Count())


def build_q12(read):
    """Processing-time windows: each user's bid count per ten seconds of processing time."""
    return read("bid").key_by("bidder").window(tg.Tumbling("10s", clock="processing")).aggregate(count=tg.Count())


QUERIES = {
    query.__name__.removeprefix("build_"): query
    for query in (build_q0, build_q1, build_q2, build_q3, build_q4, build_q5, build_q7, build_q8, build_q11, build_q12)
}


def create_reader(job, directory):
    """Return a function that reads one event type from `directory`."""
    return lambda event_type: job.read(tg.CsvSource(f"{directory}/{event_type}/*.csv"), time="ts", max_delay="1s")


if __name__ == "__main__":
    name, data_dir, out_dir = sys.argv[1:]
    job = tg.Job(f"nexmark-{name}", parallelism=2)
    QUERIES[name](create_reader(job, data_dir)).write(tg.CsvSink(out_dir))
    job.run()
