"""Emits an alert when a device has sent no heartbeat for a minute."""

import tidegate as tg

MINUTE = 60_000


class AlertOnSilence(tg.ProcessFunction):
    last_seen = tg.ValueState()

    def process_element(self, heartbeat, ctx):
        if self.last_seen.value() is not None:
            ctx.delete_event_time_timer(self.last_seen.value() + MINUTE)
        self.last_seen.update(ctx.timestamp)
        ctx.register_event_time_timer(ctx.timestamp + MINUTE)

    def on_timer(self, time, ctx):
        if not ctx.input_ended:  # At the end of the input, the timer of every device fires.
            yield f"{ctx.key} has been silent since second {self.last_seen.value() // 1000}"
        self.last_seen.clear()


heartbeats = [("pump", 0), ("fan", 10), ("fan", 50), ("pump", 45), ("fan", 100), ("fan", 150), ("pump", 160)]

job = tg.Job("silent_devices")
beats = job.read(heartbeats, time=1, time_unit="s", max_delay="10s")
beats.key_by(0).process(AlertOnSilence(), in_order=True).print()
job.run()
