"""Apache Flink's streaming model for Python. The public names are in `__init__.pyi`, and load on first use."""

import sys

import lazy_loader

if sys.platform == "win32":
    raise ImportError("Tidegate runs on Linux and macOS. On Windows, install it in WSL: run `wsl --install`.")

_load_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if "polars" in sys.modules:
        return _load_attribute(name)
    from tidegate.runtime.imports import pause_garbage_collection

    with pause_garbage_collection():
        return _load_attribute(name)
