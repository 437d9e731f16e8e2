"""Measures the memory of this process, which includes whatever the size estimates miss."""

import ctypes
import resource
from contextlib import suppress


def read_resident_bytes() -> int:
    """Return the resident memory, without mapped files. Without /proc, as on macOS, return its peak."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            _, resident_pages, shared_pages, *_ = map(int, file.read(256).split())
    except FileNotFoundError:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (resident_pages - shared_pages) * resource.getpagesize()


def release_free_memory() -> None:
    """Return the free pages of glibc's heap to the operating system, so that resident memory reflects live objects."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
