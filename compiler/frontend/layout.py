"""Converts symbolic values to and from the words of a shape, and copies them."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from tidegate.compiler import shapes
from tidegate.compiler.deques import get_deque_type
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend.captures import MISSING
from tidegate.compiler.frontend.predicates import FALSE, TRUE, Predicate
from tidegate.compiler.frontend.tracer import Path, Tracer, get_shape
from tidegate.compiler.frontend.values import (
    Choice,
    Constant,
    LibraryObject,
    Mutable,
    Opaque,
    Struct,
    Value,
    build_tuple,
    describe_value,
    get_type,
)
from tidegate.compiler.ir import Node
from tidegate.compiler.shapes import OpaqueShape, ScalarShape, Shape, SingletonShape, StructShape, UnionShape


def get_contents(tracer: Tracer, value: Value) -> Value:
    """Return the `Struct`, or `Choice` of them, of a container or object. Any other value is returned unchanged."""
    if isinstance(value, Mutable):
        return value.cell.value
    if not isinstance(value, Constant) or shapes.is_singleton(value.value):
        return value
    if type(value.value) is deque:
        tracer.captures.watch_container(value.value)
        items = Mutable(list, tracer.create_cell(build_tuple([*map(Constant, value.value)], list)), is_captured=True)
        return Struct(get_deque_type(value.value.maxlen), {"_items": items})
    if not shapes.is_struct_type(get_type(value)):
        return value
    shapes.validate_field_names(names := shapes.get_field_names(instance := value.value))
    if isinstance(instance, tuple | list | dict):
        tracer.captures.watch_container(instance)
        return Struct(type(instance), {name: Constant(instance[name]) for name in names})
    tracer.captures.watch_container(getattr(instance, "__dict__", None))
    return Struct(type(instance), {name: Constant(_read_field(tracer, instance, name)) for name in names})


def _read_field(tracer: Tracer, instance: Any, name: str) -> Any:
    return tracer.captures.read_variable(instance, f"field {name}", lambda: getattr(instance, name, MISSING))


def _list_content_paths(tracer: Tracer, value: Value, predicate: Predicate) -> Iterator[Path]:
    """Yield the alternatives of `value` that are feasible under `predicate`, with objects replaced by contents."""
    if isinstance(contents := get_contents(tracer, value), Choice):
        for condition, alternative in contents.alternatives:
            if (condition := tracer.predicates.intersect_paths(predicate, condition)) != FALSE:
                yield from _list_content_paths(tracer, alternative, condition)
    else:
        yield predicate, contents


def infer_shape(tracer: Tracer, value: Value, predicate: Predicate, depth: int = 0) -> Shape:
    if depth > shapes.MAX_DEPTH:
        raise UnsupportedCodeError(f"a value has more than {shapes.MAX_DEPTH} levels of nesting")
    return shapes.unify_shapes(
        StructShape(
            contents.type,
            tuple(contents.fields),
            tuple(infer_shape(tracer, field, condition, depth + 1) for field in contents.fields.values()),
        )
        if isinstance(contents, Struct) and not issubclass(contents.type, LibraryObject)
        else _get_leaf_shape(contents)
        for condition, contents in _list_content_paths(tracer, value, predicate)
    )


def _get_leaf_shape(value: Value) -> Shape:
    if isinstance(value, Constant) and shapes.is_singleton(value.value):
        return SingletonShape(type(value.value), value.value)
    if (shape := get_shape(value)) is None:
        raise UnsupportedCodeError(f"{describe_value(value)} cannot be stored in columns")
    return shape


def encode_value(tracer: Tracer, value: Value, shape: Shape, predicate: Predicate) -> list[Node]:
    """Return the words of `value`. `shape` must include the result of `infer_shape`."""
    zero, alternatives = tracer.program.add_constant(0), shapes.list_alternatives(shape)
    signatures = list(map(shapes.get_signature, alternatives))
    result = None
    for condition, contents in _list_content_paths(tracer, value, predicate):
        is_struct = isinstance(contents, Struct)
        signature = (contents.type, tuple(contents.fields)) if isinstance(contents, Struct) else None
        tag = signatures.index(signature if is_struct else _get_leaf_shape(contents))
        words = [tracer.program.add_constant(tag)] if isinstance(shape, UnionShape) else []
        for index, alternative in enumerate(alternatives):
            if index != tag:
                words += [zero] * shapes.count_words(alternative)
            elif isinstance(contents, Struct) and isinstance(alternative, StructShape):
                for field, field_shape in zip(contents.fields.values(), alternative.fields):
                    words += encode_value(tracer, field, field_shape, condition)
            elif isinstance(alternative, ScalarShape):
                words.append(tracer.to_word(contents))
        if result is not None:
            selector = tracer.predicates.to_node(condition)
            words = [tracer.apply("select", selector, new, old) for new, old in zip(words, result)]
        result = words
    return [zero] * shapes.count_words(shape) if result is None else result


def decode_value(tracer: Tracer, shape: Shape, words: Iterator[Node], *, is_captured: bool = False) -> Value:
    """Return a value with new objects, which reads its words from `words`."""
    match shape:
        case ScalarShape():
            return tracer.from_word(shape, next(words))
        case SingletonShape():
            return Constant(shape.value)
        case OpaqueShape():
            return Opaque(shape.description)
        case StructShape():
            fields = [decode_value(tracer, field, words, is_captured=is_captured) for field in shape.fields]
            value = tracer.create_object(Struct(shape.type, dict(zip(shape.names, fields))))
            if isinstance(value, Mutable):
                value.is_captured = is_captured
            return value
    tag, remaining, paths = next(words), TRUE, []
    for index, alternative in enumerate(shape.alternatives, 1):
        condition = remaining
        if index < len(shape.alternatives):
            has_tag = tracer.predicates.from_node(tracer.apply("icmp eq", tag, index - 1))
            condition = tracer.predicates.intersect_paths(remaining, has_tag)
        remaining = tracer.predicates.subtract_paths(remaining, condition)
        paths.append((condition, decode_value(tracer, alternative, words, is_captured=is_captured)))
    return tracer.merge_values(paths)


def copy_value(tracer: Tracer, value: Value, depth: int = 0) -> Value:
    """Return a deep copy of `value`."""
    if depth > shapes.MAX_DEPTH:
        raise UnsupportedCodeError(f"a value has more than {shapes.MAX_DEPTH} levels of nesting")

    def copy_contents(contents: Value) -> Value:
        if not isinstance(contents, Struct):
            _get_leaf_shape(contents)
            return contents
        fields = {name: copy_value(tracer, field, depth + 1) for name, field in contents.fields.items()}
        return tracer.create_object(Struct(contents.type, fields))

    return tracer.map_alternatives(
        lambda item: tracer.map_alternatives(copy_contents, get_contents(tracer, item)), value
    )


def iter_objects(tracer: Tracer, value: Value, predicate: Predicate) -> Iterator[Path]:
    """Yield each reference to a mutable object in `value`, which `infer_shape` has accepted, with its predicate."""
    if isinstance(value, Choice):
        for condition, alternative in value.alternatives:
            if (condition := tracer.predicates.intersect_paths(predicate, condition)) != FALSE:
                yield from iter_objects(tracer, alternative, condition)
    elif isinstance(value, Struct):
        for field in value.fields.values():
            yield from iter_objects(tracer, field, predicate)
    elif (contents := get_contents(tracer, value)) is not value:
        if not (isinstance(value, Constant) and isinstance(value.value, tuple)):
            yield predicate, value
        yield from iter_objects(tracer, contents, predicate)


def reject_aliases(tracer: Tracer, values: list[Value], *, allows_captured: bool = False) -> None:
    """Words have no identity, so `values` must reference no object twice, and none that is outside the kernel."""
    references: dict[Any, Predicate] = {}
    for value in values:
        for predicate, instance in iter_objects(tracer, value, tracer.predicate):
            earlier = references.get(
                identity := id(instance.value) if isinstance(instance, Constant) else instance, FALSE
            )
            is_captured = not isinstance(instance, Mutable) or instance.is_captured
            if (is_captured and not allows_captured) or tracer.predicates.intersect_paths(earlier, predicate) != FALSE:
                raise UnsupportedCodeError(
                    f"a state or result holds a {describe_value(instance)} with another reference"
                )
            references[identity] = tracer.predicates.unite_paths(earlier, predicate)
