import os
import random
import time

import pytest

import tidegate as tg
from tidegate.connectors.journal import (
    BLOCK_BYTES,
    MAX_LINE_BYTES,
    Journal,
    LineFramer,
    create_descriptor_receiver,
    write_all,
)


def read_exactly(journal, offset, size):
    deadline = time.monotonic() + 60
    while len(data := journal.read(offset, size)[0]) < size:
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return data


def create_repeating_receiver(block):
    def receive_block(file):
        write_all(file, block)
        return True

    return receive_block


def test_pipe_resumes_mid_line_after_restart(tmp_path):
    read_fd, write_fd = os.pipe()
    os.write(write_fd, b"one\ntw")
    first = Journal(tmp_path, 0, create_descriptor_receiver(read_fd), continuous=True)
    read_exactly(first, 0, 6)
    first.close()

    os.write(write_fd, b"o\n")
    os.close(write_fd)
    second = Journal(tmp_path, 4, create_descriptor_receiver(read_fd), continuous=True)
    assert read_exactly(second, 4, 4) == b"two\n"
    while not second.read(8, 1)[1]:
        time.sleep(0.005)
    second.close()
    os.close(read_fd)

    third = Journal(tmp_path, 0, create_repeating_receiver(b"never read"), continuous=True)
    assert third.read(0, 100) == (b"one\ntwo\n", True)


def test_partial_line_and_appends_by_fenced_process_are_ignored(tmp_path):
    with (tmp_path / f"{0:020}.log").open("wb", buffering=0) as frozen:
        frozen.write(b"one\ntw")
        journal = Journal(tmp_path, 0, create_repeating_receiver(b"new\n"), continuous=False)
        frozen.write(b"o\nthree\n")
        assert read_exactly(journal, 0, 12) == b"one\nnew\nnew\n"
    journal.close()


def test_journal_size_is_bounded_and_trimmed_position_is_rejected(tmp_path):
    journal = Journal(tmp_path, 0, create_repeating_receiver(b"x" * BLOCK_BYTES), continuous=True)
    for offset in range(0, 64 << 20, 1 << 20):
        read_exactly(journal, offset, 1 << 20)
        journal.trim_segments(offset)
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 16 << 20
    journal.close()

    with pytest.raises(tg.DataError, match="older than the journal"):
        Journal(tmp_path, 0, create_repeating_receiver(b""), continuous=True)


@pytest.mark.parametrize("seed", range(5))
def test_lines_are_independent_of_block_boundaries(seed):
    rng = random.Random(seed)
    sizes = [0, 1, 50, BLOCK_BYTES, MAX_LINE_BYTES, MAX_LINE_BYTES + 1, 2 * MAX_LINE_BYTES]
    sent = [bytes([65 + n]) * rng.choice(sizes) for n in range(12)] + [b"last"]
    data, lines, framed, offset = b"\n".join(sent), LineFramer(), [], 0
    while offset < len(data):
        size = rng.choice([1, 2, 51, BLOCK_BYTES - 1, BLOCK_BYTES])
        framed.append(lines.feed_block(data[offset : offset + size]))
        offset += size

    assert b"".join([*framed, lines.flush_tail()]).splitlines() == [line[: MAX_LINE_BYTES + 1] for line in sent]
