"""Sums the numbers from a socket in five-second processing-time windows.

nc -l 9999                     # Then type one number on each line.
python examples/sum_by_time.py [PORT]
"""

import sys

import tidegate as tg

port = int(sys.argv[1]) if len(sys.argv) > 1 else 9999

job = tg.Job("sum_by_time")
lines = job.read(tg.SocketSource("localhost", port)).filter(str.strip)
lines.map(int).window_all(tg.Tumbling("5s", clock="processing")).sum().print()
job.run()
