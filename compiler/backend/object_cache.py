"""Caches the object code of native functions beside their bytecode. A read-only directory caches nothing."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from hashlib import blake2b
from importlib.util import cache_from_source
from pathlib import Path
from types import FunctionType

_TRANSLATOR_FILES = ("jit.py", "native_functions.py")


def get_object_code(functions: Sequence[FunctionType], target: str, compile_functions: Callable[[], bytes]) -> bytes:
    """A file starts with a digest of the inputs and of its own content, so a stale or damaged one is replaced."""
    digest = blake2b(repr([target, *_describe_functions(functions)]).encode())
    for name in _TRANSLATOR_FILES:
        digest.update(Path(__file__).with_name(name).read_bytes())

    def sign_code(object_code: bytes) -> bytes:
        (signature := digest.copy()).update(object_code)
        return signature.digest() + object_code

    path = Path(cache_from_source(functions[0].__code__.co_filename)).with_suffix(f".{functions[0].__name__}.o")
    with suppress(OSError):
        if (content := path.read_bytes()) == sign_code(content[digest.digest_size :]):
            return content[digest.digest_size :]
    object_code = compile_functions()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        (temporary_path := path.with_suffix(f".{os.getpid()}")).write_bytes(sign_code(object_code))
        temporary_path.replace(path)
    return object_code


def _describe_functions(functions: Sequence[FunctionType]) -> Iterator[object]:
    """Yield the code of `functions` and of all that they call, and the constants and instructions that it names."""
    yield len(pending := list(functions))
    for function in pending:
        code = function.__code__
        yield code.co_name, code.co_code, code.co_consts, code.co_names, code.co_argcount
        for value in map(function.__globals__.get, code.co_names):
            if not isinstance(value, FunctionType):
                yield value
            elif value not in pending:
                pending.append(value)
