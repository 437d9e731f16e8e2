"""The sink's commit protocol under crashes, fencing and timeouts."""

from contextlib import suppress

import pytest

import tidegate as tg
from support.cluster import wait_until
from support.connectors import prepare_transaction
from support.kafka import read_topic
from support.kafka_cluster import patch_producer_method

COMMIT_STEPS = ["begin_transaction", "produce", "flush", "send_offsets_to_transaction", "commit_transaction"]


def test_messages_become_visible_exactly_once_at_commit(kafka, topic, create_writer):
    first = create_writer(kafka)
    transactions = [prepare_transaction(first, ["a"], ["b"]), prepare_transaction(first, ["c"])]
    assert prepare_transaction(first) is None and read_topic(kafka.servers, topic) == []

    first.commit(transactions[0])
    first.commit(transactions[0])
    for _ in range(2):
        restored = create_writer(kafka)
        for transaction in transactions:
            restored.commit(transaction)
        restored.recovered(transactions)
    restored.commit(prepare_transaction(restored, ["d"]))
    assert kafka.wait_for_values(topic, 4) == [b"a", b"b", b"c", b"d"]


def assert_written_once(kafka, topic):
    """A final message in each partition shows that no duplicate is still hidden behind an open transaction."""
    for partition in (0, 1):
        kafka.send_messages(topic, ["end"], partition=partition)

    def read_if_complete():
        values = sorted(filter(None, (message.value() for message in read_topic(kafka.servers, topic))))
        return values if values.count(b"end") == 2 else None

    assert wait_until(read_if_complete) == [b"a", b"b", b"end", b"end"]


class SimulatedCrash(BaseException):
    pass


def raise_crash():
    raise SimulatedCrash


@pytest.mark.parametrize(("step", "is_timed_out"), [*((step, False) for step in COMMIT_STEPS), (COMMIT_STEPS[3], True)])
def test_a_crash_at_any_step_of_a_commit(kafka, topic, create_writer, monkeypatch, step, is_timed_out):
    patch_producer_method(monkeypatch, step, raise_crash)
    first = create_writer(kafka, settings={"transaction.timeout.ms": 3000} if is_timed_out else {})
    transaction = prepare_transaction(first, ["a", "b"])
    with pytest.raises(SimulatedCrash):
        first.commit(transaction)
    if is_timed_out:
        # Consumers cannot pass an open transaction, so a later message is visible only after the broker aborts it.
        for partition in (0, 1):
            kafka.send_messages(topic, [None], partition=partition)
        assert [message.value() for message in kafka.wait_for_messages(topic, 2)] == [None, None]

    create_writer(kafka).commit(transaction)
    assert_written_once(kafka, topic)


@pytest.mark.parametrize("step", COMMIT_STEPS[:-1])
def test_worker_resumed_during_commit_is_fenced(kafka, topic, create_writer, monkeypatch, step):
    patch_producer_method(monkeypatch, step, lambda: create_writer(kafka).commit(transaction))
    frozen = create_writer(kafka)
    transaction = prepare_transaction(frozen, ["a", "b"])
    with pytest.raises(tg.Outage):
        frozen.commit(transaction)
    assert_written_once(kafka, topic)


@pytest.mark.parametrize("step", ["init_transactions", *COMMIT_STEPS])
def test_concurrent_recovery_by_two_workers_writes_once(kafka, topic, create_writer, monkeypatch, step):
    transaction = prepare_transaction(create_writer(kafka), ["a", "b"])
    slow, quick = create_writer(kafka), create_writer(kafka)
    patch_producer_method(monkeypatch, step, lambda: quick.commit(transaction))
    with suppress(tg.Outage):
        slow.commit(transaction)
    assert_written_once(kafka, topic)


def test_commit_with_possibly_expired_marker_raises_instead_of_repeating(kafka, topic, create_writer):
    first = create_writer(kafka)
    writer_id, sequence_number, prepared_at, batches = transaction = prepare_transaction(first, ["a", "b"])
    first.commit(transaction)
    old_transaction = (writer_id, sequence_number, prepared_at - 8 * 86_400, batches)
    create_writer(kafka).commit(old_transaction)
    kafka.admin.delete_consumer_groups([writer_id])[writer_id].result()

    with pytest.raises(tg.DataError, match="may have expired"):
        create_writer(kafka).commit(old_transaction)
    assert_written_once(kafka, topic)
