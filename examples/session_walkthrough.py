"""Session windows, step by step. With --trace, it prints each watermark advance and each timer that fires.

The gap is 3, and each record emits the watermark `timestamp - 1`. ("b", 5, 1) advances the watermark to 4, which
closes a's session [1, 4). So the next record, ("a", 1, 2), is late.
"""

import sys

import tidegate as tg

records = [("a", 1, 1), ("b", 1, 1), ("b", 3, 1), ("b", 5, 1), ("a", 1, 2), ("c", 6, 1), ("a", 10, 1), ("c", 11, 1)]
late = tg.SideOutput("late")

job = tg.Job("session_walkthrough", trace="--trace" in sys.argv, batch_size=1)
sessions = (
    job.read(records, time=1, time_unit="ms", watermarks=tg.Punctuated(lambda record, timestamp: timestamp - 1))
    .key_by(0)
    .window(tg.Session("3ms"))
    .side_output_late_data(late)
    .sum(2)
)
sessions.print()
sessions.get_side_output(late).print("late: ")
job.run()
