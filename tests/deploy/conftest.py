import shutil
import sys
from contextlib import ExitStack
from importlib.util import find_spec

import pytest

from deploy.hosts import Network, Switch
from deploy.s3 import TestBucket, run_moto_server
from support.cluster import run_command
from support.services import require_dependency


def require_modules(*modules):
    require_dependency(all(map(find_spec, modules)), f"Requires {' and '.join(modules)}: run `make services`")


@pytest.fixture(scope="session")
def namespaces():
    """Skip if the kernel denies namespaces, even with TIDEGATE_REQUIRE_SERVICES, because no package can fix that."""
    if sys.platform != "linux":
        pytest.skip("Network namespaces require Linux")
    require_dependency(all(map(shutil.which, ("ip", "unshare", "nsenter"))), "Requires iproute2 and util-linux")
    script = """
        hostname trial
        mount -t tmpfs disk /mnt
        ip link add bridge0 type bridge
        ip link add one type veth peer two
        nsenter -t$$ -n -m -u "$0" -c 'import socket; socket.socket(socket.AF_PACKET, socket.SOCK_RAW)'
    """
    probe = run_command(["unshare", "--net", "--mount", "--uts", "sh", "-ec", script, sys.executable], check=False)
    if probe.returncode:
        pytest.skip(f"Requires root and network namespaces, which are unavailable: {probe.stderr.strip()}")


@pytest.fixture(scope="session")
def endpoint(tmp_path_factory):
    require_modules("moto", "obstore")
    with run_moto_server("127.0.0.1", tmp_path_factory.mktemp("moto")) as url:
        yield url


@pytest.fixture
def bucket(endpoint, monkeypatch):
    return TestBucket(endpoint, monkeypatch)


@pytest.fixture(scope="module")
def switch(namespaces, tmp_path_factory):
    """The test network, with moto on it."""
    require_modules("moto", "obstore")
    with Switch(directory := tmp_path_factory.mktemp("switch")) as switch, ExitStack() as stack:
        with switch.enter_network():
            switch.endpoint = stack.enter_context(run_moto_server(switch.address, directory))
        yield switch


@pytest.fixture
def network(switch, tmp_path, monkeypatch):
    """Run the test in the switch's network namespace, as a client of the hosts that it adds."""
    with switch.enter_network(), Network(switch, tmp_path) as network:
        network.bucket = TestBucket(switch.endpoint, monkeypatch)
        yield network
