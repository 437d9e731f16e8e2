"""Sums the counts of each word in five-second processing-time windows.

nc -l 9999                     # Then type lines such as: apple,3
python examples/words_by_time.py [PORT]
"""

import sys

import tidegate as tg

port = int(sys.argv[1]) if len(sys.argv) > 1 else 9999


def parse_line(line):
    word, count = line.split(",")
    return word.strip(), int(count)


job = tg.Job("words_by_time")
lines = job.read(tg.SocketSource("localhost", port)).filter(str.strip)
lines.map(parse_line).key_by(0).window(tg.Tumbling("5s", clock="processing")).sum(1).print()
job.run()
