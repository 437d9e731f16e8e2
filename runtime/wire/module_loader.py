"""Makes a job's modules and script definitions importable in a worker, and in the processes that it starts."""

import importlib.util
import linecache
import sys
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle

type ModuleSources = dict[str, tuple[str, bytes]]  # The path and source of each module, by name.


class _BundledModuleLoader(MetaPathFinder, SourceLoader):  # type: ignore[misc]
    def __init__(self, modules: ModuleSources) -> None:
        self._modules = modules
        self._sources = dict(modules.values())

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self._modules:
            return importlib.util.spec_from_file_location(name, self._modules[name][0], loader=self)
        if any(bundled_name.startswith(f"{name}.") for bundled_name in self._modules):
            return PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True)
        return None

    def get_filename(self, name: str) -> str:
        return self._modules[name][0]

    def get_data(self, path: str) -> bytes:
        return self._sources[path] if path in self._sources else Path(path).read_bytes()


def install_modules(modules: ModuleSources) -> None:
    sys.meta_path.insert(0, _BundledModuleLoader(modules))
    for path, source in modules.values():  # Tracebacks show the submitted source, even if the file has changed.
        linecache.cache[path] = (len(source), None, importlib.util.decode_source(source).splitlines(True), path)


def add_to_main_module(definition: Any) -> None:
    """Let the standard `pickle` find a function or class that the script defines."""
    if definition.__module__ == "__main__" and definition.__qualname__.isidentifier():
        setattr(sys.modules["__main__"], definition.__qualname__, definition)


def share_code_with_child_processes(modules: ModuleSources) -> None:
    """Make `multiprocessing` pickle the job's code for child processes, which cannot import it."""
    from multiprocessing.reduction import ForkingPickler

    def reduce_definition(_: ForkingPickler, value: Any) -> Any:
        if isinstance(value, FunctionType | type) and value.__module__ in ("__main__", *modules):
            return _load_definition, (modules, cloudpickle.dumps(value))
        return NotImplemented

    ForkingPickler.reducer_override = reduce_definition  # type: ignore[assignment, method-assign]


def _load_definition(modules: ModuleSources, pickled: bytes) -> Any:
    if not any(isinstance(finder, _BundledModuleLoader) for finder in sys.meta_path):
        install_modules(modules)
        share_code_with_child_processes(modules)  # For the classes of the results.
    return cloudpickle.loads(pickled)
