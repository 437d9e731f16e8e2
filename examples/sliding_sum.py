"""Every five seconds, sums the numbers received in the last ten seconds.

nc -l 9999                     # Then type one number on each line.
python examples/sliding_sum.py [PORT]
"""

import sys

import tidegate as tg

port = int(sys.argv[1]) if len(sys.argv) > 1 else 9999

job = tg.Job("sliding_sum")
lines = job.read(tg.SocketSource("localhost", port)).filter(str.strip)
lines.map(int).window_all(tg.Sliding("10s", every="5s", clock="processing")).sum().print()
job.run()
