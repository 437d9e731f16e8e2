import polars as pl
import pytest

import tidegate as tg
from support.plans import assert_plan, assert_rule_does_not_apply, build_plan, read_bids
from tidegate.connectors.memory import ListSource
from tidegate.planner.rules.filter_pushdown import push_down_filters

AUCTIONS = ListSource(pl.DataFrame({"auction": [7], "is_open": [True]}))
IS_EXPENSIVE = tg.col("price") > 100


def test_filters_pass_added_columns_in_order_and_stop_at_time_assignment():
    job = tg.Job()
    enriched = read_bids(job, max_delay="0s").with_columns(cost="price").lookup(AUCTIONS, on="auction")
    enriched.filter(tg.col("bidder").is_not_null()).filter("price").print()
    before = """
        bids: Scan()
        time of bids: AssignTime(ts, max_delay=0s)
        with_columns: Project(*, cost=price)
        lookup a DataFrame: LookupJoin(left, on=[auction])
        filter expression(bidder): Filter(col("bidder").is_not_null())
        filter price: Filter(price)
        print: Print()
    """
    after = """
        bids: Scan()
        time of bids: AssignTime(ts, max_delay=0s)
        filter expression(bidder): Filter(col("bidder").is_not_null())
        filter price: Filter(price)
        with_columns: Project(*, cost=price)
        lookup a DataFrame: LookupJoin(left, on=[auction])
        print: Print()
    """
    plan = build_plan(job)

    assert_plan(push_down_filters(plan), after)
    assert_plan(plan, before)


BLOCKED_FILTERS = {
    "reads a replaced column": lambda bids: bids.with_columns(price=tg.col("price") * 2).filter(IS_EXPENSIVE),
    "reads a table column": lambda bids: bids.lookup(AUCTIONS, on="auction").filter("is_open"),
    "can raise": lambda bids: bids.with_columns(cost="price").filter(tg.col("bidder").cast(int) > 0),
    "is a function": lambda bids: bids.with_columns(cost="price").filter(lambda bid: bid.price > 100),
    "would hide errors": lambda bids: bids.with_columns(id=tg.col("bidder").cast(int)).filter(IS_EXPENSIVE),
    "follows an inner lookup": lambda bids: bids.lookup(AUCTIONS, on="auction", how="inner").filter(IS_EXPENSIVE),
    "follows a function": lambda bids: bids.map_batches(lambda frame: frame).filter(IS_EXPENSIVE),
    "follows a shuffle": lambda bids: bids.with_columns(cost="price").rebalance().filter(IS_EXPENSIVE),
}


@pytest.mark.parametrize("reason", BLOCKED_FILTERS)
def test_filter_does_not_move(reason):
    BLOCKED_FILTERS[reason](read_bids(job := tg.Job())).print()

    assert_rule_does_not_apply(push_down_filters, job)


def test_filter_does_not_pass_a_step_with_another_consumer():
    enriched = read_bids(job := tg.Job()).with_columns(cost="price")
    enriched.filter(IS_EXPENSIVE).print()
    enriched.print()

    assert_rule_does_not_apply(push_down_filters, job)
