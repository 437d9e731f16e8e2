"""Limits of ZeroMQ, LMDB and the operating system."""

import errno
import fcntl
import os
import random
import signal
import subprocess
import sys
import time

import pytest

from tidegate.cluster.local import _get_process_group_file, stop_cluster
from tidegate.runtime.home import HomeDirectory, publish_address
from tidegate.runtime.wire.messages import ClientResponse
from tidegate.runtime.wire.sockets import Network, _join_fragments, _split_frames
from tidegate.state.storage import fsync_path


def test_frames_are_split_into_bounded_fragments():
    frames = [random.Random(size).randbytes(size) for size in (0, 1 << 20, 5, (2 << 20) + 1, 2 << 20)]
    fragments = list(map(bytes, _split_frames(frames)))
    assert max(map(len, fragments)) == 1 << 20 and _join_fragments(fragments) == frames


def test_large_message_arrives_whole():
    message, events, deadline = ClientResponse(error="xyz" * 1_000_000), [], time.monotonic() + 60
    with Network(b"secret" * 8) as receiver, Network(b"secret" * 8) as sender:
        sender.send_message(f"tcp://127.0.0.1:{receiver.listen_on_tcp('127.0.0.1', range(1))}", message)
        while not events and time.monotonic() < deadline:
            events = receiver.poll(0.1)
    assert events == [("", message)]


def test_snapshot_is_written_under_address_space_limit(tmp_path):
    script = """if True:
        import pathlib, resource, sys
        from tidegate.state.snapshot_files import write_snapshot_file
        from tidegate.state.storage import Storage
        resource.setrlimit(resource.RLIMIT_AS, (16 << 30, 16 << 30))
        write_snapshot_file(Storage(pathlib.Path(sys.argv[1])), "snapshot", [b"x", *[bytes(20 << 20)] * 4])
    """
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert (tmp_path / "snapshot").stat().st_size > 80 << 20


def test_secret_is_read_from_systemd_credentials(tmp_path, monkeypatch):
    (tmp_path / "tidegate-secret").write_text("shared\n")
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    assert HomeDirectory(tmp_path / "home").load_secret() == b"shared"


@pytest.mark.parametrize(("is_supported", "expected"), [(True, ["F_FULLFSYNC"]), (False, ["F_FULLFSYNC", "fsync"])])
def test_full_fsync_of_macos_is_preferred(tmp_path, monkeypatch, is_supported, expected):
    calls = []

    def record_command(descriptor, command):
        calls.append(command)
        if not is_supported:
            raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", "F_FULLFSYNC", raising=False)
    monkeypatch.setattr(fcntl, "fcntl", record_command)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    fsync_path(tmp_path)
    assert calls == expected


def test_cluster_stop_ignores_the_permission_error_of_macos_for_zombies(tmp_path, monkeypatch):
    home, signals = HomeDirectory(tmp_path), []
    group_lock = publish_address(_get_process_group_file(home), str(os.getpid()))

    def signal_group(group, signal_number):
        signals.append(signal_number)
        if group_lock.closed:
            raise PermissionError(errno.EPERM, "Operation not permitted")
        group_lock.close()

    monkeypatch.setattr(os, "killpg", signal_group)
    assert stop_cluster(home)
    assert signals == [signal.SIGTERM, signal.SIGCONT]


def test_import_on_windows_points_to_wsl():
    script = "import lazy_loader, sys; sys.platform = 'win32'; import tidegate"
    with pytest.raises(subprocess.CalledProcessError) as raised:
        subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True)
    assert "WSL" in raised.value.stderr
