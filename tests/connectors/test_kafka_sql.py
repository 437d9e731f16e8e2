"""SQL scripts whose Kafka tables have message keys."""

import json
from uuid import uuid4

import pytest

import tidegate as tg
from support.kafka import read_topic
from tidegate.api.sql.script import build_script_job

KEYS = {
    "upsert-kafka": (", PRIMARY KEY (hour_start, shop) NOT ENFORCED", ""),
    "kafka": ("", ", 'key.fields' = 'hour_start;shop'"),
}


def run_statement(kafka, topic, columns, options, statement):
    script = f"""CREATE TABLE t ({columns}) WITH ({options}, 'topic' = '{topic}', 'key.format' = 'json',
        'value.format' = 'json', 'properties.bootstrap.servers' = '{kafka.servers}',
        'scan.bounded.mode' = 'latest-offset', 'sink.delivery-guarantee' = 'at-least-once'); {statement}"""
    build_script_job(script, uuid4().hex).run(inline=True)


@pytest.mark.parametrize("connector", KEYS)
def test_key_columns_that_the_value_excludes_round_trip(kafka, topic, connector, capsys):
    constraint, key_option = KEYS[connector]
    columns = f"hour_start TIMESTAMP(3), shop INT, total INT{constraint}"
    table = kafka, topic, columns, f"'connector' = '{connector}', 'value.fields-include' = 'EXCEPT_KEY'{key_option}"

    run_statement(*table, "INSERT INTO t VALUES (TIMESTAMP '2026-03-04 10:00:00', 7, 5)")
    run_statement(*table, "SELECT EXTRACT(HOUR FROM hour_start) AS h, shop, total FROM t")

    assert [json.loads(message.value()) for message in read_topic(kafka.servers, topic)] == [{"total": 5}]
    assert capsys.readouterr().out.startswith("h=10, shop=7, total=5")


def test_tombstone_without_event_time_is_not_skipped(kafka, topic):
    kafka.send_messages(topic, ['{"id": 1, "ts": "2026-03-04 10:00:00"}', None], key='{"id": 1}')
    columns = "id INT PRIMARY KEY NOT ENFORCED, ts TIMESTAMP(3), WATERMARK FOR ts AS ts"

    with pytest.raises(tg.JobFailed, match=r"offset 1 \(a tombstone.*time field"):
        run_statement(kafka, topic, columns, "'connector' = 'upsert-kafka'", "SELECT * FROM t")
