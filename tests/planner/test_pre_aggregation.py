import tidegate as tg
from support.plans import BIDS, assert_plan, assert_rule_does_not_apply, build_plan, read_bids
from tidegate.connectors.memory import ListSource
from tidegate.planner.rules.pre_aggregation import insert_pre_aggregation


def test_each_window_gets_a_pre_aggregate_before_its_shuffle():
    keyed = read_bids(job := tg.Job(), max_delay="0s").key_by("auction")
    keyed.window(tg.Tumbling("1s")).aggregate(total=tg.Sum("price")).name("totals").print()
    keyed.window(tg.Session("1s")).aggregate(count=tg.Count()).name("sessions").print()
    before = """
        bids: Scan()
        time of bids: AssignTime(ts, max_delay=0s)
        key_by auction: KeyBy(auction)
        totals: WindowAggregate(Tumbling(1s), total=Sum(price)) <- hash('key_by auction')
        print: Print()
        sessions: WindowAggregate(Session(1s), count=Count()) <- hash('key_by auction')
        print #2: Print()
    """
    after = """
        bids: Scan()
        time of bids: AssignTime(ts, max_delay=0s)
        key_by auction: KeyBy(auction)
        pre-aggregate: PreAggregate(Tumbling(1s), total=Sum(price))
        totals: WindowAggregate(Tumbling(1s), total=Sum(price)) <- hash('pre-aggregate')
        print: Print()
        pre-aggregate #2: PreAggregate(Session(1s), count=Count()) <- 'key_by auction'
        sessions: WindowAggregate(Session(1s), count=Count()) <- hash('pre-aggregate #2')
        print #2: Print()
    """
    plan = build_plan(job)

    assert_plan(insert_pre_aggregation(plan), after)
    assert_plan(plan, before)


def test_window_with_a_custom_trigger_is_not_pre_aggregated():
    windows = read_bids(job := tg.Job(), max_delay="0s").key_by("auction").window(tg.Tumbling("1s"))
    windows.trigger(tg.CountTrigger(2)).aggregate(count=tg.Count()).print()

    assert_rule_does_not_apply(insert_pre_aggregation, job)


def test_unbounded_source_is_pre_aggregated():
    job, source = tg.Job(), ListSource(BIDS)
    source.bounded = False
    bids = job.read(source, time="ts", max_delay="0s")
    bids.key_by("auction").window(tg.Tumbling("1s")).aggregate(count=tg.Count()).print()

    assert "pre-aggregate" in [node.default_name for node in insert_pre_aggregation(build_plan(job)).nodes]
