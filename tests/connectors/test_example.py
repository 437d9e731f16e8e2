import json
import os
import signal
import sys
from collections import Counter
from datetime import UTC, datetime, timedelta

from support.cluster import ROOT, run_in_background, wait_for_job, wait_until

EXAMPLE = ROOT / "examples/kafka_to_postgres.py"
NOON = datetime(2026, 3, 4, 12, tzinfo=UTC)


def test_kafka_to_postgres_recovers_from_killed_worker_and_database_restart(kafka, topic, postgres):
    postgres.execute_sql(EXAMPLE.read_text().split("'")[1])
    counts, revenue = Counter(), Counter()

    def send_bids(first, last):
        """Send one bid per second, at offsets `range(first, last)` from NOON."""
        for second in range(first, last):
            bid = {"auction": second % 7, "price": second, "ts": (NOON + timedelta(seconds=second)).isoformat()}
            kafka.send_messages(topic, [json.dumps(bid)], partition=second % 4)
            key = bid["auction"], NOON + timedelta(minutes=second // 60)
            counts[key] += 1
            revenue[key] += second

    def assert_revenue_rows(minutes):
        query = "SELECT auction, window_start, bids, revenue FROM revenue"
        rows = wait_until(lambda: len(rows := postgres.execute_sql(query)) >= 7 * minutes and rows, "the rows")
        ended = (key for key in counts if key[1] < NOON + timedelta(minutes=minutes))
        assert sorted(rows) == sorted((*key, counts[key], revenue[key]) for key in ended)

    send_bids(0, 90)
    environment = os.environ | {"KAFKA_SERVERS": kafka.servers, "DATABASE_URL": postgres.url}
    with run_in_background([sys.executable, EXAMPLE, topic], env=environment):
        assert_revenue_rows(minutes=1)

        os.kill(wait_for_job("revenue", lambda job: job.workers).workers[0].pid, signal.SIGKILL)
        send_bids(90, 150)
        assert_revenue_rows(minutes=2)

        postgres.stop_immediately()
        send_bids(150, 210)
        wait_for_job("revenue", lambda job: any("PostgreSQL" in failure.message for failure in job.failures))
        postgres.start()
        assert_revenue_rows(minutes=3)
