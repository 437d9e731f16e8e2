"""Objects on S3-compatible storage, by URL. This is the only module that calls obstore.

The endpoint, region and credentials come from each process's environment, and are never serialized with a job.
"""

import os
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tidegate.state.errors import PlanError, TidegateError
from tidegate.state.optional_dependencies import require_module

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta
    from obstore.store import ClientConfig, S3Store

type Settings = tuple[tuple[str, str], ...]

_URL = re.compile(r"s3://(?P<bucket>[\w.-]+)(?:/(?P<key>.*))?", re.ASCII | re.DOTALL)
_PART_BYTES = 16 << 20  # Bytes per request.
_LARGE_UPLOAD_BYTES = 1 << 20
_MAX_CREATE_ATTEMPTS = 5
_MAX_CONCURRENT_PARTS = 4
_CREDENTIAL_PREFIXES = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_", "AWS_CONTAINER_CREDENTIALS_", "AWS_SKIP_SIGNATURE")
_WRITER_ATTRIBUTE = "tidegate-writer"

transfer_executor = ThreadPoolExecutor(8, "tidegate-transfer")  # For concurrent requests. Threads start on first use.
_verified_stores: set[tuple[str, Settings]] = set()


class ObjectReplacedError(OSError):
    """The object's ETag no longer matches the requested one."""


class ObjectStat(NamedTuple):
    url: str
    size: int
    modified: float
    etag: str  # Changes when the content changes.


def validate_url(url: str) -> str:
    """Return the normalized `url`. Raise `PlanError` if it is invalid or obstore is not installed."""
    url = normalize_url(url)
    require_module("obstore", "s3")
    return url


def normalize_url(url: str) -> str:
    """Return an S3 URL without trailing slashes. Raise `PlanError` if it is invalid.

    >>> normalize_url("s3://lake/jobs/")
    's3://lake/jobs'
    """
    if not url.startswith("s3://"):
        raise PlanError(f"Tidegate supports local paths and s3:// URLs, not {url.partition(':')[0]}:// URLs.")
    if "@" in url.split("/")[2]:  # The message omits the URL, because it contains a secret.
        raise PlanError("An s3:// URL must not contain credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    url = url.rstrip("/")
    if not _URL.fullmatch(url) or not url.isprintable() or {"", ".", ".."} & set(url.split("/")[2:]):
        raise PlanError(f"{url!r} is not a valid S3 URL. Write it as s3://BUCKET/PREFIX.")
    return url


def stat_object(url: str) -> ObjectStat:
    with _open_store(url) as (store, key):
        return _to_object_stat(url, store.head(key))


def list_objects(url: str) -> list[ObjectStat]:
    """Return every object under the prefix `url`, recursively."""
    with _open_store(url) as (store, key):
        return [_to_object_stat(url, metadata) for metadata in store.list(key or None, chunk_size=1000).collect()]


def list_directory(url: str) -> tuple[list[ObjectStat], list[str]]:
    """Return the objects directly under the prefix `url`, and the URLs of its subdirectories."""
    with _open_store(url) as (store, key):
        listing = store.list_with_delimiter(key or None)
    return [_to_object_stat(url, entry) for entry in listing["objects"]], [
        _build_url_in_bucket(url, entry) for entry in listing["common_prefixes"]
    ]


def read_object(url: str) -> bytes:
    with _open_store(url) as (store, key):
        return bytes(store.get(key).bytes())


def read_range(object_stat: ObjectStat, start: int, size: int) -> bytes:
    """Return a byte range of the object version that `object_stat` describes, or raise `ObjectReplacedError`."""
    options: GetOptions = {"range": (start, min(start + size, object_stat.size)), "if_match": object_stat.etag or None}
    with _open_store(object_stat.url) as (store, key):
        return bytes(store.get(key, options=options).bytes())


def download_object(object_stat: ObjectStat, path: Path) -> None:
    with path.open("wb") as file:
        starts = range(0, object_stat.size, _PART_BYTES)
        file.writelines(
            transfer_executor.map(
                lambda start: read_range(object_stat, start, _PART_BYTES), starts, buffersize=_MAX_CONCURRENT_PARTS
            )
        )


def write_object(url: str, content: bytes | Path) -> None:
    """Write an object atomically."""
    with _open_store(url, content.stat().st_size if isinstance(content, Path) else len(content)) as (store, key):
        store.put(key, content, chunk_size=_PART_BYTES, max_concurrency=_MAX_CONCURRENT_PARTS)


def put_if_absent(url: str, content: bytes) -> bool:
    """Write an object unless it exists. Return whether this call wrote it."""
    if (store_id := (_split_url(url)[0], _get_settings())) not in _verified_stores:
        _verify_conditional_writes(f"{url.rpartition('/')[0]}/.probe-{secrets.token_hex(8)}")
        _verified_stores.add(store_id)
    return _create_object(url, content)


def _verify_conditional_writes(probe_url: str) -> None:
    """Some S3-compatible servers accept `If-None-Match` and overwrite, which defeats the fencing of job managers."""
    was_overwritten = _create_object(probe_url, b"") and _create_object(probe_url, b"")
    delete_objects([probe_url])
    if was_overwritten:
        raise OSError(
            f"The server of the bucket {_split_url(probe_url)[0]!r} ignores If-None-Match and overwrites objects, "
            "which could corrupt a job's state. Use a server that supports conditional writes."
        )


def _create_object(url: str, content: bytes) -> bool:
    from obstore.exceptions import AlreadyExistsError

    writer_id = secrets.token_hex(8)
    with _open_store(url, len(content)) as (store, key):
        for attempt in range(_MAX_CREATE_ATTEMPTS):
            with suppress(AlreadyExistsError):
                store.put(key, content, mode="create", attributes={_WRITER_ATTRIBUTE: writer_id})
                return True
            # A request retried after a lost response conflicts with its own object. After a 409 there may be none.
            with suppress(FileNotFoundError):
                return store.get(key, options={"head": True}).attributes.get(_WRITER_ATTRIBUTE) == writer_id
            time.sleep(0.05 * 2**attempt)
    raise OSError(f"Cannot create {url}: {_MAX_CREATE_ATTEMPTS} writes conflicted with concurrent requests.")


def delete_objects(urls: Sequence[str]) -> None:
    """Delete objects of one bucket."""
    if urls:
        with _open_store(urls[0]) as (store, _):
            store.delete([_split_url(url)[1] for url in urls])


@contextmanager
def _open_store(url: str, upload_bytes: int = 0) -> Iterator[tuple[S3Store, str]]:
    """Yield the store and key for `url`, and convert obstore errors to a one-line `OSError`."""
    from obstore.exceptions import BaseError, PermissionDeniedError, PreconditionError, UnauthenticatedError

    bucket, key = _split_url(url)
    try:
        yield _get_store(bucket, _get_settings(), upload_bytes > _LARGE_UPLOAD_BYTES), key
    except (BaseError, FileNotFoundError, ValueError) as error:
        cause = " ".join(str(error).partition("\n\nDebug source:")[0].split())
        if invalid_key := re.search(r'Path "(.*)" contained empty path segment', cause):
            raise TidegateError(
                f"Cannot list {url}, because the key {invalid_key[1]!r} has an empty segment (//). Rename that object."
            ) from None
        if "NoSuchBucket" in cause:
            raise OSError(f"There is no bucket {bucket!r}. Create it, or check AWS_ENDPOINT_URL.") from None
        if isinstance(error, FileNotFoundError | PreconditionError):
            raise (FileNotFoundError if isinstance(error, FileNotFoundError) else ObjectReplacedError)(url) from None
        is_denied = isinstance(error, PermissionDeniedError | UnauthenticatedError) or "403 Forbidden" in cause
        advice = (
            "AWS_ACCESS_KEY_ID and its permissions" if is_denied else "AWS_ENDPOINT_URL, AWS_REGION and credentials"
        )
        raise (PermissionError if is_denied else OSError)(f"Cannot use {url}. Check {advice}. {cause}") from None


def _get_settings() -> Settings:
    return tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))


@cache
def _get_store(bucket: str, settings: Settings, is_large_upload: bool) -> S3Store:
    """Return a cached client. obstore reads `settings` from the environment itself.

    Its default retries last minutes, so they are shortened: the job restarts instead.
    """
    from obstore.store import S3Store

    values = {name: value for name, value in settings if value}
    if "AWS_PROFILE" in values and not any(name.startswith(_CREDENTIAL_PREFIXES) for name in values):
        raise PermissionError(  # Otherwise obstore would silently use the role of the instance.
            "AWS_PROFILE is set, but the S3 client reads no profile files. Export the profile's keys with "
            'eval "$(aws configure export-credentials --format env)", or unset AWS_PROFILE.'
        )
    options: ClientConfig = {
        "allow_http": any(value.startswith("http://") for name, value in settings if "ENDP" in name),
        "timeout": values.get("AWS_TIMEOUT", "20m"),  # For a whole request, including its body.
    }
    if not is_large_upload:  # No response bytes arrive during an upload, however fast it progresses.
        options["read_timeout"] = values.get("AWS_READ_TIMEOUT", "30s")
    return S3Store(
        bucket, client_options=options, retry_config={"max_retries": 5, "retry_timeout": timedelta(seconds=10)}
    )


def _split_url(url: str) -> tuple[str, str]:
    match = _URL.fullmatch(url)
    assert match
    return match["bucket"], match["key"] or ""


def _build_url_in_bucket(url: str, key: str) -> str:
    return f"s3://{_split_url(url)[0]}/{key}"


def _to_object_stat(url: str, meta: ObjectMeta) -> ObjectStat:
    return ObjectStat(
        _build_url_in_bucket(url, meta["path"]), meta["size"], meta["last_modified"].timestamp(), meta["e_tag"] or ""
    )
