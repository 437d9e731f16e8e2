"""Flights and minutes of delay for each airport and hour, replayed from a file as a live stream.

Usage: python flights.py [OUT_DIR]
"""

import sys
from pathlib import Path

import tidegate as tg

job = tg.Job("flights", parallelism=2, checkpoint_every="1s")
flights = job.read(
    tg.CsvSource(Path(__file__).parent / "nyc_flights.csv"),
    time="time_hour",  # The scheduled hour. Rows are sorted by actual departure, so they are out of order.
    max_delay="15h",
    rate=4000,
)
(
    flights.key_by("origin")
    .window(tg.Tumbling("1h"))
    .aggregate(flights=tg.Count(), delay=tg.Sum("dep_delay"))
    .name("hourly")
    .write(tg.CsvSink(sys.argv[1] if len(sys.argv) > 1 else "out/flights"))
)
job.run()
