"""Sums the counts of each word, five lines at a time.

nc -l 9999                     # Then type lines such as: apple,3
python examples/words_by_count.py [PORT]
"""

import sys

import tidegate as tg

port = int(sys.argv[1]) if len(sys.argv) > 1 else 9999


def parse_line(line):
    word, count = line.split(",")
    return word.strip(), int(count)


job = tg.Job("words_by_count")
lines = job.read(tg.SocketSource("localhost", port)).filter(str.strip)
lines.map(parse_line).key_by(0).count_window(5).sum(1).print()
job.run()
