"""The job behind `stored/live_job/`: watched files and a socket. Later releases must restore it unchanged."""

import json
import os

import tidegate as tg

if __name__ == "__main__":
    job = tg.Job("live_job", checkpoint_every="100ms")
    watched = job.read(tg.JsonSource("input/watched/log.jsonl*", watch=True)).map(lambda row: f"watched {row.id}")
    table = job.read(tg.CsvSource("input/watched/*.csv", watch=True)).map(lambda row: str(tuple(row)))
    lines = job.read(tg.SocketSource("127.0.0.1", int(os.environ["SOCKET_PORT"]))).name("socket")
    counts = watched.union(table, lines).map(lambda line: (line, 1)).key_by(0).sum(1).name("counts")
    counts.map(json.dumps).write(tg.TextSink("output/results", roll_every="0s"))
    job.run()
