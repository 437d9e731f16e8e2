"""Serializes a job's code for its workers, which never run the user's script.

Objects defined in the script are pickled by value, with cloudpickle. Other user modules are sent as source. Classes are
then registered by name, so that records and state can use standard pickle and contain no code. The code can hold a
password and is stored with the checkpoints, so it is encrypted.
"""

import dataclasses
import dis
import hashlib
import hmac
import importlib.util
import io
import marshal
import os
import pickle
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import PathFinder
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import msgspec
import polars as pl
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from tidegate.runtime.context import OperatorContext
from tidegate.runtime.errors import PlanError, TidegateError, build_missing_module_error, format_user_traceback
from tidegate.runtime.operator import Operator
from tidegate.runtime.rows import Row, get_row_type
from tidegate.runtime.sink import Sink
from tidegate.runtime.version import VERSION, check_plan_version
from tidegate.runtime.wire.messages import CodeBundle
from tidegate.runtime.wire.module_loader import (
    ModuleSources,
    add_to_main_module,
    install_modules,
    share_code_with_child_processes,
)
from tidegate.runtime.wire.user_modules import (
    Assignment,
    is_assigned_by_script,
    iter_assignments,
    iter_user_modules,
    select_used_modules,
)
from tidegate.state import pickling
from tidegate.state.envelope import FORMAT_VERSION

_NONCE_BYTES = 12


@dataclass
class ExecutablePlan:
    factories: dict[str, Callable[[OperatorContext], Operator]]  # By step.
    dead_letter_sink: Callable[[str], Sink[Any]]


class _Payload(msgspec.Struct):
    pickled: bytes  # The plan, the assignments to modules, and the definitions that were pickled by value.
    modules: ModuleSources
    path: list[str]
    argv: list[str]
    cwd: str
    packages: list[str]  # Packages imported inside the job's functions.


def get_runtime_versions() -> dict[str, str]:
    """Return the versions that must match. Code pickled under other versions may crash or behave differently."""
    python_version = platform.python_version().rpartition(".")[0]
    return {"Tidegate": VERSION, "Python": python_version, "Polars": pl.__version__, "format": str(FORMAT_VERSION)}


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles code, and records the classes and functions that it pickles by value."""

    def __init__(self) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, protocol=5)
        self.pickled_by_value: list[Any] = []
        self.module_names: set[str] = set()  # The modules that the pickle refers to.
        self.digest = hashlib.sha256()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and issubclass(obj, Row) and obj is not Row:
            return get_row_type, (obj._columns,)
        if obj is dataclasses.MISSING:  # A copy would look like a field's default.
            return getattr, (dataclasses, "MISSING")
        if isinstance(obj, CodeType):  # cloudpickle would drop the file name, which tracebacks need.
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, ModuleType | FunctionType | type):
            self.module_names.add(obj.__name__ if isinstance(obj, ModuleType) else obj.__module__)
        reduced = super().reducer_override(obj)
        if reduced is not NotImplemented and isinstance(obj, type) and obj.__module__ != "builtins":
            pickling.register_class(obj)
            self.pickled_by_value.append(obj)
            return _reduce_struct_class(obj) if issubclass(obj, msgspec.Struct) else reduced
        if reduced is not NotImplemented and isinstance(obj, FunctionType):
            self.pickled_by_value.append(obj)
            self.digest.update(_serialize_code_for_digest(obj.__code__))
        return reduced


def bundle_code(plan: ExecutablePlan, secret: bytes) -> tuple[CodeBundle, str]:
    """Return the encrypted code for the workers, and a digest that changes when the user edits it."""
    pickler, all_modules = CodePickler(), dict(iter_user_modules())
    pickler.dump(plan)
    modules: ModuleSources = {}
    # An assigned value can refer to further modules.
    while new_names := select_used_modules(all_modules, pickler.module_names, _list_codes(pickler)).keys() - modules:
        modules |= {name: all_modules[name] for name in sorted(new_names)}
        pickler.dump(
            [each for name in sorted(new_names) for each in _iter_picklable_assignments(name, modules[name][1])]
        )
    pickler.dump(tuple(pickler.pickled_by_value))
    if "__main__" in pickler.module_names & all_modules.keys():
        modules["__main__"] = all_modules["__main__"]  # For tracebacks.
    for name, (_, source) in sorted(all_modules.items()):
        pickler.digest.update(name.encode() + source)
    imported = {name for code in _list_codes(pickler) for name in _iter_bytecode_imports(code)}
    packages = sorted(name for name in imported - {"__main__"} if PathFinder.find_spec(name))
    path = [os.path.abspath(entry) for entry in sys.path]
    payload = _Payload(pickler.file.getvalue(), modules, path, sys.argv, os.getcwd(), packages)
    nonce = os.urandom(_NONCE_BYTES)
    encrypted = nonce + _create_cipher(secret).encrypt(nonce, msgspec.msgpack.encode(payload), None)
    return CodeBundle(get_runtime_versions(), encrypted), pickler.digest.hexdigest()


def load_code_bundle(code: CodeBundle, secret: bytes) -> ExecutablePlan:
    """Load a job into a worker process. This modifies global state, so the process cannot run another job."""
    check_plan_version(code.versions)
    for name, version in get_runtime_versions().items():
        if code.versions.get(name) != version:
            raise TidegateError(
                f"The job was submitted with {name} {code.versions.get(name)}, but {platform.node()} has {version}. "
                "Use the same version on every host."
            )
    payload = _decrypt_payload(code.encrypted, secret)
    sys.modules["__main__"] = ModuleType("__main__")
    sys.argv = payload.argv
    sys.path += [entry for entry in payload.path if entry not in sys.path]
    install_modules(payload.modules)
    with suppress(OSError):
        os.chdir(payload.cwd)
    if missing := [name for name in payload.packages if name not in sys.modules and not importlib.util.find_spec(name)]:
        raise build_missing_module_error(missing[0])
    try:
        unpickler = pickle.Unpickler(io.BytesIO(payload.pickled))
        plan: ExecutablePlan = unpickler.load()
        while isinstance(items := unpickler.load(), list):
            for owner, name, value in items:
                setattr(owner, name, value)
    except ModuleNotFoundError as error:
        raise build_missing_module_error(error.name) from None
    except Exception as error:
        raise TidegateError(f"The job cannot be loaded on {platform.node()}\n{format_user_traceback(error)}") from None
    for definition in items:
        if isinstance(definition, type):
            pickling.register_class(definition)
        add_to_main_module(definition)
    if payload.modules or items:
        share_code_with_child_processes(payload.modules)
    return plan


def _create_cipher(secret: bytes) -> AESGCM:
    return AESGCM(hmac.digest(secret, b"plan", "sha256"))


def _decrypt_payload(encrypted: bytes, secret: bytes) -> _Payload:
    try:
        plaintext = _create_cipher(secret).decrypt(encrypted[:_NONCE_BYTES], encrypted[_NONCE_BYTES:], None)
    except InvalidTag:
        raise TidegateError(
            "The job's stored code is encrypted with another secret than the cluster has now. The job keeps its "
            "checkpoint: continue it with `tidegate submit --resume SCRIPT`."
        ) from None
    return msgspec.msgpack.decode(plaintext, type=_Payload)


def _list_codes(pickler: CodePickler) -> list[CodeType]:
    return [each.__code__ for each in pickler.pickled_by_value if isinstance(each, FunctionType)]


def _iter_picklable_assignments(module_name: str, source: bytes) -> Iterator[Assignment]:
    for assignment in iter_assignments(module_name, source):
        try:
            CodePickler().dump(assignment)
        except Exception as error:
            if is_assigned_by_script(*assignment[:2]):  # Otherwise the module has, as for a lazy connection.
                raise PlanError(
                    f"The script sets {module_name}.{assignment[1]} to a value that cannot be sent to a worker: "
                    f"{error}. Create it when the module is imported, or in the open() method of a callable object."
                ) from None
        else:
            yield assignment


def _iter_bytecode_imports(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME" and instruction.argval:
            yield instruction.argval.partition(".")[0]
        elif isinstance(instruction.argval, CodeType):
            yield from _iter_bytecode_imports(instruction.argval)


def _serialize_code_for_digest(code: CodeType) -> bytes:
    """Serialize bytecode, names and constants. The source location is omitted: it varies between notebook runs."""
    constants = (
        _serialize_code_for_digest(value)
        if isinstance(value, CodeType)
        else sorted(map(repr, value))
        if type(value) is frozenset
        else value
        for value in code.co_consts
    )
    return repr((code.co_code, code.co_names, *constants)).encode()


def _reduce_struct_class(cls: type[msgspec.Struct]) -> tuple[Any, ...]:
    """cloudpickle would rebuild a Struct class without its fields."""
    config = cls.__struct_config__
    options = {name: getattr(config, name) for name in ("frozen", "eq", "order", "array_like", "tag", "tag_field")}
    fields = [(f.name, f.type, f.default, f.default_factory, f.encode_name) for f in msgspec.structs.fields(cls)]
    kw_only = len(cls.__match_args__) < len(fields)
    method_types = (FunctionType, property, classmethod, staticmethod)
    members = {
        name: member
        for name, member in vars(cls).items()
        if name not in cls.__struct_fields__
        and "annotate" not in name
        and (name[:2] != "__" or isinstance(member, method_types))
    }
    hook = {"__post_init__": _post_init} if "__post_init__" in members else {}
    members["_user_post_init"] = members.pop("__post_init__", None)
    constructor_args = (
        cls.__name__,
        cls.__qualname__,
        cls.__module__,
        cls.__bases__,
        fields,
        {**options, "kw_only": kw_only},
        hook,
    )
    # Methods are set last: they may refer to `cls`.
    return (
        _build_struct,
        constructor_args,
        members,
        None,
        None,
        _set_members,
    )


def _build_struct(
    name: str, qualname: str, module: str, bases: Any, fields: list[Any], options: dict[str, Any], hook: dict[str, Any]
) -> type:
    specs = [
        (field, field_type, msgspec.field(default=default, default_factory=factory, name=encoded))  # type: ignore[call-overload]
        for field, field_type, default, factory, encoded in fields
    ]
    return msgspec.defstruct(
        name, specs, bases=bases, module=module, namespace={"__qualname__": qualname, **hook}, **options
    )


def _set_members(cls: type, members: dict[str, Any]) -> None:
    for name, member in members.items():
        if member is not None or name != "_user_post_init":
            setattr(cls, name, member)


def _post_init(self: Any) -> None:
    self._user_post_init()
