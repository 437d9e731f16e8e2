"""Failures of one broker in a cluster of three."""

import time

import pytest

import tidegate as tg
from support.cluster import wait_until
from support.connectors import iter_chunks, prepare_transaction, read_records
from support.kafka_cluster import RealKafka, get_login_settings, patch_producer_method


@pytest.fixture(scope="module")
def replicated_kafka():
    with RealKafka(broker_count=3) as cluster:
        yield cluster


@pytest.fixture
def cluster(replicated_kafka):
    yield replicated_kafka
    for broker in replicated_kafka.brokers:
        broker.login_proxy.is_connected = True
        if broker.process.poll() is not None:
            broker.start()
    replicated_kafka.wait_until_healthy()


def get_login_options(cluster):
    return {"servers": cluster.login_servers, "settings": get_login_settings("admin")}


def test_partition_with_unreachable_leader_is_never_caught_up(cluster, topic_name, create_reader, monkeypatch):
    cluster.create_topic(topic_name, 2, replica_assignment=[[0], [1]])
    reader = create_reader(cluster, partition=1, **get_login_options(cluster))
    assert any(not chunk.waiting for chunk in iter_chunks(reader))
    cluster.send_messages(topic_name, ["a"], partition=1)
    assert read_records(reader, 1) == ["a"]
    cluster.brokers[1].login_proxy.is_connected = False

    monkeypatch.setattr("tidegate.connectors.kafka.end_offsets.OUTAGE_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr("tidegate.connectors.kafka.end_offsets.REQUEST_TIMEOUT_SECONDS", 1)
    with pytest.raises(tg.Outage, match=f"leader of {topic_name}/1"):
        for chunk in iter_chunks(reader):
            assert chunk.waiting


def test_commit_raises_outage_if_the_brokers_become_unreachable(cluster, topic_name, create_writer, monkeypatch):
    def disconnect_brokers():
        monkeypatch.setattr("tidegate.connectors.kafka.client.OUTAGE_TIMEOUT_SECONDS", 2)
        for broker in cluster.brokers:
            broker.login_proxy.is_connected = False

    cluster.create_topic(topic_name)
    patch_producer_method(monkeypatch, "flush", disconnect_brokers)
    writer = create_writer(cluster, **get_login_options(cluster))
    transaction = prepare_transaction(writer, ["a", "b"])
    with pytest.raises(tg.Outage):
        writer.commit(transaction)
    writer.close(False)

    monkeypatch.setattr("tidegate.connectors.kafka.client.OUTAGE_TIMEOUT_SECONDS", 30)
    create_writer(cluster).commit(transaction)
    assert cluster.wait_for_values(topic_name, 2) == [b"a", b"b"]


def test_reader_and_writer_fail_over_when_the_leader_is_killed(
    cluster, topic_name, create_reader, create_writer, monkeypatch
):
    cluster.create_topic(topic_name, 1, replica_assignment=[[2, 0, 1]])
    reader = create_reader(cluster)
    patch_producer_method(monkeypatch, "flush", cluster.brokers[2].kill_process)
    writers = [create_writer(cluster)]
    transaction = prepare_transaction(writers[0], ["a", "b"])

    def try_commit():
        try:
            (writers.pop() if writers else create_writer(cluster)).commit(transaction)
        except tg.Outage:  # The engine would restart the job.
            time.sleep(1)
            return False
        return True

    wait_until(try_commit, timeout_seconds=240)
    cluster.send_messages(topic_name, ["end"])
    assert read_records(reader, 3) == ["a", "b", "end"]
