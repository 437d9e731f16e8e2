"""Selects the `Storage` implementation for a location."""

from pathlib import Path

from tidegate.state.s3_storage import S3Storage
from tidegate.state.storage import Storage, is_url


def open_storage(location: str) -> Storage:
    """Return the storage at `location`, which is a directory path or an s3:// URL."""
    return S3Storage(location) if is_url(location) else Storage(Path(location))
