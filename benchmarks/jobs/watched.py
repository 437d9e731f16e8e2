"""Prints and writes the `id` of each record in a watched directory. Usage: watched.py INPUT_DIR OUT_DIR"""

import sys

import tidegate as tg

input_directory, output_directory = sys.argv[1:]
job = tg.Job("watched", parallelism=2)
records = job.read(tg.CsvSource(input_directory, watch=True), time="ts", time_unit="ms", max_delay="1s")
ids = records.map(lambda record: record.id)
ids.print()
ids.write(tg.TextSink(output_directory, roll_every="1ms"))
job.run()
