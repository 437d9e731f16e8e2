"""Stores N wide rows in a join, and then matches each of them once, in random order."""

import sys

import polars as pl

import tidegate as tg

row_count, payload_bytes = map(int, sys.argv[1:])
ids = pl.int_range(row_count, eager=True)
events = pl.DataFrame({"id": pl.concat([ids, ids.shuffle(1)])}).with_columns(is_probe=pl.row_index() >= row_count)

job = tg.Job("large_join", parallelism=2, batch_size=20_000)
stream = job.read(events)
payload = tg.lit("0" * (payload_bytes - 12)) + tg.col("id").cast(pl.String).str.zfill(12)
stored = stream.filter(~tg.col("is_probe")).select("id", payload=payload)
probes = stream.filter("is_probe").select("id")
is_intact = tg.col("payload").str.tail(12).cast(pl.Int64) == tg.col("id")
counts = stored.join(probes, on="id").aggregate(matches=tg.Count(), intact=tg.Count(where=is_intact))
counts.to_changelog().write(tg.CsvSink("result"))
job.run()
