"""Checks, before a cluster worker reads any record, that its host can access the job's storage and other workers."""

import platform

from tidegate.runtime.errors import Outage, TidegateError
from tidegate.runtime.wire.messages import DeployTasks, RegisterWorker
from tidegate.state.storage import Storage

_LOOPBACK_PREFIX = "tcp://127."


def run_preflight_checks(deploy: DeployTasks, registration: RegisterWorker, storage: Storage) -> None:
    host = f"{platform.node()} ({registration.host})"
    directory, _, plan = deploy.plan.partition("/")
    try:
        is_shared = plan in storage.list_names(
            directory
        )  # The file name is random, so it exists only in the job's storage.
    except OSError as error:
        raise Outage(f"The host {host} cannot access the job's checkpoints. {error}") from None
    if not is_shared:
        fix = (
            "Set the same AWS_ENDPOINT_URL on every host."
            if storage.is_remote
            else "Start the job manager with `--storage s3://BUCKET/PREFIX`, or with a directory that every host "
            "mounts at the same path."
        )
        raise TidegateError(
            f"The job would span hosts that share no storage, so a host failure would lose state: {host} cannot "
            f"find the checkpoints in {storage}. {fix}"
        )
    remote_peers = [peer for peer in deploy.peers if peer.startswith("tcp:") and not peer.startswith(_LOOPBACK_PREFIX)]
    if registration.address.startswith(_LOOPBACK_PREFIX) and remote_peers:
        raise TidegateError(
            f"The workers on {host} listen on loopback, so workers on other hosts cannot connect to them. "
            "Start their task manager with `--bind` and this host's address."
        )
