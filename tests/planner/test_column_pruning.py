import pytest

import tidegate as tg
from support.plans import assert_plan, assert_rule_does_not_apply, build_plan, read_bids
from tidegate.planner.rules.column_pruning import prune_columns


def test_scan_reads_the_columns_that_any_branch_needs():
    bids = read_bids(job := tg.Job(), max_delay="0s")
    bids.select("price").print()
    bids.key_by("auction").window(tg.Tumbling("1s")).aggregate(count=tg.Count()).print()
    before = """
        bids: Scan()
        time of bids: AssignTime(ts, max_delay=0s)
        select: Project(price)
        print: Print()
        key_by auction: KeyBy(auction) <- 'time of bids'
        window by auction: WindowAggregate(Tumbling(1s), count=Count()) <- hash('key_by auction')
        print #2: Print()
    """
    plan = build_plan(job)

    assert_plan(prune_columns(plan), before.replace("Scan()", "Scan(columns=[auction, price, ts])"))
    assert_plan(plan, before)


UNPRUNED_STREAMS = {
    "sink": lambda job: read_bids(job).filter("price"),
    "function": lambda job: read_bids(job).filter(lambda bid: True).select("price"),
    "time after a filter": lambda job: read_bids(job).filter("price").assign_time("ts").select("price"),
}


@pytest.mark.parametrize("reason", UNPRUNED_STREAMS)
def test_scan_is_not_pruned_if_a_step_needs_complete_records(reason):
    UNPRUNED_STREAMS[reason](job := tg.Job()).print()

    assert_rule_does_not_apply(prune_columns, job)


def test_scan_is_not_pruned_if_errors_become_dead_letters():
    read_bids(job := tg.Job(on_error="dead_letters")).select("price").print()

    assert_rule_does_not_apply(prune_columns, job)
