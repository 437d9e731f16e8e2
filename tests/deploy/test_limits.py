"""Resource limits of a process in a large cluster."""

from support.cluster import run_python

MANY_PEERS = """
import resource
from tidegate.runtime.wire.messages import StartProcessing
from tidegate.runtime.wire.sockets import Network

resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
with Network(b"a secret for this test alone") as network:
    for _ in range(100):
        network.send_message(f"tcp://127.0.0.1:{network.listen_on_tcp('127.0.0.1', range(1))}", StartProcessing())
    messages = []
    while len(messages) < 100:
        messages += [message for _, message in network.poll(1)]
    print(messages.count(StartProcessing()))
"""


def test_a_low_default_limit_on_open_files_does_not_limit_the_peers():
    assert run_python("-c", MANY_PEERS).stdout == "100\n"
