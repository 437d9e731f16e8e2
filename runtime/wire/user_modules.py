"""Finds the user's own modules that a job needs, and the values that its script has assigned to them."""

import ast
import dataclasses
import linecache
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, time, timedelta
from enum import Enum
from functools import lru_cache
from numbers import Number
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from tidegate.runtime.errors import is_engine_file
from tidegate.runtime.wire.module_loader import ModuleSources

type Assignment = tuple[ModuleType | type, str, Any]  # The owner of an attribute, its name and its value.

_DYNAMIC_IMPORT_NAMES = {"import_module", "__import__"}
_SCALAR_TYPES = (type(None), Number, str, bytes, date, time, timedelta, PurePath, Enum)
_MAX_COMPUTED_VALUE_ITEMS = 100_000  # A worker computes a larger value again when it imports the module.


def iter_user_modules() -> Iterator[tuple[str, tuple[str, bytes]]]:
    """Yield the non-installed modules: those already imported, and those they import from the script's directory."""
    package_directories = (entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages")))
    installed = (sysconfig.get_path("stdlib"), *package_directories)
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    pending_modules = [
        (name, Path(file).absolute())
        for name, file in files.items()
        if isinstance(file, str)
        and file.endswith(".py")
        and not file.startswith(installed)
        and not is_engine_file(file)
    ]
    seen = {name for name, _ in pending_modules}
    main_package = getattr(sys.modules["__main__"], "__package__", None) or ""  # Set by `python -m`.
    package_parts = main_package.split(".") if main_package else []
    root_directory = Path(files.get("__main__") or "script").absolute().parents[len(package_parts)]
    while pending_modules:
        name, file = pending_modules.pop()
        with suppress(OSError, SyntaxError):
            source = file.read_bytes()
            yield name, (str(file), source)
            for root in (
                {*_find_source_imports(source), *package_parts[:1]} if file.is_relative_to(root_directory) else ()
            ):
                if root in sys.stdlib_module_names or str(files.get(root)).startswith(installed) or root == "tidegate":
                    continue
                for sibling in (*root_directory.glob(f"{root}.py"), *root_directory.glob(f"{root}/**/*.py")):
                    module = ".".join(sibling.relative_to(root_directory).with_suffix("").parts)
                    if (module := module.removesuffix(".__init__")) not in seen:
                        seen.add(module)
                        pending_modules.append((module, sibling))


def select_used_modules(modules: ModuleSources, referenced: Iterable[str], codes: Iterable[CodeType]) -> ModuleSources:
    """Return the `referenced` modules, and those that `codes` or a returned module mention by name."""
    used: ModuleSources = {}
    required, words = set(referenced), {word for code in codes for word in _iter_code_words(code)}
    while new_names := [
        name
        for name in modules.keys() - used.keys() - {"__main__"}
        if name in required or name.rpartition(".")[2] in words or words & _DYNAMIC_IMPORT_NAMES
    ]:
        for name in new_names:
            used[name] = modules[name]
            required.add(name.rpartition(".")[0])
            words |= _find_source_words(modules[name][1])
    return used


def iter_assignments(name: str, source: bytes) -> Iterator[Assignment]:
    """Yield the attributes of a module and its classes that importing `source` on a worker may not reproduce."""
    if not (module := sys.modules.get(name)):
        return
    literals, computed_names = _classify_globals(source)
    for attribute, value in list(vars(module).items()):
        if attribute.startswith("__") or isinstance(value, ModuleType):
            continue
        if isinstance(value, type) and value.__module__ == name and not issubclass(value, Enum):
            members = vars(value).items()
            yield from ((value, key, item) for key, item in members if key[0] != "_" and _is_small_data(item))
        elif attribute in literals:
            if type(value) is not type(literals[attribute]) or not _is_equal(value, literals[attribute]):
                yield module, attribute, value
        elif (
            _is_small_data(value)
            or _is_defined_in_script(value)
            or not {attribute, "*"} & computed_names
            or (attribute in computed_names and is_assigned_by_script(module, attribute))
        ):
            yield module, attribute, value


def is_assigned_by_script(module: ModuleType | type, attribute: str) -> bool:
    """Whether the script, or a cell of the notebook, has a statement such as `module.attribute = ...`."""
    namespace = vars(sys.modules["__main__"])
    sources = namespace.get("_ih") or ["".join(linecache.getlines(namespace.get("__file__") or ""))]  # IPython's cells.
    names = [name for name, value in namespace.items() if value is module]
    return any(re.search(rf"\b{name}\.{attribute}\b[\w., ]*=(?!=)", source) for name in names for source in sources)


def _is_equal(value: Any, literal: Any) -> bool:
    with suppress(ValueError, TypeError):  # An array or a frame among the items has no truth value.
        return bool(value == literal)
    return False


def _is_defined_in_script(value: Any) -> bool:
    return (value if isinstance(value, FunctionType | type) else type(value)).__module__ == "__main__"


def _is_small_data(value: Any) -> bool:
    pending, item_count = [value], 0
    while pending and (item_count := item_count + 1) + len(pending) < _MAX_COMPUTED_VALUE_ITEMS:
        if isinstance(item := pending.pop(), dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list | tuple | set | frozenset):
            pending += item
        elif isinstance(item, SimpleNamespace):
            pending += vars(item).values()
        elif dataclasses.is_dataclass(item) and not isinstance(item, type):
            pending += (getattr(item, field.name, None) for field in dataclasses.fields(item))
        elif not isinstance(item, _SCALAR_TYPES):
            return False
    return not pending


@lru_cache(maxsize=1024)  # A notebook or a test suite bundles the same modules for every job.
def _classify_globals(source: bytes) -> tuple[dict[str, Any], set[str]]:
    """Return the globals that are bound once, to a literal, and the names of the others. `*` is a star import."""
    statements = ast.parse(source).body
    bindings = [name for statement in statements for name in _iter_bound_names(statement)]
    literals = {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                with suppress(ValueError, TypeError):
                    literals[name] = ast.literal_eval(value)
    # A container that the module refers to again may be filled during the import.
    words = [node.id for statement in statements for node in _walk_scope(statement) if isinstance(node, ast.Name)]
    literals = {name: value for name, value in literals.items() if bindings.count(name) == words.count(name) == 1}
    return literals, set(bindings) - literals.keys()


def _walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, without the bodies of functions and classes."""
    yield node
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from _walk_scope(child)


def _iter_bound_names(statement: ast.stmt) -> Iterator[str]:
    for node in _walk_scope(statement):
        match node:
            case ast.Name(name, ast.Store()) | ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.alias(name, alias):
                yield alias or name


def _iter_code_words(code: CodeType) -> Iterator[str]:
    for value in (*code.co_names, *code.co_consts):
        if isinstance(value, CodeType):
            yield from _iter_code_words(value)
        elif isinstance(value, str):
            yield from value.split(".")


@lru_cache(maxsize=1024)
def _find_source_words(source: bytes) -> set[str]:
    return set(re.findall(r"\w+", source.decode(errors="replace")))


@lru_cache(maxsize=1024)
def _find_source_imports(source: bytes) -> set[str]:
    names = set[str]()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
    return {name.partition(".")[0] for name in names}
