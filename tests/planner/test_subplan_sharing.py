import pytest

import tidegate as tg
from support.plans import BIDS, assert_plan, assert_rule_does_not_apply, build_plan, read_bids
from tidegate.planner.rules.subplan_sharing import share_equal_subplans


def test_equal_stateless_steps_are_shared_and_steps_with_state_keep_their_names():
    bids = read_bids(job := tg.Job())
    for _ in range(2):
        bids.filter(tg.col("bidder").is_not_null()).key_by("auction").sum("price").print()
    before = """
        bids: Scan()
        filter expression(bidder): Filter(col("bidder").is_not_null())
        key_by auction: KeyBy(auction)
        sum(price) by auction: RollingAggregate(sum(price)) <- hash('key_by auction')
        print: Print()
        filter expression(bidder) #2: Filter(col("bidder").is_not_null()) <- 'bids'
        key_by auction #2: KeyBy(auction)
        sum(price) by auction #2: RollingAggregate(sum(price)) <- hash('key_by auction #2')
        print #2: Print()
    """
    after = """
        bids: Scan()
        filter expression(bidder): Filter(col("bidder").is_not_null())
        key_by auction: KeyBy(auction)
        sum(price) by auction: RollingAggregate(sum(price)) <- hash('key_by auction')
        print: Print()
        sum(price) by auction #2: RollingAggregate(sum(price)) <- hash('key_by auction')
        print #2: Print()
    """
    plan = build_plan(job)

    assert_plan(share_equal_subplans(plan), after)
    assert_plan(plan, before)


UNSHARED_PAIRS = {
    "different literals": lambda bids: [bids.filter(tg.col("price") > limit) for limit in (1, 2)],
    "different literal types": lambda bids: [bids.select(tg.col("price") * factor) for factor in (2, 2.0)],
    "different aliases": lambda bids: [bids.select(cost="price"), bids.select(amount="price")],
    "different methods": lambda bids: [bids.select(cost="price"), bids.with_columns(cost="price")],
    "explicit name": lambda bids: [bids.select("price"), bids.select("price").name("prices")],
    "can raise": lambda bids: [bids.select(tg.col("bidder").cast(int)) for _ in range(2)],
    "function": lambda bids: [bids.filter(bool) for _ in range(2)],
    "head of a chain": lambda bids: [bids.rebalance().select("price") for _ in range(2)],
    "source": lambda bids: [bids._job.read(BIDS) for _ in range(2)],
    "time assignment": lambda bids: [bids.assign_time("ts") for _ in range(2)],
}


@pytest.mark.parametrize("reason", UNSHARED_PAIRS)
def test_steps_are_not_shared(reason):
    for stream in UNSHARED_PAIRS[reason](read_bids(job := tg.Job())):
        stream.print()

    assert_rule_does_not_apply(share_equal_subplans, job)
