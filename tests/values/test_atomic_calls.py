"""A record that goes to dead letters leaves no state change, timer or output behind."""

import pytest

import tidegate as tg
from tidegate.testing import Harness

AUDIT = tg.SideOutput("audit")


class ChangeEverything(tg.ProcessFunction):
    total, seen = tg.ValueState(0, ttl="1h"), tg.ValueState(set())
    history, lists = tg.ListState(ttl="1h"), tg.MapState()

    def process_element(self, number, ctx):
        self.total.update(self.total.value() + number)
        (seen := self.seen.value()).add(number)
        self.seen.update(seen)
        self.history.add(number)
        if number % 50 not in self.lists:
            self.lists.put(number % 50, [])
        self.lists.get(number % 50).append(number)
        ctx.delete_processing_time_timer(1000)
        ctx.register_processing_time_timer(2000 if number < 0 else 1000)
        ctx.output(AUDIT, number)
        yield number
        if number < 0:
            raise ValueError(number)

    def on_timer(self, time, ctx):
        yield time, self.total.value(), self.seen.value(), self.history.get(), self.lists.items()


def run_numbers(numbers, restarts):
    with Harness(on_error="dead_letters") as harness:
        source = harness.input()
        stream = source.key_by(lambda number: number == -999).process(ChangeEverything())
        outputs = harness.output(stream), harness.output(stream.get_side_output(AUDIT))
        source.send(*numbers)
        if restarts:
            harness.restart()
        harness.advance("2h")
        return [output.take() for output in outputs]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("count", [2, 200])
def test_results_equal_those_without_the_failing_records(count, restarts):
    numbers = [-999, *(signed for number in range(1, count) for signed in (number, -number))]
    assert run_numbers(numbers, restarts) == run_numbers(range(1, count), restarts)


def test_a_generator_that_fails_after_its_output_has_left_fails_the_job():
    def generate_results(count, ctx):
        yield from range(count)
        raise ValueError

    def run_job(counts):
        job = tg.Job(on_error="dead_letters", batch_size=100)
        return job.read(counts).key_by(abs).process(generate_results).collect(inline=True)

    assert run_job([5000] * 3) == []
    with pytest.raises(tg.JobFailed, match="already left the step"):
        run_job([10_000])


def test_a_returned_model_is_not_iterated():
    pydantic = pytest.importorskip("pydantic")

    class Alert(pydantic.BaseModel):
        card: str

    stream = tg.Job().read(["a"]).key_by(str).process(lambda card, ctx: Alert(card=card))
    with pytest.raises(tg.JobFailed, match="Yield each record"):
        stream.collect(inline=True)


def test_interval_join_pairs_share_no_record_and_skip_null_keys():
    def append_time(left, right, ctx):
        left["times"].append(right["time"])
        yield left["times"]

    job = tg.Job()
    left = job.read([{"key": key, "time": 1, "times": []} for key in ("a", None)], time="time").key_by("key")
    right = job.read([{"key": key, "time": time} for key in ("a", None) for time in (2, 3)], time="time").key_by("key")
    assert sorted(left.interval_join(right).between("0s", "1s").process(append_time).collect(inline=True)) == [[2], [3]]
