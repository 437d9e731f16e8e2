"""Variable lookup: locals, enclosing functions, closure cells, globals and built-ins."""

import ast
import sys
from collections.abc import Iterable
from pathlib import Path
from types import CellType, FunctionType
from typing import Any, cast

from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend.captures import MISSING
from tidegate.compiler.frontend.tracer import Tracer
from tidegate.compiler.frontend.values import Choice, Constant, Value

UNBOUND = Constant(object())
_LIBRARY_PACKAGES = sys.stdlib_module_names | {"tidegate"}


class Scope:
    def __init__(
        self, tracer: Tracer, function: FunctionType, names: Iterable[str], parent: Scope | None = None
    ) -> None:
        """`function` is the outermost enclosing function, which exists outside the kernel."""
        self._tracer, self._function, self._parent = tracer, function, parent
        self._cells = {name: tracer.create_cell(UNBOUND) for name in sorted(names)}

    def create_child(self, names: Iterable[str]) -> Scope:
        return Scope(self._tracer, self._function, names, self)

    def write_variable(self, name: str, value: Value) -> Value:
        self._tracer.write_cell(self._cells[name], value)
        return value

    def read_variable(self, name: str) -> Value:
        tracer, function = self._tracer, self._function
        if name.startswith("__") and not name.endswith("__"):
            raise UnsupportedCodeError(f"the private name {name} is not supported")
        if name in self._cells:
            paths = tracer.list_paths(value := self._cells[name].value)
            if any(item is UNBOUND for _, item in paths):
                return tracer.map_alternatives(lambda item: tracer.abandon_path() if item is UNBOUND else item, value)
            return paths[0][1] if len(paths) == 1 else Choice(paths)
        if self._parent:
            return self._parent.read_variable(name)
        if name in function.__code__.co_freevars and function.__closure__:
            cell = function.__closure__[function.__code__.co_freevars.index(name)]
            captured = tracer.captures.read_variable(cell, name, lambda: _read_closure_cell(cell))
        else:
            namespace, built_ins = function.__globals__, cast(Any, function).__builtins__
            captured = tracer.captures.read_variable(
                namespace, name, lambda: namespace.get(name, built_ins.get(name, MISSING))
            )
        if captured is MISSING:
            raise UnsupportedCodeError(f"the name {name} is not defined")
        return Constant(captured)

    @property
    def is_method_body(self) -> bool:
        """Whether `super()` without arguments is valid here."""
        code = self._function.__code__
        return not self._parent and "__class__" in code.co_freevars and code.co_argcount > 0

    @property
    def first_parameter(self) -> str:
        return self._function.__code__.co_varnames[0]

    @property
    def is_library(self) -> bool:
        return str(self._function.__module__).partition(".")[0] in _LIBRARY_PACKAGES

    def locate_error(self, error: UnsupportedCodeError, node: ast.expr | ast.stmt) -> None:
        """Attribute `error` to `node`, unless it has a location or the function is not the user's."""
        path = self._function.__code__.co_filename
        if not error.location and not self.is_library:
            error.location = f"{Path(path).name}:{node.lineno}"


def _read_closure_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING
