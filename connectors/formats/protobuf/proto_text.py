"""Compiles a schema in .proto text with `protoc`, for registries that cannot return its descriptor."""

import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorSet

from tidegate.state.optional_dependencies import require_module

# Comments and other strings are matched too, so that an import inside one is skipped.
_IMPORT_PATTERN = re.compile(
    r"""//[^\n]*|/\*.*?\*/|\bimport\s*(?:public|weak)?\s*["']([^"']+)["']|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""", re.S
)
_FILE_NAME = "registered-schema.proto"


def list_imports(text: str) -> list[str]:
    """Return the names of the files that `text` imports.

    >>> list_imports('import public "a.proto"; // import "b.proto";')
    ['a.proto']
    """
    return list(filter(None, _IMPORT_PATTERN.findall(text)))


def compile_text(text: str, imports: Iterable[Any]) -> Any:
    """Return a `FileDescriptorProto`, or raise `ValueError`. `imports` has that of every direct or indirect import."""
    require_module("grpc_tools", "protobuf")
    with TemporaryDirectory() as directory:
        Path(directory, _FILE_NAME).write_text(text, "utf-8")
        Path(directory, "imports").write_bytes(FileDescriptorSet(file=imports).SerializeToString())
        options = ["--proto_path=.", "--descriptor_set_in=imports", "--descriptor_set_out=output", _FILE_NAME]
        command = [sys.executable, "-m", "grpc_tools.protoc", *options]
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode:
            raise ValueError(result.stderr.strip()[:1000])
        return FileDescriptorSet.FromString(Path(directory, "output").read_bytes()).file[0]
