"""What native functions can call apart from each other: memory access, and functions of C and CPython."""

import ctypes
from dataclasses import dataclass


@dataclass(frozen=True)
class Instruction:
    """LLVM instructions. In `template`, {0}, {1}, ... are the operands and {result} is a new i64 register."""

    template: str

    def __call__(self, *operands: int) -> int:
        raise TypeError("An Instruction can be called only from a native function.")


def _access_memory(element_type: str, instruction: str) -> Instruction:
    return Instruction(
        "{result}.base = inttoptr i64 {0} to ptr\n"
        f"{{result}}.address = getelementptr {element_type}, ptr {{result}}.base, i64 {{1}}\n{instruction}"
    )


def _compare_bytes(condition: str) -> Instruction:
    """The result has a bit for each of the 64 bytes at an aligned address: its comparison with an operand."""
    return Instruction(
        "{result}.address = inttoptr i64 {0} to ptr\n{result}.bytes = load <64 x i8>, ptr {result}.address, align 64\n"
        "{result}.byte = trunc i64 {1} to i8\n{result}.lane = insertelement <64 x i8> poison, i8 {result}.byte, i64 0\n"
        "{result}.lanes = shufflevector <64 x i8> {result}.lane, <64 x i8> poison, <64 x i32> zeroinitializer\n"
        f"{{result}}.bits = icmp {condition} <64 x i8> {{result}}.bytes, {{result}}.lanes\n"
        "{result} = bitcast <64 x i1> {result}.bits to i64"
    )


_NO_RESULT = "\n{result} = add i64 0, 0"

load_word = _access_memory("i64", "{result} = load i64, ptr {result}.address, align 1")
store_word = _access_memory("i64", "store i64 {2}, ptr {result}.address, align 1" + _NO_RESULT)
load_byte = _access_memory(
    "i8", "{result}.byte = load i8, ptr {result}.address\n{result} = zext i8 {result}.byte to i64"
)
store_byte = _access_memory(
    "i8", "{result}.byte = trunc i64 {2} to i8\nstore i8 {result}.byte, ptr {result}.address" + _NO_RESULT
)
prefetch = Instruction(
    "{result}.address = inttoptr i64 {0} to ptr\n"
    "call void @llvm.prefetch.p0(ptr {result}.address, i32 0, i32 3, i32 1)" + _NO_RESULT
)
match_bytes = _compare_bytes("eq")
match_lower_bytes = _compare_bytes("slt")  # Bytes are signed, so those outside ASCII are below 0.
count_set_bits = Instruction("{result} = call i64 @llvm.ctpop.i64(i64 {0})")
count_leading_zeros = Instruction("{result} = call i64 @llvm.ctlz.i64(i64 {0}, i1 false)")
count_trailing_zeros = Instruction("{result} = call i64 @llvm.cttz.i64(i64 {0}, i1 false)")
to_float_bits = Instruction(
    "{result}.float = sitofp i64 {0} to double\n{result} = bitcast double {result}.float to i64"
)
allocate_words = Instruction("{result}.address = alloca i64, i64 {0}\n{result} = ptrtoint ptr {result}.address to i64")
call_address = Instruction(
    "{result}.function = inttoptr i64 {0} to ptr\n{result} = call i64 {result}.function(i64 {1}, i64 {2}, i64 {3})"
)


# Object code refers to these functions by name, because their addresses differ between processes.
FOREIGN_DECLARATIONS: dict[str, str] = {}
FOREIGN_PREFIX = "tidegate_"


def find_symbol(name: str) -> int:
    """Return the address of a function or variable in this process."""
    return ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, name))


def _declare_function(name: str, result_type: str, *parameter_types: str) -> Instruction:
    """Pointers are passed as i64, and a double as its bits."""
    lines = [f"{{result}}.{index} = bitcast i64 {{{index}}} to {kind}" for index, kind in enumerate(parameter_types)]
    arguments = ", ".join(f"{kind} {{result}}.{index}" for index, kind in enumerate(parameter_types))
    FOREIGN_DECLARATIONS[name] = f"declare {result_type} @{FOREIGN_PREFIX}{name}({', '.join(parameter_types)})"
    call = f"call {result_type} @{FOREIGN_PREFIX}{name}({arguments})"
    if result_type == "void":
        return Instruction("\n".join([*lines, call]) + _NO_RESULT)
    conversion = "sext" if result_type == "i32" else "bitcast"
    lines += [f"{{result}}.value = {call}", f"{{result}} = {conversion} {result_type} {{result}}.value to i64"]
    return Instruction("\n".join(lines))


malloc = _declare_function("malloc", "i64", "i64")
free = _declare_function("free", "void", "i64")
memcmp = _declare_function("memcmp", "i32", "i64", "i64", "i64")
memcpy = _declare_function("memcpy", "i64", "i64", "i64", "i64")

# A kernel holds the global interpreter lock while it runs.
Py_DecRef = _declare_function("Py_DecRef", "void", "i64")
Py_IncRef = _declare_function("Py_IncRef", "void", "i64")
PyErr_Clear = _declare_function("PyErr_Clear", "void")
PyErr_Occurred = _declare_function("PyErr_Occurred", "i64")
PyFloat_AsDouble = _declare_function("PyFloat_AsDouble", "double", "i64")
PyFloat_FromDouble = _declare_function("PyFloat_FromDouble", "i64", "double")
PyLong_AsLongLong = _declare_function("PyLong_AsLongLong", "i64", "i64")
PyLong_FromLongLong = _declare_function("PyLong_FromLongLong", "i64", "i64")
PyOS_string_to_double = _declare_function("PyOS_string_to_double", "double", "i64", "i64", "i64")
PyObject_Type = _declare_function("PyObject_Type", "i64", "i64")
PyObject_Vectorcall = _declare_function("PyObject_Vectorcall", "i64", "i64", "i64", "i64", "i64")
PyUnicode_AsUTF8AndSize = _declare_function("PyUnicode_AsUTF8AndSize", "i64", "i64", "i64")
PyUnicode_FromStringAndSize = _declare_function("PyUnicode_FromStringAndSize", "i64", "i64", "i64")
