"""Revenue per auction and minute, exactly once from Kafka to Kafka. It starts its own broker, with Java and Maven."""

import json

from confluent_kafka import Producer
from local_kafka import LocalKafka

import tidegate as tg

BIDS = [(1, 50, "10:00:05"), (2, 40, "10:00:20"), (1, 80, "10:01:01"), (1, 70, "10:00:59")]

with LocalKafka() as kafka:
    kafka.create_topic("bids", partition_count=2)
    kafka.create_topic("revenue")
    with Producer({"bootstrap.servers": kafka.servers}) as producer:
        for auction, price, time in BIDS:
            bid = {"auction": auction, "price": price, "ts": f"2026-03-04T{time}Z"}
            producer.produce("bids", json.dumps(bid), str(auction))

    job = tg.Job("kafka-revenue")
    (
        # Without end=, the job keeps waiting for new bids.
        job.read(tg.KafkaSource("bids", servers=kafka.servers, end="latest"), time="ts", max_delay="5s")
        .key_by("auction")
        .window(tg.Tumbling("1m"))
        .aggregate(revenue=tg.Sum("price"))
        .write(tg.KafkaSink("revenue", servers=kafka.servers, key="auction", timestamp="window_end"))
    )
    job.run(fresh=True)

    rows = tg.Job("kafka-results").read(tg.KafkaSource("revenue", servers=kafka.servers, end="latest")).collect()
    for row in sorted(rows, key=lambda row: (row.window_start, row.auction)):
        print(f"{row.window_start[11:16]} auction {row.auction}: {row.revenue}")
