"""Kills and freezes brokers and Tidegate's processes under a Kafka job: `python tests/kafka/soak.py FAULTS [SEED]`."""

import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))

from confluent_kafka import Producer

from faults.cluster_fixture import ClusterFixture
from faults.soak import generate_faults, send_signal, signal_random_process
from support.cluster import TIDEGATE, wait_until
from support.kafka import read_topic
from support.kafka_cluster import RealKafka

PARTITION_COUNT, KEY_COUNT, WINDOW_MS = 4, 23, 2000
RECORD_INTERVAL_MS = 10
BROKER_FAULT_INTERVAL = 8  # One fault in this many is a broker's.
SESSION_TIMEOUT_SECONDS = 3  # The controller fences a broker after this long.
RECOVERY_TIMEOUT_SECONDS = 400  # A frozen writer's open transaction can block consumers for 300 s.


class InputProducer(threading.Thread):
    """Sends consecutive ids. It retries indefinitely, and the brokers deduplicate its retries."""

    def __init__(self, servers):
        super().__init__(daemon=True)
        self.record_count, self.stop_event = 0, threading.Event()
        settings = {"enable.idempotence": True, "message.timeout.ms": 0, "log_level": 0}
        self.producer = Producer({"bootstrap.servers": servers, **settings})

    def run(self):
        while not self.stop_event.wait(RECORD_INTERVAL_MS / 1000):
            self.send_record()

    def send_record(self):
        index = self.record_count
        record = {"id": index, "key": index % KEY_COUNT, "at": index * RECORD_INTERVAL_MS}
        self.producer.produce("input", json.dumps(record), partition=index % PARTITION_COUNT)
        self.producer.poll(0)
        self.record_count += 1

    def finish_input(self):
        """End the input shortly after the start of a window, so that all earlier windows fire."""
        self.stop_event.set()
        self.join()
        while self.record_count % (WINDOW_MS // RECORD_INTERVAL_MS) != 3 * PARTITION_COUNT:
            self.send_record()
        assert self.producer.flush(RECOVERY_TIMEOUT_SECONDS) == 0


def inject_broker_fault(kafka, is_kill, rng):
    """Return when the broker is in sync again, because a cluster of three tolerates only one failure."""
    broker = rng.choice(kafka.brokers)
    broker.kill_process() if is_kill else broker.process.send_signal(signal.SIGSTOP)
    time.sleep(rng.choice([rng.uniform(0, 2), SESSION_TIMEOUT_SECONDS + rng.uniform(0, 3)]))
    broker.start() if is_kill else broker.process.send_signal(signal.SIGCONT)
    kafka.wait_until_healthy()


def wait_for_recovery(live_cluster):
    def has_new_checkpoint(before):
        return live_cluster.wait_for_checkpoint().last_checkpoint > before

    before = live_cluster.wait_for_checkpoint().last_checkpoint
    wait_until(lambda: has_new_checkpoint(before), "a checkpoint", RECOVERY_TIMEOUT_SECONDS)


def read_rows(kafka, topic, count):
    def read_if_complete():
        messages = read_topic(kafka.servers, topic)
        return messages if len(messages) >= count else time.sleep(1)

    return [
        json.loads(m.value()) for m in wait_until(read_if_complete, f"{count} in {topic}", RECOVERY_TIMEOUT_SECONDS)
    ]


def verify_output(kafka, record_count):
    rows = read_rows(kafka, "numbers", record_count)
    assert sorted(row["id"] for row in rows) == list(range(record_count))
    expected_numbers = [(index % KEY_COUNT, index // KEY_COUNT + 1) for index in range(record_count)]
    assert sorted((row["key"], row["number"]) for row in rows) == sorted(expected_numbers)

    fired_count = record_count - 3 * PARTITION_COUNT
    counts = Counter((i % KEY_COUNT, i * RECORD_INTERVAL_MS // WINDOW_MS * WINDOW_MS) for i in range(fired_count))
    rows = read_rows(kafka, "windows", len(counts))
    assert sorted(((row["key"], row["window_start"]), row["n"]) for row in rows) == sorted(counts.items())


def run_soak(kafka, live_cluster, fault_count, seed):
    """Return the record count, and the fault counts by role and type. Other faults overlap a broker's."""
    for topic in ("input", "numbers", "windows"):
        kafka.create_topic(topic, PARTITION_COUNT)
    (producer := InputProducer(kafka.servers)).start()
    live_cluster.run_tidegate("cluster", "start", "--workers", 2)
    live_cluster.start_process([*TIDEGATE, "submit", Path(__file__).with_name("soak_job.py"), kafka.servers])
    group = os.getpgid(live_cluster.get_cluster_status().pid)
    rng, fault_counts = random.Random(seed), Counter()
    process_faults, executor, broker_fault = generate_faults(rng), ThreadPoolExecutor(1), None
    wait_for_recovery(live_cluster)
    for index in range(fault_count):
        if index % BROKER_FAULT_INTERVAL == 1:
            role, kind = "broker", "freeze" if index // BROKER_FAULT_INTERVAL % 2 else "kill"
        else:
            role, kind, seconds = next(process_faults)
        fault_counts[role, kind] += 1
        print(f"{time.strftime('%X')}  {index + 1}. {kind} of a {role}", file=sys.stderr, flush=True)
        if role == "broker":
            if broker_fault:
                broker_fault.result()
            broker_fault = executor.submit(inject_broker_fault, kafka, kind == "kill", random.Random(rng.random()))
        else:
            pid = signal_random_process(group, role, signal.SIGKILL if kind == "kill" else signal.SIGSTOP, rng)
            if seconds:
                time.sleep(seconds)
                send_signal(group, pid, signal.SIGCONT)
        if rng.random() < 2 / 3:  # Otherwise the next fault overlaps the recovery.
            wait_for_recovery(live_cluster)
        time.sleep(rng.uniform(0, 1))
    if broker_fault:
        broker_fault.result()
    producer.finish_input()
    verify_output(kafka, producer.record_count)
    wait_for_recovery(live_cluster)
    verify_output(kafka, producer.record_count)  # A duplicate could follow the last expected record.
    return producer.record_count, fault_counts


def main(fault_count, seed=0):
    kafka = RealKafka(broker_count=3)
    for broker in kafka.brokers:
        broker.properties["broker.session.timeout.ms"] = SESSION_TIMEOUT_SECONDS * 1000
        broker.properties["broker.heartbeat.interval.ms"] = 500
    with (
        tempfile.TemporaryDirectory(prefix="soak-") as directory,
        kafka,
        ClusterFixture(Path(directory)) as live_cluster,
    ):
        try:
            record_count, fault_counts = run_soak(kafka, live_cluster, fault_count, seed)
        except AssertionError:
            print(live_cluster.read_output()[-10_000:])
            raise
    for (role, kind), occurrences in sorted(fault_counts.items()):
        print(f"{role:14}{kind:14}{occurrences:4}")
    print(f"{fault_counts.total()} faults, {record_count:,} records. The output is exact.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
