"""librdkafka's mock cluster. It serves the Kafka protocol on a loopback port, so other processes can connect.

It creates a topic with 4 partitions on the first write, and retains about 5 MB per partition. It returns aborted
messages, does not fence producers, discards offsets sent in a transaction and has no offset lookup by timestamp.
"""

import time


class MockKafka:
    def __enter__(self):
        from confluent_kafka import Producer

        self._producer = Producer({"test.mock.num.brokers": 1, "log_level": 0, "enable.idempotence": True})
        [broker] = self._producer.list_topics(timeout=60).brokers.values()
        self.servers = f"{broker.host}:{broker.port}"
        return self

    def __exit__(self, *error):
        self._producer.close()

    def send_messages(self, topic, values, **options):
        for value in values:
            self._producer.produce(topic, value, **options)
        assert self._producer.flush(60) == 0


def read_topic(servers, topic):
    """Return every message of `topic` that is visible to a `read_committed` consumer."""
    from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition

    settings = {"group.id": "test", "enable.auto.commit": False, "enable.partition.eof": True, "fetch.wait.max.ms": 10}
    with Consumer({"bootstrap.servers": servers, **settings}) as consumer:
        pending_partitions = set(consumer.list_topics(topic, timeout=60).topics[topic].partitions)
        consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in pending_partitions])
        messages, deadline = [], time.monotonic() + 60
        while pending_partitions:
            assert time.monotonic() < deadline
            for message in consumer.consume(10_000, 0.01):
                if not message.error():
                    messages.append(message)
                elif message.error().code() == KafkaError._PARTITION_EOF:
                    pending_partitions.discard(message.partition())
        return messages
