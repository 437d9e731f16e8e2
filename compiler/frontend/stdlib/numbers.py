"""Conversions, rounding and `math`."""

import math
from typing import Any

from tidegate.compiler.frontend.intrinsics import (
    apply_float_intrinsic,
    call_python,
    raise_exception,
    require_type,
    truncate_float,
)
from tidegate.compiler.shapes import FLOAT, INT


def convert_to_int(value: Any = 0, /, *base: Any) -> Any:
    if type(value) is str or base:
        return call_python(int, INT, value, *base)
    if value is None:
        raise_exception(TypeError)
    return truncate_float(value) if type(value) is float else require_type("int", value, int, bool) + 0


def convert_to_float(value: Any = 0.0, /) -> Any:
    if type(value) is str:
        return call_python(float, FLOAT, value)
    if value is None:
        raise_exception(TypeError)
    return value if type(value) is float else require_type("float", value, int, bool) * 1.0


def round_number(number: Any, ndigits: Any = None) -> Any:
    if type(require_type("round", number, int, bool, float)) is not float:
        return number + 0 if ndigits is None else call_python(round, INT, number, ndigits)
    if ndigits is None:
        return truncate_float(apply_float_intrinsic("llvm.roundeven", number))
    if 0 <= require_type("round", ndigits, int) <= 15 and abs(number) < 1e14:
        scale = float(10**ndigits)
        scaled = number * scale
        nearest = apply_float_intrinsic("llvm.roundeven", scaled)
        # Rounding is monotonic, so unless `scaled` is a tie, the exact product has the same nearest integer.
        if abs(scaled) < 1e15 and abs(scaled - nearest) != 0.5:
            return nearest / scale
    return call_python(round, FLOAT, number, ndigits)


def floor_number(number: Any, /) -> Any:
    if type(number) is float:
        return truncate_float(apply_float_intrinsic("llvm.floor", number))
    return require_type("math.floor", number, int, bool) + 0


def ceil_number(number: Any, /) -> Any:
    return -floor_number(-number)


def compute_square_root(number: Any, /) -> Any:
    if not to_real(number) >= 0:
        raise ValueError
    return apply_float_intrinsic("llvm.sqrt", to_real(number))


def to_real(number: Any) -> Any:
    return float(require_type("a math function", number, int, bool, float))


IMPLEMENTATIONS: dict[Any, Any] = {
    bool: lambda value=False, /: True if value else False,  # noqa: SIM210
    int: convert_to_int,
    float: convert_to_float,
    round: round_number,
    divmod: lambda dividend, divisor, /: (dividend // divisor, dividend % divisor),
    pow: lambda base, exp: base**exp,
    math.floor: floor_number,
    math.ceil: ceil_number,
    math.trunc: lambda number, /: int(require_type("math.trunc", number, int, bool, float)),
    math.sqrt: compute_square_root,
    math.fabs: lambda number, /: abs(to_real(number)),
    math.isnan: lambda number, /: to_real(number) != to_real(number),
    math.isinf: lambda number, /: abs(to_real(number)) == math.inf,
    math.isfinite: lambda number, /: abs(to_real(number)) < math.inf,
    math.radians: lambda number, /: to_real(number) * (math.pi / 180.0),
    math.degrees: lambda number, /: to_real(number) * (180.0 / math.pi),
}
