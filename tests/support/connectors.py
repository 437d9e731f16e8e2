"""Calls readers and writers directly, in the order that the engine does."""

import pickle
import time

import cloudpickle

import tidegate as tg


def open_writer(sink, attempt=1):
    context = tg.WriteContext("job", "step", "run", attempt, 0, 1, restored=attempt > 1, fresh=False, clock=time.time)
    return pickle.loads(cloudpickle.dumps(sink)).open(context)


def prepare_transaction(writer, *batches):
    for batch in batches:
        writer.write(batch)
    return pickle.loads(pickle.dumps(writer.prepare(1, False)))


def iter_chunks(reader, limit=1000):
    """Yield chunks until the split ends. Fail if the iteration lasts more than 60 seconds."""
    deadline = time.monotonic() + 60
    while (chunk := reader.read(limit)) is not None:
        yield chunk
        assert time.monotonic() < deadline
        if not len(chunk.records):
            time.sleep(0.005)


def read_records(reader, count=None):
    """Return the next `count` records and rejected rows, or all of them if `count` is None."""
    records = []
    for chunk in iter_chunks(reader, count or 1000):
        records += [*tg.to_rows(chunk.records), *chunk.rejected]
        if count is not None and len(records) >= count:
            break
    return records
