"""The input columns that the Python functions of a compiled step need."""

from typing import Any

from tidegate.compiler.field_usage import find_used_fields
from tidegate.planner.logical import ColumnSet, LogicalNode
from tidegate.planner.nodes import stateful, stateless, windows
from tidegate.runtime.fields import Field
from tidegate.runtime.windows.folds import InitialValueFold, UserAggregateFold


def find_function_columns(node: LogicalNode, output_columns: ColumnSet) -> ColumnSet:
    """Like `node.get_required_columns`, with each function's source taken into account."""
    match node:
        case stateless.PythonMap() | stateless.PythonFlatMap():
            return _find_columns(node, node.function)
        case stateless.Filter():
            return _add_field_columns(node, [node.predicate], output_columns)
        case stateless.KeyBy():
            return _add_field_columns(node, list(node.keys), output_columns)
        case stateful.PythonProcess(spec=spec) if len(spec.functions) == 1 and not spec.in_order:
            return None if spec.call_style == "filter" else _find_columns(node, spec.functions[0])
        case windows.PythonWindow(fold=InitialValueFold() as fold):
            return _find_columns(node, fold._function, position=1)
        case windows.PythonWindow(fold=UserAggregateFold() as aggregate):
            return _find_columns(node, aggregate._function.add)
    return node.get_required_columns(output_columns)


def _find_columns(node: LogicalNode, function: Any, position: int = 0) -> ColumnSet:
    """A name that is not exactly a column's can be a method of the row, or match a column loosely."""
    names, schema = find_used_fields(function, position), set(node.input_properties.schema or ())
    return names if names is not None and names <= schema - {"get", "keys"} else None


def _add_field_columns(node: LogicalNode, fields: list[Field], columns: ColumnSet) -> ColumnSet:
    for field in fields:
        names = field.get_required_columns() if field.columnar else _find_columns(node, field.spec)
        if names is None or columns is None:
            return None
        columns |= names
    return columns
