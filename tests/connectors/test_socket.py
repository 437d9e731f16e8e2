import socket
import threading

import pytest

import tidegate as tg
from support.connectors import read_records
from tidegate.connectors.journal import MAX_LINE_BYTES


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        yield listener


@pytest.fixture
def reader(server, tmp_path):
    opened = []

    def create_reader(position=None, **options):
        source = tg.SocketSource(*server.getsockname(), **options)
        opened.append(source.open("0", position, tg.ReadContext(tmp_path / "journal")))
        return opened[-1]

    yield create_reader
    for opened_reader in opened:
        opened_reader.close()


def serve_connection(server, data):
    with server.accept()[0] as connection:
        connection.sendall(data)


def test_lines_end_with_the_connection(server, reader):
    lines = reader()
    serve_connection(server, "\ufeffone\r\n\nżółw\x0c\u2028!\nlast".encode())
    assert read_records(lines) == ["one", "", "żółw\x0c\u2028!", "last"]


def test_a_job_ends_with_the_connection_at_any_parallelism(server):
    threading.Thread(target=serve_connection, args=(server, b"a\nb\n"), daemon=True).start()
    assert tg.Job(parallelism=2).read(tg.SocketSource(*server.getsockname())).collect(inline=True) == ["a", "b"]


def test_restart_replays_from_position_and_drops_partial_line(server, reader):
    first = reader()
    with server.accept()[0] as connection:
        connection.sendall(b"1\n2\n3\n4")
        read_records(first, 1)
        position = first.position()
        read_records(first, 2)
        first.commit(position)
        first.close()

    second = reader(position)
    serve_connection(server, b"5\n")
    assert read_records(second) == ["2", "3", "5"]
    second.close()
    assert read_records(reader(position)) == ["2", "3", "5"]  # The stream has ended, so this one does not connect.


def test_reconnect_reads_across_connections(server, reader):
    lines = reader(reconnect=True)
    serve_connection(server, b"a")
    serve_connection(server, b"b\n")
    assert read_records(lines, 2) == ["a", "b"]


def test_invalid_lines_are_rejected_with_line_number_and_oversized_line_immediately(server, reader):
    lines = reader()
    with server.accept()[0] as connection:
        connection.sendall(b"good\n\xff\n" + b"x" * (MAX_LINE_BYTES + 1))
        good, invalid_utf8, oversized = read_records(lines, 3)
        connection.sendall(b"xx\nnext\n")

    assert (good, read_records(lines)) == ("good", ["next"])
    assert invalid_utf8.where.endswith("line 2") and "UTF-8" in invalid_utf8.reason
    assert oversized.where.endswith("line 3") and "1 MiB" in oversized.reason


def test_sender_is_back_pressured_when_job_does_not_read(server, reader):
    lines, line, sent = reader(), b"x" * 9999 + b"\n", 0
    with server.accept()[0] as connection:
        connection.settimeout(0.5)
        with pytest.raises(TimeoutError):
            while sent < 200 << 20:
                sent += connection.send(line[sent % len(line) :])
        connection.settimeout(60)
        sender = threading.Thread(target=connection.sendall, args=[line[sent % len(line) :]])
        sender.start()
        count = sent // len(line) + 1
        assert read_records(lines, count) == ["x" * 9999] * count
        sender.join()


def test_refused_connection_raises_outage_with_hint(tmp_path):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        lines = tg.SocketSource(*non_listening_socket.getsockname()).open("0", None, tg.ReadContext(tmp_path))
        with pytest.raises(tg.Outage, match="start the server first"):
            read_records(lines)
        lines.close()
