"""Encodes packed values for pickling in bulk. Checkpoints store the encoding, so its form cannot change."""

import copy
from collections import deque
from typing import Any

import numpy as np

from tidegate.compiler.columns import PackedValues, build_structs
from tidegate.compiler.deques import Deque
from tidegate.compiler.shapes import STR, ScalarShape, SingletonShape, StructShape, get_field_names


def encode_values(values: PackedValues) -> tuple[Any, ...]:
    """A struct's type is stored as a prototype: an instance in which field `n` is `slice(n)`.

    So if the class gains or loses a field, whatever adapts its pickled instances also adapts these values.

    >>> from tidegate.compiler.columns import pack_values
    >>> decode_values(encode_values(pack_values([{"a": "é"}, None, (1.5, True)])))
    [{'a': 'é'}, None, (1.5, True)]
    """
    match shape := values.shape:
        case ScalarShape() if shape == STR:
            return "strings", values.to_list()
        case ScalarShape():
            return "scalars", shape.type, shape.timezone, np.asarray(values.columns[0], "<i8").tobytes()
        case SingletonShape():
            return "singleton", shape.value, len(values)
        case StructShape() if issubclass(shape.type, Deque):
            return "deques", shape.type.maxlen, encode_values(values.split_parts()[0])
        case StructShape():
            [prototype] = build_structs(shape.type, shape.names, [[slice(n)] for n in range(len(shape.names))], 1)
            return "struct", prototype, list(map(encode_values, values.split_parts())), len(values)
    parts = [(rows.astype("<u4").tobytes(), encode_values(part)) for rows, part in values.iter_alternatives()]
    return "union", [(b"", parts[0][1])] if len(parts) == 1 else parts, len(values)


def decode_values(encoded: tuple[Any, ...]) -> list[Any]:
    match encoded:
        case "strings", strings:
            return list(strings)
        case "scalars", scalar_type, timezone, content:
            words = np.frombuffer(content, "<i8")
            return PackedValues(ScalarShape(scalar_type, timezone), [words], len(words)).to_list()
        case "singleton", value, length:
            return [value] * int(length)
        case "deques", maxlen, lists:
            return [deque(items, maxlen) for items in decode_values(lists)]
        case "struct", prototype, fields, length:
            names, is_indexed = get_field_names(prototype), isinstance(prototype, tuple | list | dict)
            items = (prototype[name] if is_indexed else getattr(prototype, name) for name in names)
            columns = [
                decode_values(fields[item.stop])
                if type(item) is slice
                else [copy.deepcopy(item) for _ in range(length)]
                for item in items
            ]
            return build_structs(type(prototype), names, columns, length)
        case "union", [(_, only_part)], _:
            return decode_values(only_part)
    _, parts, length = encoded
    values = np.empty(length, object)
    for rows, part in parts:
        values[np.frombuffer(rows, "<u4")] = np.fromiter(decode_values(part), object)
    return values.tolist()  # type: ignore[no-any-return]
