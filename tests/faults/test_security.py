"""Connections require the cluster secret, and stored files and logs contain no secrets."""

import pickle
import random
import socket
import stat
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
import zmq

from support.cluster import wait_until, write_script
from tidegate.cluster.client import RemoteClient, UnreachableError, resolve_cluster_address
from tidegate.runtime.errors import DataError, TidegateError
from tidegate.runtime.wire import messages as m
from tidegate.runtime.wire import sockets
from tidegate.runtime.wire.security import CurveAuthenticator
from tidegate.runtime.wire.sockets import Network

SECRET = b"0123456789abcdef"
ZMTP_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"CURVE".ljust(52, b"\0")
MALFORMED_PAYLOADS = [
    random.Random(0).randbytes(5000),
    b"GET / HTTP/1.1\r\n\r\n" + bytes(300),
    ZMTP_GREETING + random.Random(1).randbytes(5000),
    ZMTP_GREETING + b"\x06" + (1 << 40).to_bytes(8),  # The header of a frame of one terabyte.
]


def is_disconnected(address, content):
    """Return True once the server closes the connection. The socket timeout is below the handshake timeout."""
    with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), timeout=25) as connection:
        with suppress(ConnectionError):
            connection.sendall(content)
            while connection.recv(1000):
                pass
        return True


def send_unauthenticated(address, socket_type, message, credentials):
    """Send `message` without valid credentials, and return once the server disconnects."""
    with zmq.Context() as context, context.socket(socket_type) as client:
        client.linger = 0
        if credentials != "no encryption":
            CurveAuthenticator(
                context, SECRET if credentials == "the server's public key" else b"another secret"
            ).configure_client(client)
            client.curve_publickey, client.curve_secretkey = zmq.curve_keypair()
        with client.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            client.connect(address)
            with suppress(zmq.Again):
                client.send(msgspec.msgpack.encode(message), zmq.DONTWAIT)
            assert monitor.poll(60_000)


@pytest.mark.parametrize("server", ["job manager", "worker"])
def test_only_authenticated_messages_are_received(server):
    with Network(SECRET) as listener, Network(SECRET) as peer:
        port = (
            listener.serve_requests("127.0.0.1")
            if server == "job manager"
            else listener.listen_on_tcp("127.0.0.1", range(1))
        )
        address, socket_type = f"tcp://127.0.0.1:{port}", zmq.DEALER if server == "job manager" else zmq.PUSH
        for credentials in "no encryption", "another secret", "the server's public key":
            send_unauthenticated(address, socket_type, m.CancelJob(credentials), credentials)
        assert all(is_disconnected(address, content) for content in MALFORMED_PAYLOADS)

        if server == "job manager":
            peer.connect_to_job_manager(address)
        peer.send_message(m.JOB_MANAGER if server == "job manager" else address, m.CancelJob("authenticated"))

        assert [message for _, message in wait_until(lambda: listener.poll(1))] == [m.CancelJob("authenticated")]


def test_oversized_frame_is_rejected_by_sender_and_disconnects_at_receiver(monkeypatch):
    monkeypatch.setattr(sockets, "MAX_FRAME_BYTES", 1000)
    with Network(SECRET) as listener, Network(SECRET) as peer:
        peer.connect_to_job_manager(f"tcp://127.0.0.1:{listener.serve_requests('127.0.0.1')}")
        with pytest.raises(DataError, match="over the limit"):
            peer.send_message(m.JOB_MANAGER, m.CancelJob("x" * 2000))

        monkeypatch.undo()
        peer.send_message(m.JOB_MANAGER, m.CancelJob("x" * 2000))

        assert wait_until(lambda: peer.poll(1))[0] == (m.JOB_MANAGER, m.ConnectionLost())
        assert listener.poll(0) == []


def test_undecodable_request_gets_error_response():
    class FromAnotherRelease(m.CancelJob):
        pass

    with Network(SECRET) as listener, Network(SECRET) as peer:
        peer.connect_to_job_manager(f"tcp://127.0.0.1:{listener.serve_requests('127.0.0.1')}")
        peer.send_message(m.JOB_MANAGER, FromAnotherRelease("job"))

        [(_, reply)] = wait_until(lambda: listener.poll(0.01) or peer.poll(0.01))

    assert "same release" in reply.error


def test_short_secret_is_rejected():
    with Network(b"hunter2") as listener, pytest.raises(TidegateError, match="fewer than 16"):
        listener.serve_requests("127.0.0.1")


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_cluster_rejects_unauthenticated_clients_stays_available_and_redacts_secrets(live_cluster):
    password, marker_path = "correct\\horse battery", live_cluster.directory / "unpickled"
    script = write_script(
        live_cluster.directory / "login.py",
        """
        import sys
        import tidegate as tg

        def log_in(number, password=tg.Env("THE_PASSWORD")):
            print("logging in with", password.get())
            print({"password": password.get()}, file=sys.stderr)
            if number:
                raise ValueError(f"{password.get()} was refused")

        job = tg.Job("login", on_error=sys.argv[1])
        job.read([0, 1]).map(log_in).print()
        job.run()
        """,
    )
    live_cluster.home.path.chmod(0o755)
    live_cluster.run_tidegate("cluster", "start", "--workers", 2, THE_PASSWORD=password)
    address = resolve_cluster_address(live_cluster.home)
    job_spec = m.JobSpec(
        "unauthorized", m.JobConfig(), [], m.CodeBundle({}, pickle.dumps(TouchOnUnpickle(marker_path))), ""
    )

    unauthorized_client = RemoteClient(b"not the secret at all", lambda: address)
    with unauthorized_client, pytest.raises(UnreachableError, match="another secret"):
        unauthorized_client.send_request(m.SubmitJob(job_spec))
    assert all(is_disconnected(address, content) for content in MALFORMED_PAYLOADS)
    results = [
        live_cluster.run_tidegate("submit", script, "dead_letters"),
        live_cluster.run_tidegate("submit", script, "fail", check=False),
    ]
    results += [live_cluster.run_tidegate("status", "login", "--json"), live_cluster.run_tidegate("logs", "login")]

    assert [job.name for job in live_cluster.get_cluster_status().jobs] == ["login"]
    assert not marker_path.exists()
    assert "logging in with ***" in results[0].stdout
    assert "*** was refused" in results[1].stderr
    assert not any("horse" in result.stdout + result.stderr for result in results)
    for path in live_cluster.home.path.rglob("*"):
        with suppress(FileNotFoundError):
            assert not path.is_file() or b"horse" not in path.read_bytes(), path
    for path in live_cluster.home.path.iterdir():
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO), path
