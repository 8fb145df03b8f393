"""What `numbers.h` and `complex.h` offer to generated code: the types, the ufuncs and what each call costs."""

from __future__ import annotations

from typing import Any

import numpy as np

C_TYPES: dict[str, str] = {
    "b1": "bool",
    "i1": "signed char",
    "i2": "short",
    "i4": "int",
    "i8": "long long",
    "u1": "unsigned char",
    "u2": "unsigned short",
    "u4": "unsigned int",
    "u8": "unsigned long long",
    "f2": "np::float16",
    "f4": "float",
    "f8": "double",
    "c8": "np::complex<float>",
    "c16": "np::complex<double>",
}
"""By `dtype.str[1:]`."""

# The names of ufuncs, by their instructions on an integer, a float32 and a complex64. 0 means that there is no loop.
_FAMILIES = {
    "add subtract negative positive conjugate rint floor ceil trunc": (1, 1, 2),
    "multiply square": (1, 1, 4),
    "fabs signbit copysign deg2rad radians rad2deg degrees": (0, 1, 0),
    "bitwise_and bitwise_or bitwise_xor invert": (1, 0, 0),
    "left_shift right_shift": (3, 0, 0),
    "equal not_equal less less_equal greater greater_equal isfinite isinf isnan": (1, 1, 4),
    "logical_and logical_or logical_xor logical_not": (2, 2, 4),
    "maximum minimum fmax fmin": (1, 3, 10),
    "absolute": (1, 1, 25),
    "sign": (3, 4, 55),
    "heaviside ldexp nextafter": (0, 10, 0),
    "divide reciprocal": (5, 10, 35),
    "floor_divide remainder fmod": (30, 70, 0),
    "gcd lcm": (50, 0, 0),
    "sqrt": (0, 10, 60),
    "cbrt hypot": (0, 25, 0),
    "exp exp2": (0, 10, 80),
    "expm1": (0, 25, 130),
    "log log2 log10 log1p": (0, 25, 120),
    "logaddexp logaddexp2 arctan2": (0, 50, 0),
    "sin cos tan": (0, 40, 150),
    "sinh cosh tanh": (0, 25, 150),
    "arcsin arccos arctan arcsinh arccosh arctanh": (0, 35, 300),
    "power float_power": (15, 80, 280),
}
_COSTS = {name: costs for names, costs in _FAMILIES.items() for name in names.split()}

UFUNCS: frozenset[str] = frozenset(_COSTS)
"""Each is `np::NAME_` in C++."""

_FLOAT16_CONVERSIONS = 25
_LIBRARY_CALL = 10
"""What costs this much is a series or an iteration, and so takes about twice as long in 64 bits."""


def cost(name: str, dtype: np.dtype[Any]) -> int:
    """Roughly how many instructions one inlined call adds, for operands of `dtype`. An unknown name costs 1."""
    name = "sin" if name == "phase" else name
    if name not in _COSTS:
        return 1
    integer, real, complex_ = _COSTS[name]
    count = max(1, {"f": real, "c": complex_}.get(dtype.kind, integer))
    if dtype == np.float16:
        return count + _FLOAT16_CONVERSIONS
    is_wide = dtype.itemsize == (16 if dtype.kind == "c" else 8)
    return 2 * count if is_wide and count >= _LIBRARY_CALL else count
