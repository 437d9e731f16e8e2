"""Compiles LLVM assembly in this process. llvmlite is imported on first use, because small jobs do not need it."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

from tidegate.compiler.backend.native_functions import link_functions
from tidegate.compiler.backend.object_cache import get_object_code
from tidegate.compiler.backend.primitives import FOREIGN_DECLARATIONS, FOREIGN_PREFIX, find_symbol


@cache
def _load_llvm() -> Any:
    import llvmlite.binding as llvm  # type: ignore[import-untyped]

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for name in FOREIGN_DECLARATIONS:
        llvm.add_symbol(FOREIGN_PREFIX + name, find_symbol(name))
    return llvm


@cache
def _get_host_features() -> str:
    """They are explicit, because a virtual machine can lack some of its processor model's."""
    return str(_load_llvm().get_host_cpu_features().flatten())


def _create_machine() -> Any:
    """Without fast-math flags, LLVM neither reorders floating-point operations nor fuses them."""
    return (
        _load_llvm().Target.from_default_triple().create_target_machine(features=_get_host_features(), opt=1, jit=True)
    )


def compile_assembly(assembly: str) -> bytes:
    """Return the object code."""
    llvm, machine = _load_llvm(), _create_machine()
    module = llvm.parse_assembly("\n".join([assembly, *FOREIGN_DECLARATIONS.values()]))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # LLVM's standard pipeline takes five times as long, and finds little more in this code.
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
    return bytes(machine.emit_object(module))


class NativeModule:
    """Machine code, which is freed with this object. Its functions take and return 64-bit integers."""

    def __init__(self, object_code: bytes) -> None:
        llvm = _load_llvm()
        self._object_code = object_code
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()

    def get_address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))

    def get_function(self, name: str, parameter_count: int) -> Callable[..., int]:
        """The function holds the global interpreter lock while it runs, so that it can call CPython."""
        function: Any = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * (parameter_count + 1))(self.get_address(name))
        function.module = self
        return function  # type: ignore[no-any-return]


@cache
def load_native_module(*functions: Any) -> NativeModule:
    """Return the machine code of functions in the language of `native_functions`."""
    llvm = _load_llvm()
    target = f"{llvm.llvm_version_info} {llvm.get_process_triple()} {_get_host_features()}"
    return NativeModule(
        get_object_code(functions, target, lambda: compile_assembly(link_functions(functions, functions)))
    )


@cache
def compile_native_functions(*functions: Any) -> list[Callable[..., int]]:
    module = load_native_module(*functions)
    return [module.get_function(function.__name__, function.__code__.co_argcount) for function in functions]


def compile_native_function(function: Any) -> Callable[..., int]:
    return compile_native_functions(function)[0]
