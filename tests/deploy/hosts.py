"""Virtual hosts, each with its own network namespace, hostname and disk. The test network has no external route."""

import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from support.cluster import run_command, wait_until


class Host:
    """A virtual host. `disk` is the same path on every host, with a separate tmpfs mounted on each."""

    def __init__(self, name, disk, address="127.0.0.1"):
        self.name, self.disk, self.address = name, disk, address
        self._processes = []
        disk.mkdir(exist_ok=True)
        script = 'hostname "$0" && mount -t tmpfs disk "$1" && ip link set lo up && echo up && exec cat'
        command = ["unshare", "--net", "--mount", "--uts", "sh", "-c", script, name, disk]
        self._namespace_process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._namespace_process.stdout.readline() == b"up\n"
        self.pid = self._namespace_process.pid
        self._mount_namespace = os.readlink(f"/proc/{self.pid}/ns/mnt")
        assert self._mount_namespace != os.readlink("/proc/self/ns/mnt")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.shut_down()

    def run_command(self, *command, env=(), **options):
        return run_command(self._wrap_command(command), env=self._build_environment(env), **options)

    def start_process(self, *command, env=()):
        """Start `command` in the background. `read_log()` on the returned process gives its output."""
        path = self.disk.parent / f"{self.name}-{self.pid}-{len(self._processes)}.log"
        with path.open("wb") as log:
            process = subprocess.Popen(
                self._wrap_command(command), env=self._build_environment(env), stdout=log, stderr=log
            )
        process.read_log = path.read_text
        self._processes.append(process)
        return process

    def translate_path(self, path):
        """Translate `path` in the host's mount namespace to a path that this process can open."""
        return Path(f"/proc/{self.pid}/root{path}")

    def shut_down(self):
        """Kill every process in the host's mount namespace, which also discards its disk."""
        wait_until(lambda: not self._kill_all(), f"the processes of {self.name} to exit")
        for process in self._processes:
            process.wait()
            print(f"--- {self.name}: {process.args[5:]}\n{process.read_log()[-3000:]}")
        self._processes = []
        with self._namespace_process:
            pass

    def _kill_all(self):
        kill_count = 0
        for process in Path("/proc").glob("[0-9]*") if self._namespace_process.returncode is None else ():
            with suppress(OSError):
                if os.readlink(process / "ns/mnt") == self._mount_namespace:
                    os.kill(int(process.name), signal.SIGKILL)
                    kill_count += 1
        return kill_count

    def _wrap_command(self, command):
        # Limit the affinity to two cores, because a task manager starts one worker per core.
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
        return list(map(str, ["nsenter", f"-t{self.pid}", "-n", "-m", "-u", "taskset", "-c", cores, *command]))

    def _build_environment(self, extra):
        return {**os.environ, "TIDEGATE_HOME": str(self.disk / "home"), **dict(extra)}

    @contextmanager
    def enter_network(self):
        """Move this thread, and the processes that it starts, into the host's network namespace."""
        with open("/proc/thread-self/ns/net") as original_namespace, open(f"/proc/{self.pid}/ns/net") as host_namespace:
            os.setns(host_namespace, os.CLONE_NEWNET)
            try:
                yield
            finally:
                os.setns(original_namespace, os.CLONE_NEWNET)


class Switch(Host):
    """The host that runs the test, with the bridge that connects the other hosts."""

    def __init__(self, directory):
        super().__init__("switch", directory / "disk", "10.77.0.1")
        self.host_numbers = count(2)
        # Without its own MAC address, a bridge uses a port's, and becomes unreachable when that port is removed.
        self.run_command("ip", "link", "add", "bridge0", "address", "02:00:00:00:00:01", "up", "type", "bridge")
        self.run_command("ip", "addr", "add", f"{self.address}/24", "dev", "bridge0")


class Network(ExitStack):
    """Hosts connected to `switch`, with a shared /etc/hosts file."""

    def __init__(self, switch, directory):
        super().__init__()
        self.disk = directory / "disk"
        self._switch, self._addresses, self._hosts_file = switch, {"localhost": "127.0.0.1"}, directory / "hosts"

    def add_host(self, name):
        host = self.enter_context(Host(name, self.disk, f"10.77.0.{next(self._switch.host_numbers)}"))
        self.register_hostname(name, host)
        self._switch.run_command(
            "ip", "link", "add", f"to{host.pid}", "type", "veth", "peer", "eth0", "netns", host.pid
        )
        self.connect_host(host)
        script = 'ip addr add "$0"/24 dev eth0; ip link set eth0 up; mount --bind "$1" /etc/hosts'
        host.run_command("sh", "-ec", script, host.address, self._hosts_file)
        return host

    def register_hostname(self, name, host):
        self._addresses[name] = host.address
        with self._hosts_file.open("a+") as table:  # Rewritten in place, because it is bind-mounted.
            table.truncate(0)
            table.write("".join(f"{address} {hostname}\n" for hostname, address in self._addresses.items()))

    def connect_host(self, host):
        self._switch.run_command("ip", "link", "set", f"to{host.pid}", "master", "bridge0", "up")

    def disconnect_host(self, host):
        """Drop all packets to and from `host`, without resetting its connections."""
        self._switch.run_command("ip", "link", "set", f"to{host.pid}", "nomaster")
