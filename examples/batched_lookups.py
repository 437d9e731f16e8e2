"""Looks up users in batches of three, with a timeout of one second for an incomplete batch."""

import operator

import tidegate as tg


class CountOrTimeout(tg.Trigger):
    count = tg.ReducingState(operator.add)
    deadline = tg.ValueState()

    def __init__(self, size, timeout_ms):
        self.size, self.timeout_ms = size, timeout_ms

    def on_element(self, record, timestamp, window, ctx):
        self.count.add(1)
        if self.deadline.value() is None:
            self.deadline.update(ctx.current_processing_time + self.timeout_ms)
            ctx.register_processing_time_timer(self.deadline.value())
        return self.fire_batch(ctx) if self.count.get() >= self.size else tg.TriggerResult.CONTINUE

    def on_processing_time(self, time, window, ctx):
        return self.fire_batch(ctx)

    def fire_batch(self, ctx):
        ctx.delete_processing_time_timer(self.deadline.value())
        self.deadline.clear()
        self.count.clear()
        return tg.TriggerResult.FIRE_AND_PURGE


class UserLookup:
    def open(self):
        self.names = dict(enumerate(["Ada", "Ben", "Cy", "Di", "Ed", "Flo", "Gus"]))  # Connect to a database here.

    def __call__(self, key, window, users):
        yield f"one query for {users}: {', '.join(self.names[user] for user in users)}"


job = tg.Job("batched_lookups")
job.read(list(range(7))).window_all(tg.Global()).trigger(CountOrTimeout(3, 1000)).apply(UserLookup()).print()
job.run()
