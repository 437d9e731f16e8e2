"""Leader discovery and address resolution for clusters of several hosts.

Each job manager writes its address to the cluster's storage under the next epoch number. The highest epoch is the
leader, so failover needs no name server. This only routes connections: each job's metadata log does the fencing.
"""

import socket
from contextlib import suppress

from msgspec import Struct

from tidegate.runtime.errors import TidegateError
from tidegate.state.envelope import decode_document, encode_document
from tidegate.state.storage import Storage

WILDCARD_ADDRESS = "0.0.0.0"
_LEADER_DIRECTORY = "job-managers"


class _LeaderAddress(Struct):
    address: str


def publish_leader_address(storage: Storage, address: str) -> int:
    """Publish `address` as the leader's address, and return its epoch."""
    while True:
        epoch = read_latest_epoch(storage) + 1
        if storage.put_if_absent(f"{_LEADER_DIRECTORY}/{epoch:012}", encode_document(_LeaderAddress(address))):
            storage.delete_files(
                [f"{_LEADER_DIRECTORY}/{name}" for name in storage.list_names(_LEADER_DIRECTORY) if int(name) < epoch]
            )
            return epoch


def read_latest_epoch(storage: Storage) -> int:
    return max(map(int, storage.list_names(_LEADER_DIRECTORY)), default=0)


def read_leader_address(storage: Storage) -> str:
    if not (epoch := read_latest_epoch(storage)):
        raise FileNotFoundError(f"No job manager has been started with `--storage {storage}`.")
    name = f"{_LEADER_DIRECTORY}/{epoch:012}"
    return decode_document(storage.read_bytes(name), _LeaderAddress, f"{storage}/{name}").address


def resolve_host(host: str) -> str:
    """Return the IPv4 address of `host`, because ZeroMQ cannot bind to a host name."""
    try:
        return socket.gethostbyname(host)
    except OSError, UnicodeError:
        raise TidegateError(f"{host!r} is not an IPv4 address or a resolvable host name. Omit any port.") from None


def find_local_address(destination: str) -> str | None:
    """Return the local address that routes to `destination` (tcp://HOST:PORT), or None. No packet is sent."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((destination.removeprefix("tcp://").rpartition(":")[0], 1))
        return str(probe.getsockname()[0])
    return None
