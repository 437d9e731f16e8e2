"""Indexing, iteration and membership for tuples, lists and dicts, and lookups in captured containers."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from types import FunctionType
from typing import Any

from tidegate.compiler import shapes
from tidegate.compiler.columns import PackedValues, pack_values
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend.arithmetic import INTEGER_TYPES
from tidegate.compiler.frontend.attributes import find_class_attribute
from tidegate.compiler.frontend.comparisons import compare_items, compare_values, evaluate_truth
from tidegate.compiler.frontend.foreign_calls import (
    are_immutable_constants,
    call_native,
    call_python,
    fold_constants,
    is_immutable,
    is_plain_enum,
)
from tidegate.compiler.frontend.layout import decode_value, get_contents
from tidegate.compiler.frontend.tracer import Tracer
from tidegate.compiler.frontend.values import (
    NONE_VALUE,
    Choice,
    Constant,
    Generator,
    Mutable,
    Scalar,
    Struct,
    Value,
    build_tuple,
    describe_value,
    get_type,
)
from tidegate.compiler.memory import get_address, to_words
from tidegate.compiler.state_table import KEY, StateTable

_MAX_LINEAR_SEARCH_KEYS = 8
_MAX_UNROLLED_RANGE = 32


def _find_method(tracer: Tracer, value: Value, name: str) -> Any:
    return find_class_attribute(tracer, get_type(value), name)


def is_sequence(value: Value) -> bool:
    value_type = get_type(value)
    return issubclass(value_type, tuple | list) and shapes.is_struct_type(value_type)


def create_list(tracer: Tracer, items: list[Value], list_type: type = list) -> Value:
    return tracer.create_object(build_tuple(items, list_type))


def modify_list(tracer: Tracer, target: Value, modify_items: Callable[[list[Value]], Value | None]) -> Value:
    """Let `modify_items` change the items of the list `target`. An IndexError abandons the record."""

    def modify_fields(fields: dict[Any, Value]) -> Value:
        items = list(fields.values())
        try:
            result = modify_items(items)
        except IndexError:
            return tracer.abandon_path()
        fields.clear()
        fields.update(enumerate(items))
        return result or NONE_VALUE

    return tracer.modify_object(target, modify_fields)


def iterate_value(tracer: Tracer, iterable: Value, visit_item: Callable[[Value], None]) -> None:
    def visit_items(items: Sequence[Value]) -> Value:
        for item in items:
            if tracer.predicate:
                visit_item(item)
        return NONE_VALUE

    def iterate_alternative(value: Value) -> Value:
        if isinstance(value, Generator):
            if value.is_consumed:
                raise UnsupportedCodeError("a generator is used twice")
            value.is_consumed = True
            value.run(visit_item)
        elif isinstance(method := _find_method(tracer, value, "__iter__"), FunctionType):
            iterate_value(tracer, tracer.call_function(method, value), visit_item)
        elif (
            isinstance(value, Constant)
            and type(value.value) in (range, str)
            and len(value.value) <= _MAX_UNROLLED_RANGE
        ):
            visit_items(list(map(Constant, value.value)))
        elif get_type(value) in (range, str):
            iterate_value(tracer, tracer.call_function(method, value), visit_item)
        elif is_sequence(value) and isinstance(contents := get_contents(tracer, value), Choice):
            _iterate_by_position(tracer, contents, visit_item)
            _validate_unchanged(value, contents)
        elif is_sequence(value) or get_type(value) is dict:
            iterate_contents(tracer, value, lambda struct: visit_items(_list_iterated_items(struct)))
        else:
            tracer.reject_operands("iteration", value)
        return NONE_VALUE

    tracer.map_alternatives(iterate_alternative, iterable)


def _iterate_by_position(tracer: Tracer, contents: Choice, visit_item: Callable[[Value], None]) -> None:
    """Visit each position of a list of several lengths once. A loop for each length would need quadratic code."""
    for position in count():
        structs: list[tuple[int, Any]] = tracer.list_paths(contents)
        paths = [(predicate, struct.fields[position]) for predicate, struct in structs if position in struct.fields]
        if not paths:
            return
        tracer.run_branches(
            tracer.predicates.unite_paths(*(predicate for predicate, _ in paths)),
            lambda paths=paths: visit_item(tracer.merge_values(paths)) or NONE_VALUE,  # type: ignore[misc, func-returns-value]
            lambda: NONE_VALUE,
        )


def iterate_contents(tracer: Tracer, container: Value, visit_struct: Callable[[Struct], Value]) -> None:
    tracer.map_alternatives(visit_struct, contents := get_contents(tracer, container))
    _validate_unchanged(container, contents)


def _validate_unchanged(container: Value, contents: Value) -> None:
    if isinstance(container, Mutable) and container.cell.value is not contents:
        raise UnsupportedCodeError(f"a {describe_value(container)} changes during a loop over it")


def _list_iterated_items(struct: Struct) -> list[Value]:
    return list(map(Constant, struct.fields)) if struct.type is dict else list(struct.fields.values())


def use_items(tracer: Tracer, iterable: Value, use_list: Callable[[list[Value]], Value]) -> Value:
    """Call `use_list` with the items of `iterable`, once for each length that it can have."""

    def use_alternative(value: Value) -> Value:
        if not is_sequence(value) or isinstance(_find_method(tracer, value, "__iter__"), FunctionType):
            items = create_list(tracer, [])
            with tracer.use_handlers(()):  # CPython may use the earlier items before it computes one that raises.
                iterate_value(tracer, value, lambda item: append_item(tracer, items, item))
            value = items
        return tracer.map_alternatives(
            lambda struct: use_list(list(struct.fields.values())), get_contents(tracer, value)
        )

    return tracer.map_alternatives(use_alternative, iterable)


def append_item(tracer: Tracer, target: Value, item: Value) -> None:
    modify_list(tracer, target, lambda items: items.append(item))


def search_keys(
    tracer: Tracer, keys: Sequence[Value], key: Value, if_found: Callable[[int], Value], if_missing: Callable[[], Value]
) -> Value:
    """Compare `key` with each of `keys`, and call `if_found` with the index of the first one that is equal."""
    paths = []
    for index, candidate in enumerate(keys):
        is_equal = compare_items(tracer, candidate, key)
        remaining = tracer.predicates.subtract_paths(tracer.predicate, is_equal)
        tracer.predicate = tracer.predicates.intersect_paths(tracer.predicate, is_equal)
        if tracer.predicate:
            result = if_found(index)
            paths.append((tracer.predicate, result))
        tracer.predicate = remaining
    result = if_missing() if tracer.predicate else NONE_VALUE
    return tracer.join_paths([*paths, (tracer.predicate, result)])


def find_entry(
    tracer: Tracer, container: Value, key: Value, if_missing: Callable[[], Value], *, reads_value: bool = True
) -> Value:
    """Return `container[key]` for a dict or, unless `reads_value`, True if a dict or set contains `key`."""
    _validate_hashable(tracer, key)
    if isinstance(container, Constant):
        tracer.captures.watch_container(entries := container.value)
        if not all(map(_is_supported_key, entries)):
            raise UnsupportedCodeError(f"a captured {describe_value(container)} has a key of an unsupported type")
        values = list(entries.values()) if reads_value else []
        if are_immutable_constants(key) and isinstance(key, Constant) and key.value == key.value:
            if key.value not in entries:
                return if_missing()
            return Constant(entries[key.value] if reads_value else True)
        if len(entries) > _MAX_LINEAR_SEARCH_KEYS and all(map(is_immutable, entries)):
            index = _find_index(tracer, list(entries), key)
            return tracer.run_branches(
                evaluate_truth(tracer, compare_values(tracer, operator.lt, index, Constant(0))),
                if_missing,
                lambda: _load_constant(tracer, values, index) if reads_value else Constant(True),
            )
        keys = list(map(Constant, entries))
        return search_keys(
            tracer, keys, key, lambda index: Constant(values[index] if reads_value else True), if_missing
        )

    def search_struct(struct: Struct) -> Value:
        fields = list(struct.fields.values())
        keys = _list_iterated_items(struct)
        return search_keys(
            tracer, keys, key, lambda index: fields[index] if reads_value else Constant(True), if_missing
        )

    return tracer.map_alternatives(search_struct, get_contents(tracer, container))


def _validate_hashable(tracer: Tracer, key: Value) -> None:
    for _, value in tracer.list_paths(key):
        if isinstance(value, Struct) and value.type is tuple:
            for field in value.fields.values():
                _validate_hashable(tracer, field)
        elif not (isinstance(value, Scalar) or (isinstance(value, Constant) and _is_supported_key(value.value))):
            raise UnsupportedCodeError(f"{describe_value(value)} is not supported as a key")


def _is_supported_key(key: Any) -> bool:
    return is_immutable(key) or is_plain_enum(key)


def _find_index(tracer: Tracer, keys: list[Any], key: Value) -> Value:
    """Return the index of `key` in `keys`, or -1."""
    if any(item != item or (type(item) is tuple and any(part != part for part in item)) for item in keys):
        raise UnsupportedCodeError("a captured container has NaN as a key")
    index_by_key = {item: index for index, item in reversed(list(enumerate(keys)))}

    def search_alternative(value: Value) -> Value:
        packed_keys = _pack_distinct_keys(keys) if len(index_by_key) == len(keys) else None
        if not (isinstance(value, Scalar) and packed_keys and value.shape == packed_keys.shape):
            return call_python(tracer, index_by_key.get, shapes.INT, value, Constant(-1))
        table = StateTable({KEY: packed_keys.shape})
        table.find_slots(packed_keys)
        tracer.program.referenced_objects.append(table)
        arguments = Constant(get_address(table.header)), value, Constant(int(get_type(value) is str))
        return call_native(tracer, "find_word", shapes.INT, *arguments)

    return tracer.map_alternatives(search_alternative, key)


def _pack_distinct_keys(keys: list[Any]) -> PackedValues | None:
    """Return None unless `keys` are all ints, or all strs, that can be packed."""
    with suppress(UnsupportedCodeError):
        if (packed := pack_values(keys)).shape in (shapes.INT, shapes.STR):
            return packed
    return None


def _load_constant(tracer: Tracer, values: list[Any], index: Value) -> Value:
    """Return `values[index]` from a copy in native memory. On the current path, `index` must be in range."""
    pending = [values]
    packed = pack_values(values)
    for container in pending:  # `pack_values` has verified that there is no cycle.
        for item in container:
            if not shapes.is_singleton(item) and type(item) not in shapes.SCALAR_TYPES:
                struct = get_contents(tracer, Constant(item))
                assert isinstance(struct, Struct)
                pending.append([field.value for field in struct.fields.values() if isinstance(field, Constant)])
    columns = [to_words(column, tracer.program.referenced_objects) for column in packed.columns]

    def load_row(row: Value) -> Value:
        offset = tracer.apply("mul", tracer.apply("select", tracer.get_predicate_node(), tracer.to_node(row), 0), 8)
        addresses = [tracer.apply("add", offset, column.ctypes.data) for column in columns]
        words = (tracer.program.add_node("load_word", "i64", address) for address in addresses)
        return decode_value(tracer, packed.shape, words, is_captured=True)

    return tracer.map_alternatives(load_row, index)


def get_item(tracer: Tracer, container: Value, index: Value) -> Value:
    def get_from_alternative(value: Value, key: Value) -> Value:
        if are_immutable_constants(value, key):
            return fold_constants(tracer, operator.getitem, value, key)
        method = _find_method(tracer, value, "__getitem__")
        if isinstance(method, FunctionType) or get_type(value) is str:
            return tracer.call_function(method, value, key)
        if get_type(value) is dict:
            return find_entry(tracer, value, key, partial(tracer.raise_exception, KeyError))
        if not is_sequence(value):
            return tracer.reject_operands("indexing", value)
        if isinstance(value, Constant) and isinstance(key, Scalar) and key.shape == shapes.INT and value.value:
            tracer.captures.watch_container(items := value.value)
            row = tracer.apply(
                "select", tracer.apply("icmp slt", key.node, 0), tracer.apply("add", key.node, len(items)), key.node
            )
            tracer.raise_if(tracer.apply("icmp uge", row, len(items)), IndexError)
            return _load_constant(tracer, list(items), Scalar(shapes.INT, row))
        return tracer.map_alternatives(lambda struct: _index_struct(tracer, struct, key), get_contents(tracer, value))

    return tracer.map_alternatives(get_from_alternative, container, index)


def _index_struct(tracer: Tracer, struct: Struct, key: Value) -> Value:
    items = list(struct.fields.values())
    if isinstance(key, Constant) and type(key.value) is slice and is_immutable(key.value):
        try:
            return create_list(tracer, items[key.value], list if struct.type is list else tuple)
        except TypeError, ValueError:
            return tracer.abandon_path()
    return _resolve_index(tracer, len(items), key, items.__getitem__)


def _resolve_index(tracer: Tracer, length: int, key: Value, use_index: Callable[[int], Value]) -> Value:
    if get_type(key) not in INTEGER_TYPES:
        return tracer.reject_operands("an index", key)
    indices, raise_index_error = range(-length, length), partial(tracer.raise_exception, IndexError)
    if isinstance(key, Constant):
        return use_index(key.value) if key.value in indices else raise_index_error()
    return search_keys(tracer, list(map(Constant, indices)), key, lambda n: use_index(indices[n]), raise_index_error)


def set_item(tracer: Tracer, container: Value, index: Value, item: Value) -> Value:
    def set_field(target: Value, name: Any) -> Value:
        return tracer.modify_object(target, lambda fields: fields.update({name: item}) or NONE_VALUE)

    def set_in_struct(target: Value, key: Value, struct: Struct) -> Value:
        names = list(struct.fields)
        if struct.type is list:
            return _resolve_index(tracer, len(names), key, lambda position: set_field(target, names[position]))
        if isinstance(key, Constant):
            shapes.validate_field_names((key.value,))
            return set_field(target, key.value)
        _validate_hashable(tracer, key)
        keys = _list_iterated_items(struct)
        if not keys:
            raise UnsupportedCodeError("the keys of a dict depend on the data")
        return search_keys(tracer, keys, key, lambda position: set_field(target, names[position]), tracer.abandon_path)

    def set_in_alternative(target: Value, key: Value) -> Value:
        if isinstance(method := _find_method(tracer, target, "__setitem__"), FunctionType):
            return tracer.call_function(method, target, key, item)
        if get_type(target) not in (list, dict):
            return tracer.reject_operands("item assignment", target)
        if not isinstance(target, Mutable):
            return set_field(target, key)  # Raises, because the object is shared.
        return tracer.map_alternatives(lambda struct: set_in_struct(target, key, struct), target.cell.value)

    return tracer.map_alternatives(set_in_alternative, container, index)


def delete_slice(tracer: Tracer, target: Value, *bounds: Any) -> Value:
    has_constant_bounds = are_immutable_constants(*bounds) and all(
        get_type(bound) in (int, type(None)) for bound in bounds
    )
    if get_type(target) is not list or not has_constant_bounds or bounds[-1].value == 0:
        return tracer.reject_operands("deleting this slice", target)
    indices = slice(*(bound.value for bound in bounds))
    return modify_list(tracer, target, lambda items: items.__delitem__(indices))


def contains_item(tracer: Tracer, container: Value, item: Value) -> Value:
    def search_items(items: list[Value]) -> Value:
        return search_keys(tracer, items, item, lambda _: Constant(True), lambda: Constant(False))

    def search_alternative(value: Value) -> Value:
        method = _find_method(tracer, value, "__contains__")
        if isinstance(method, FunctionType) or get_type(value) in (str, range):
            return tracer.to_bool(evaluate_truth(tracer, tracer.call_function(method, value, item)))
        is_scalar = all(isinstance(key, Scalar) or are_immutable_constants(key) for _, key in tracer.list_paths(item))
        is_searchable = isinstance(value, Constant) and type(value.value) in (tuple, list) and is_scalar
        if get_type(value) in (dict, set, frozenset) or (is_searchable and is_immutable(tuple(value.value))):  # type: ignore[union-attr]
            return find_entry(tracer, value, item, lambda: Constant(False), reads_value=False)
        return use_items(tracer, value, search_items) if is_sequence(value) else tracer.reject_operands("in", value)

    return tracer.map_alternatives(search_alternative, container)


def is_choice_of(tracer: Tracer, value: Value, *types: type) -> bool:
    """Return whether every feasible alternative of `value` has one of `types`."""
    paths = tracer.list_paths(value) if isinstance(value, Choice) else [(tracer.predicate, value)]
    return all(get_type(alternative) in types for _, alternative in paths)
