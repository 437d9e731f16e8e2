import json
import sys
from datetime import UTC, datetime

import pytest

import tidegate as tg
from support.cluster import run_in_background, write_script
from support.kafka import read_topic


def test_bounded_topic_is_windowed_by_message_timestamp_and_written_to_kafka(kafka, topic):
    for second in range(20):
        bid = {"user": {"id": second % 2}, "price": 1.5 if second == 19 else 1}
        kafka.send_messages(topic, [json.dumps(bid)], partition=second % 3, timestamp=1_700_000_000_000 + second * 1000)
    kafka.send_messages(topic, ["not JSON"], partition=0)

    job = tg.Job(parallelism=2, on_error="dead_letters", batch_size=2)
    bids = job.read(tg.KafkaSource(topic, servers=kafka.servers, end="latest"), time=tg.SourceTime())
    totals = bids.key_by("user.id").window(tg.Tumbling("10s")).aggregate(total=tg.Sum("price"))
    totals.write(tg.KafkaSink(f"{topic}-out", servers=kafka.servers))

    assert job.run(inline=True).rejected_records == 1
    written = [json.loads(message.value()) for message in read_topic(kafka.servers, f"{topic}-out")]
    assert sorted(row["total"] for row in written) == [5, 5, 5, 5.5]


@pytest.mark.parametrize(("start", "expected_count"), [("earliest", 3), ({0: 1}, 2)])
def test_rerun_is_refused_messages_that_it_has_written(kafka, topic, start, expected_count):
    def copy_topic(start):
        job = tg.Job("copy")
        source = tg.KafkaSource(topic, servers=kafka.servers, start=start, end="latest")
        job.read(source).write(tg.KafkaSink(f"{topic}-out", servers=kafka.servers))
        job.run(inline=True)

    kafka.send_messages(topic, ['{"id": 1}'] * 2, partition=0)
    copy_topic(start)
    kafka.send_messages(topic, ['{"id": 2}'], partition=0)

    with pytest.raises(tg.TidegateError, match=f"wrote the topic {topic} .* would write it again"):
        copy_topic(start)
    copy_topic({0: 2})
    assert len(read_topic(kafka.servers, f"{topic}-out")) == expected_count


def test_time_ranges_are_the_same_input_only_if_they_overlap():
    def create_source(start_day, end_day):
        start, end = datetime(2026, 1, start_day, tzinfo=UTC), datetime(2026, 1, end_day, tzinfo=UTC)
        return tg.KafkaSource("bids", servers="127.0.0.1:1", start=start, end=end)

    [earlier_input] = create_source(3, 5).list_inputs().items()
    overlaps = [create_source(*days).contains_input(*earlier_input) for days in [(1, 3), (2, 4), (4, 6), (5, 6)]]
    assert overlaps == [False, True, True, False]


def test_empty_partitions_do_not_stall_windows(kafka, topic, tmp_path):
    kafka.send_messages(topic, [json.dumps({"ts": ts}) for ts in (1000, 2000, 11_000)], partition=0)
    script = f"""
        import tidegate as tg

        job = tg.Job(parallelism=2)
        source = tg.KafkaSource({topic!r}, servers={kafka.servers!r})
        events = job.read(source, time="ts", time_unit="ms", max_delay="0s", idle_after="300ms")
        events.window_all(tg.Tumbling("10s")).aggregate(n=tg.Count()).map(lambda row: row.n).print()
        job.run()
    """
    with run_in_background([sys.executable, "-u", write_script(tmp_path / "job.py", script)]) as job:
        assert job.stdout.readline() == "2\n"


def test_empty_lookup_table_has_its_declared_columns(kafka, topic):
    kafka.send_messages(topic, ['{"sku": 1, "title": "tea"}', None], key="1")
    table = tg.KafkaSource(topic, servers=kafka.servers, end="latest", types={"sku": int, "title": str})

    [row] = tg.Job().read([{"sku": 1}]).lookup(table, on="sku").collect(inline=True)

    assert dict(row) == {"sku": 1, "title": None}
