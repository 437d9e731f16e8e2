"""Finds trips in vehicles' position reports. A trip ends after more than 15 minutes without a report."""

import polars as pl

import tidegate as tg

reports = pl.DataFrame(
    [
        ("van", "2026-03-04 08:00", 1200.0, 30),
        ("bus", "2026-03-04 08:02", 560.0, 42),
        ("van", "2026-03-04 08:20", 1216.5, 48),
        ("van", "2026-03-04 08:10", 1207.0, 61),  # Out of order: it merges the two adjacent sessions.
        ("bus", "2026-03-04 08:15", 569.0, 50),
        ("van", "2026-03-04 11:00", 1216.5, 12),
        ("van", "2026-03-04 11:09", 1220.5, 35),
    ],
    schema=["vehicle", "time", "odometer", "speed"],
    orient="row",
)

job = tg.Job("vehicle_trips")
(
    job.read(reports, time="time", max_delay="15m")
    .key_by("vehicle")
    .window(tg.Session("15m"))
    .aggregate(start_km=tg.First("odometer"), end_km=tg.Last("odometer"), top_speed=tg.Max("speed"))
    .select("vehicle", "top_speed", left="window_start", km=tg.col("end_km") - tg.col("start_km"))
    .print()
)
job.run()
