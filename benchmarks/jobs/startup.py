"""Prints sessions over eight records, to measure the minimum duration of a job."""

import tidegate as tg

bids = [(1, 1000), (2, 2000), (1, 5000), (1, 15000), (2, 20000), (2, 21000), (1, 40000), (3, 41000)]

job = tg.Job("startup", parallelism=2, checkpoint_every="1s")
(
    job.read([{"bidder": bidder, "ts": ts} for bidder, ts in bids], time="ts", max_delay="2s")
    .key_by("bidder")
    .window(tg.Session("10s"))
    .aggregate(count=tg.Count())
    .map(lambda session: f"{session.bidder},{session.window_start},{session.window_end},{session.count}")
    .print()
)
job.run()
