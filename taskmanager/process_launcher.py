"""Runs workers as child processes, and the task manager's event loop."""

import codecs
import os
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Literal

import msgspec
from msgspec import Struct

from tidegate.runtime.home import HomeDirectory
from tidegate.runtime.wire.messages import RegisterTaskManager, WorkerExited, WorkerOutput
from tidegate.runtime.wire.sockets import Event, Network, StopSignal
from tidegate.taskmanager.manager import TaskManager
from tidegate.taskmanager.spawning import SpawnedWorker, take_prestarted_worker


@dataclass(frozen=True)
class BindConfig:
    """The bind address, advertised address and port range of a task manager's workers."""

    bind: str = "127.0.0.1"
    advertised: str = "127.0.0.1"
    ports: range = range(1)  # Port 0 selects any free port.


class WorkerConfig(Struct):
    """Sent to a new worker on its supervisor socket, where other users cannot read the secret."""

    name: str
    manager: str
    job_manager: str
    secret: bytes
    bind: str
    host: str
    ports: tuple[int, int]
    socket_path: str
    call_file_descriptor: int = -1  # Of the file that its `CallTracker` writes.


@dataclass
class _WorkerProcess:
    process: subprocess.Popen[bytes]
    supervisor_socket: socket.socket
    call_file: IO[bytes]
    crash_output: bytes = b""
    streams: dict[int, tuple[Literal["stdout", "stderr"], codecs.IncrementalDecoder]] = field(default_factory=dict)


class ProcessLauncher:
    def __init__(self, network: Network, template: WorkerConfig, *, share_terminal: bool) -> None:
        self._network, self._template, self._share_terminal = network, template, share_terminal
        self._children: dict[str, _WorkerProcess] = {}

    def start_worker(self, name: str) -> None:
        worker = (self._share_terminal and take_prestarted_worker()) or SpawnedWorker(
            self._template.socket_path, share_terminal=self._share_terminal
        )
        process, parent_socket, call_file = worker.process, worker.supervisor_socket, worker.call_file
        config = msgspec.structs.replace(
            self._template,
            name=name,
            socket_path=str(self._get_socket_path(name)),
            call_file_descriptor=call_file.fileno(),
        )
        with suppress(OSError):
            parent_socket.sendall(msgspec.json.encode(config) + b"\n")
        child = self._children[name] = _WorkerProcess(process, parent_socket, call_file)
        self._network.register_reader(parent_socket.fileno(), partial(self._read_supervisor_socket, name))
        if process.stdout and process.stderr:
            decoder = partial(codecs.getincrementaldecoder("utf-8"), "replace")
            child.streams = {
                process.stdout.fileno(): ("stdout", decoder()),
                process.stderr.fileno(): ("stderr", decoder()),
            }
        for descriptor in child.streams:
            os.set_blocking(descriptor, False)
            self._network.register_reader(descriptor, partial(self._read_output, name, descriptor))

    def kill_worker(self, name: str) -> None:
        if child := self._children.get(name):
            child.process.kill()

    def reap_exited_workers(self) -> Iterator[Event]:
        """Reap exited workers. A worker's children can keep its supervisor socket open, so EOF is not sufficient."""
        for name, child in list(self._children.items()):
            if child.process.poll() is not None:
                yield from self._reap_worker(name)

    def close(self) -> None:
        for name in list(self._children):
            self.kill_worker(name)
        for name in list(self._children):
            list(self._reap_worker(name))

    def _get_socket_path(self, name: str) -> Path:
        return Path(self._template.socket_path, name)

    def _read_output(self, name: str, descriptor: int) -> Iterator[Event]:
        streams = self._children[name].streams
        stream, decoder = streams[descriptor]
        with suppress(BlockingIOError):
            if content := os.read(descriptor, 1 << 20):
                yield name, WorkerOutput(name, stream, decoder.decode(content))
            else:
                del streams[descriptor]
                self._network.unregister_reader(descriptor)

    def _read_supervisor_socket(self, name: str) -> Iterator[Event]:
        if not self._read_crash_output(self._children[name]):
            yield from self._reap_worker(name)

    def _read_crash_output(self, child: _WorkerProcess) -> bool:
        with suppress(OSError):
            child.crash_output += (chunk := child.supervisor_socket.recv(1 << 16, socket.MSG_DONTWAIT))
            return bool(chunk)
        return False

    def _reap_worker(self, name: str) -> Iterator[Event]:
        child = self._children[name]
        status = child.process.wait()
        self._read_crash_output(child)
        for descriptor in list(child.streams):
            yield from self._read_output(name, descriptor)
        for descriptor in (*child.streams, child.supervisor_socket.fileno()):
            self._network.unregister_reader(descriptor)
        child.supervisor_socket.close()
        for file in filter(None, (child.process.stdout, child.process.stderr)):
            file.close()
        self._get_socket_path(name).unlink(missing_ok=True)
        del self._children[name]
        with child.call_file:
            running_call = child.call_file.read().partition(b"\0")[0].decode(errors="replace")
        yield name, WorkerExited(name, status, child.crash_output.decode(errors="replace"), running_call)


def serve_task_manager(
    home: HomeDirectory,
    job_manager: str,
    slots: int,
    bind_config: BindConfig,
    stop: StopSignal,
    *,
    embedded: bool = False,
) -> bool:
    """Run workers until `stop` is set or the job manager disconnects. Return whether registration succeeded."""
    name, secret = secrets.token_hex(3), home.load_secret()
    ports = (bind_config.ports.start, bind_config.ports.stop)
    template = WorkerConfig(
        "",
        name,
        job_manager,
        secret,
        bind_config.bind,
        bind_config.advertised,
        ports,
        str(home.create_subdirectory("sockets")),
    )
    with Network(secret, stop) as network:
        network.connect_to_job_manager(job_manager, timeout_seconds=20 if embedded else 2)
        launcher = ProcessLauncher(network, template, share_terminal=embedded)
        registration = RegisterTaskManager(name, bind_config.advertised, os.getpid(), slots)
        manager = TaskManager(registration, network.send_message, time.time, launcher, single_job=embedded)
        try:
            while not manager.is_disconnected and not stop.is_set:
                for event in [*network.poll(manager.run_due_work() - time.time()), *launcher.reap_exited_workers()]:
                    manager.handle_message(*event)
        finally:
            launcher.close()
    return manager.is_registered
