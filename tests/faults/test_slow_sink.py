"""Back-pressure on real processes."""

import sys

import pytest

from support.cluster import run_in_background, wait_for_job, write_script

SCRIPT = """
    import time
    import tidegate as tg

    class UnboundedSource(tg.Source, tg.Reader):
        bounded = False

        def open(self, split, position, context):
            self.offset = position or 0
            return self

        def read(self, limit):
            self.offset += limit
            return tg.Chunk(list(range(self.offset - limit, self.offset)))

        def position(self):
            return self.offset

    class SlowSink(tg.Sink, tg.Writer):
        def open(self, context):
            return self

        def write(self, records):
            time.sleep(0.01 * len(records))

    job = tg.Job("slow", parallelism=2, checkpoint_every="200ms")
    job.read(UnboundedSource()){route}.write(SlowSink())
    job.run()
"""


@pytest.mark.parametrize("route", ["", ".key_by(lambda n: n).map(lambda n: n)"], ids=["chained", "keyed"])
def test_slow_sink_back_pressures_unbounded_source_and_checkpoints_complete(tmp_path, route):
    in_flight = []

    def sample_in_flight(job):
        in_flight.append(job.records_read - job.records_written)
        return job.records_written >= 400 and (job.last_checkpoint or 0) >= 3

    with run_in_background([sys.executable, write_script(tmp_path / "slow.py", SCRIPT.format(route=route))]):
        job = wait_for_job("slow", sample_in_flight)

    assert max(in_flight) <= 1000
    assert not job.restarts
    assert not any(checkpoint.failure for checkpoint in job.checkpoints)
