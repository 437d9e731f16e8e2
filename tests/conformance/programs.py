"""Builds the recorded cases as Tidegate jobs, using only the public API. cases/README.md defines the case format.

A result is a dict with the fields of an expected row.
"""

import operator

import polars as pl

import tidegate as tg

MAX_TIMESTAMP = 2**63 - 1
LATE = tg.SideOutput("late")
Result = tg.TriggerResult


def format_ms(number):
    return f"{number}ms"


def build_time_options(watermarks):
    if watermarks["type"] == "bounded":
        return {"time": 1, "time_unit": "ms", "max_delay": format_ms(watermarks["delay"])}
    generator = tg.Punctuated(lambda event, _: event[3] if len(event) > 3 else None)
    return {"time": 1, "time_unit": "ms", "watermarks": generator}


def read_events(job, stream, source=list):
    events = source([tuple(event) for event in stream["events"]])
    return job.read(events, **build_time_options(stream["watermarks"])).map(lambda event: event[:3])


def add_time_fields(results):
    """Add each result's timestamp, and the watermark that precedes it."""
    return results.process(lambda row, ctx: [{**row, "ts": ctx.timestamp, "after": ctx.current_watermark}])


def build_case(job, case, source=list):
    """Return one stream of the case's results. Those of the late output have the field `late`."""
    match case["kind"]:
        case "window":
            return build_window_stages(read_events(job, case, source), case["stages"])
        case "rolling":
            return add_time_fields(
                apply_reduction(read_events(job, case, source).key_by(0), case["function"], keyed=True)
            )
        case "process":
            program = {"inactivity": Inactivity, "timer_script": TimerScript}[case["program"]["type"]]
            return add_time_fields(read_events(job, case, source).key_by(0).process(program(case["program"])))
        case "join":
            return add_time_fields(
                build_join(read_events(job, case["left"]), read_events(job, case["right"]), case["join"])
            )
    raise ValueError(f"Unknown kind of case: {case['kind']}")


# Windows.


def build_window_stages(records, stages):
    stage, *remaining_stages = stages
    windowed = apply_window(records, stage)
    results = apply_window_function(windowed, stage["function"], stage["keyed"])
    if remaining_stages:
        key = (lambda row: row["key"]) if stage["keyed"] else (lambda row: "all")
        return build_window_stages(
            results.process(lambda row, ctx: [(key(row), ctx.timestamp, row["out"])]), remaining_stages
        )
    return add_time_fields(results).union(*build_late_streams(results.raw, stage))


def build_late_streams(results, stage):
    if not stage["late_output"]:
        return []
    late = results.get_side_output(LATE)
    return [late.process(lambda r, ctx: [{"late": True, "ts": ctx.timestamp, "out": [r[0], r[1], r[2]]}])]


def apply_window(records, stage):
    spec, keyed = stage["assigner"], records.key_by(0) if stage["keyed"] else None
    if spec["type"] == "count":
        windowed = (keyed.count_window if keyed else records.count_window_all)(spec["size"], spec.get("slide"))
    else:
        windowed = (keyed.window if keyed else records.window_all)(create_assigner(spec))
    if stage["trigger"]:
        windowed = windowed.trigger(create_trigger(stage["trigger"]))
    if stage["evictor"]:
        windowed = windowed.evictor(create_evictor(stage["evictor"]))
    windowed = windowed.allowed_lateness(format_ms(stage["allowed_lateness"]))
    return windowed.side_output_late_data(LATE) if stage["late_output"] else windowed.drop_late_data()


def create_assigner(spec):
    match spec["type"]:
        case "tumbling":
            return tg.Tumbling(format_ms(spec["size"]), offset=format_ms(spec["offset"]))
        case "sliding":
            return tg.Sliding(format_ms(spec["size"]), every=format_ms(spec["slide"]), offset=format_ms(spec["offset"]))
        case "session":
            return tg.Session(format_ms(spec["gap"]))
        case "dynamic_session":
            return tg.Session(lambda record: format_ms(spec["base"] + record[2] % spec["modulus"]))
        case "global":
            return tg.Global()


def compute_distance(first, second):
    return abs(first[2] - second[2])


def create_trigger(spec):
    match spec["type"]:
        case "event_time":
            return tg.EventTimeTrigger()
        case "count":
            return tg.CountTrigger(spec["n"])
        case "purging":
            return tg.PurgingTrigger(create_trigger(spec["of"]))
        case "delta":
            return tg.DeltaTrigger(spec["threshold"], compute_distance)
        case "continuous_event_time":
            return tg.ContinuousEventTimeTrigger(format_ms(spec["interval"]))
        case "value_coded":
            return ValueCodedTrigger(spec)
        case "count_or_timeout":
            return CountOrTimeoutTrigger(spec)


def create_evictor(spec):
    match spec["type"]:
        case "count":
            return tg.CountEvictor(spec["n"], after=spec["after"])
        case "time":
            return tg.TimeEvictor(format_ms(spec["size"]), after=spec["after"])
        case "delta":
            return tg.DeltaEvictor(spec["threshold"], compute_distance, after=spec["after"])


class ValueCodedTrigger(tg.Trigger):
    def __init__(self, spec):
        self.on_end = Result[spec["on_end"]]

    def on_element(self, record, timestamp, window, ctx):
        ctx.register_event_time_timer(window.last)
        return {1: Result.FIRE, 2: Result.PURGE, 3: Result.FIRE_AND_PURGE}.get(record[2] % 8, Result.CONTINUE)

    def on_event_time(self, time, window, ctx):
        return self.on_end if time == window.last else Result.CONTINUE

    def on_merge(self, window, ctx):
        ctx.register_event_time_timer(window.last)

    def clear(self, window, ctx):
        ctx.delete_event_time_timer(window.last)


class CountOrTimeoutTrigger(tg.Trigger):
    count = tg.ReducingState(operator.add)
    deadline = tg.ReducingState(min)

    def __init__(self, spec):
        self.spec = spec

    def on_element(self, record, timestamp, window, ctx):
        self.count.add(1)
        if self.deadline.get() is None:
            self.deadline.add(timestamp + self.spec["timeout"])
            ctx.register_event_time_timer(self.deadline.get())
        if self.count.get() < self.spec["n"]:
            return Result.CONTINUE
        self.clear(window, ctx)
        return Result[self.spec["on_count"]]

    def on_event_time(self, time, window, ctx):
        if time != self.deadline.get():
            return Result.CONTINUE
        self.clear(window, ctx)
        return Result[self.spec["on_timeout"]]

    def on_merge(self, window, ctx):
        if self.deadline.get() is not None:
            ctx.register_event_time_timer(self.deadline.get())

    def clear(self, window, ctx):
        if self.deadline.get() is not None:
            ctx.delete_event_time_timer(self.deadline.get())
        self.count.clear()
        self.deadline.clear()


REDUCERS = {
    "total": lambda a, b: (min(a[0], b[0]), max(a[1], b[1]), a[2] + b[2]),
    "hash": lambda a, b: (a[0], b[1], (a[2] * 31 + b[2]) % 10007),
}


class StatsAggregate(tg.AggregateFunction):
    """Includes the key in its result, because the output record has no other key field."""

    def __init__(self, op):
        self.op = op

    def create_accumulator(self):
        return {"key": None, "count": 0, "sum": 0, "min": None, "max": None}

    def add(self, record, accumulator):
        return self.merge(accumulator, {"key": record[0], "count": 1} | dict.fromkeys(("sum", "min", "max"), record[2]))

    def merge(self, first, second):
        for name, combine in {"key": min, "count": sum, "sum": sum, "min": min, "max": max}.items():
            first[name] = combine(value for value in (first[name], second[name]) if value is not None)
        return first

    def get_result(self, accumulator):
        return accumulator["key"], select_statistic(accumulator, self.op)


def select_statistic(stats, op):
    return [stats[name] for name in ("count", "sum", "min", "max")] if op == "stats" else stats[op]


def attach_raw_stream(raw, results):
    results.raw = raw  # The step that has the side outputs.
    return results


def apply_reduction(stream, spec, keyed):
    """Apply an aggregation that both keyed streams and windowed streams support."""
    if spec["type"] == "reduce":
        raw = stream.reduce(REDUCERS[spec["op"]])
    else:
        raw = getattr(stream, spec["type"])(2, **({"first": spec["first"]} if "first" in spec else {}))
    value_only = spec.get("value_only")
    return attach_raw_stream(raw, raw.map(lambda r: {"key": r[0] if keyed else None, "out": r[2] if value_only else r}))


def apply_window_function(windowed, spec, keyed):
    def make_row(key, window, out):
        return {"key": key, "window": None if window.last == MAX_TIMESTAMP else list(window), "out": out}

    def list_records(records):
        return sorted(records) if spec["sorted"] else records

    def get_watermark_field(ctx):
        return {"watermark": ctx.current_watermark} if keyed else {}

    def increment_count(state):
        state.update(state.value() + 1)
        return state.value()

    class FiringCounter:
        of_window = tg.ValueState(0, per="window") if spec.get("window_state") else None
        of_key = tg.ValueState(0) if spec.get("key_state") else None

        def __call__(self, key, ctx, records):
            counts = [state and increment_count(state) for state in (self.of_window, self.of_key)]
            yield make_row(key, ctx.window, [len(records), *counts]) | get_watermark_field(ctx)

    match spec["type"]:
        case "aggregate":
            raw = windowed.aggregate(StatsAggregate(spec["op"]))
            return attach_raw_stream(
                raw, raw.map(lambda result: {"key": result[0] if keyed else None, "out": result[1]})
            )
        case "aggregate_process":
            raw = windowed.aggregate(
                StatsAggregate(spec["op"]), lambda key, ctx, results: [make_row(key, ctx.window, results[0][1])]
            )
        case "reduce_process":
            raw = windowed.reduce(
                REDUCERS[spec["op"]], lambda key, ctx, results: [make_row(key, ctx.window, results[0])]
            )
        case "process_list":
            raw = windowed.process(
                lambda key, ctx, records: [make_row(key, ctx.window, list_records(records)) | get_watermark_field(ctx)]
            )
        case "apply_list":
            raw = windowed.apply(lambda key, window, records: [make_row(key, window, list_records(records))])
        case "process_state":
            raw = windowed.process(FiringCounter())
        case _:
            return apply_reduction(windowed, spec, keyed)
    return attach_raw_stream(raw, raw)


def build_columnar_case(job, case):
    """Build the case with built-in aggregates on a table. Return the window's stream and the result stream."""
    [stage] = case["stages"]
    schema = {"key": pl.String, "ts": pl.Int64, "value": pl.Int64, "watermark": pl.Int64}
    table = pl.DataFrame([[*event, None][:4] for event in case["events"]], schema, orient="row")
    windowed = apply_window(job.read(table, **build_time_options(case["watermarks"])), stage)
    raw = windowed.aggregate(count=tg.Count(), sum=tg.Sum("value"), min=tg.Min("value"), max=tg.Max("value"))
    op = stage["function"].get("op", stage["function"]["type"])

    def make_row(result):
        key = result[0] if stage["keyed"] else None
        return {"key": key, "window": [result.window_start, result.window_end], "out": select_statistic(result, op)}

    return raw, add_time_fields(raw.map(make_row)).union(*build_late_streams(raw, stage))


# Process functions.


class ProcessProgram(tg.ProcessFunction):
    total = tg.ValueState()

    def __init__(self, spec):
        self.spec = spec

    def make_row(self, kind, ctx):
        return {"key": ctx.key, "watermark": ctx.current_watermark, "out": [kind, self.total.value()]}

    def process_element(self, record, ctx):
        self.total.update((self.total.value() or 0) + record[2])
        self.after_element(record[2], ctx.timestamp, ctx)
        yield self.make_row("element", ctx)

    def on_timer(self, time, ctx):
        yield self.make_row("timer", ctx)
        self.after_timer(time, ctx)


class Inactivity(ProcessProgram):
    timer = tg.ValueState()

    def after_element(self, value, time, ctx):
        if self.timer.value() is not None:
            ctx.delete_event_time_timer(self.timer.value())
        self.timer.update(time + self.spec["timeout"])
        ctx.register_event_time_timer(self.timer.value())

    def after_timer(self, time, ctx):
        self.total.clear()
        self.timer.clear()


class TimerScript(ProcessProgram):
    def after_element(self, value, time, ctx):
        grid_time = (time // self.spec["grid"] + 1) * self.spec["grid"]
        timer_action = ctx.delete_event_time_timer if value % 4 == 2 else ctx.register_event_time_timer
        timer_action([time + self.spec["delay"], grid_time, grid_time, time - self.spec["delay"]][value % 4])

    def after_timer(self, time, ctx):
        if (self.total.value() or 0) % 2:
            self.total.update(self.total.value() + 1)
            ctx.register_event_time_timer(time + self.spec["rearm"])
        else:
            self.total.clear()


# Joins.


def build_join(left, right, spec):
    def make_pair(first, second):
        return {"key": first[0], "out": [first, second]}

    def emit_groups(left_records, right_records):
        yield {"key": (left_records or right_records)[0][0], "out": [sorted(left_records), sorted(right_records)]}

    if spec["type"] == "window_join":
        return left.join(right).where(0).equal_to(0).window(create_assigner(spec["assigner"])).apply(make_pair)
    if spec["type"] == "co_group":
        return left.co_group(right).where(0).equal_to(0).window(create_assigner(spec["assigner"])).apply(emit_groups)
    join = left.key_by(0).interval_join(right.key_by(0)).between(format_ms(spec["lower"]), format_ms(spec["upper"]))
    join = join if spec["lower_inclusive"] else join.lower_bound_exclusive()
    join = join if spec["upper_inclusive"] else join.upper_bound_exclusive()
    return join.process(lambda first, second, ctx: [make_pair(first, second)])
