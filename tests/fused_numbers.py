"""Every loop and cast of the fused kernels' library of numbers in one kernel, and their comparison with NumPy."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shmem.fft._fused import operations
from shmem.fft._fused.operations import C_TYPES, UFUNCS

NUMPY_2 = np.lib.NumpyVersion(np.__version__) >= "2.0.0"
OTHERS = {
    "where": lambda a, b: np.where(a != 0, a, b),
    "real": np.real,
    "imag": np.imag,
    "pair": lambda re, im: np.stack([re, im], axis=1).view(np.result_type(re, np.complex64))[:, 0],
}
"""The functions that are no ufuncs."""
ROUNDED = {arc + name + h for arc in ("", "arc") for name in ("sin", "cos", "tan") for h in ("", "h")}
ROUNDED |= {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "logaddexp", "logaddexp2", "power", "float_power"}
ROUNDED |= {"cbrt", "hypot", "arctan2", "deg2rad", "radians", "rad2deg", "degrees"}
"""These may differ from NumPy's in their last digits."""
ROUNDED_IF_COMPLEX = {"multiply", "square", "divide", "reciprocal", "sqrt", "absolute", "sign"}
ULPS = 12
"""For both sides together. CUDA's tanf alone may be off by 4."""


class Loop(NamedTuple):
    name: str
    inputs: tuple[str, ...]
    output: str

    def __str__(self):
        return f"{self.name}({', '.join(self.inputs)}) -> {self.output}"


@functools.cache
def loops():
    found = [Loop("cast", (source,), result) for source in C_TYPES for result in C_TYPES]
    found += [Loop("where", (code, code), code) for code in C_TYPES]
    for part, whole in (("f4", "c8"), ("f8", "c16")):
        found += [Loop("real", (whole,), part), Loop("imag", (whole,), part)]
        found += [Loop("pair", (part, part), whole)]
    for name in sorted(UFUNCS):
        for signature in getattr(np, name).types:
            if not set(signature) & set("gGmMO"):
                *inputs, output = (np.dtype(letter).str[1:] for letter in signature.replace("->", ""))
                found.append(Loop(name, tuple(inputs), output))
    return list(dict.fromkeys(found))


def library():
    folder = Path(operations.__file__).parent
    headers = "".join((folder / name).read_text() for name in ("numbers.h", "complex.h"))
    return "#define DEVICE __device__ __forceinline__\n" + headers


def source():
    """A kernel `apply(number, count, a, b, out)` that runs one of the loops, with a thread for each element."""
    cases = ""
    for number, loop in enumerate(loops()):
        operands = [f"((const {C_TYPES[code]}*){array})[i]" for code, array in zip(loop.inputs, "ab", strict=False)]
        if loop.name == "where":
            operands.insert(0, f"np::cast<bool>({operands[0]})")
        result = C_TYPES[loop.output]
        call = (f"np::cast<{result}>" if loop.name == "cast" else f"np::{loop.name}_") + f"({', '.join(operands)})"
        cases += f"    case {number}: static_assert(np::kSame<decltype({call}), {result}>);\n"
        cases += f"      (({result}*)out)[i] = {call}; break;\n"
    return f"""{library()}
extern "C" __global__ void apply(int number, int count, const void* a, const void* b, void* out) {{
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) switch (number) {{
{cases}  }}
}}
"""


@functools.cache
def _special(code, subnormals, few):
    dtype = np.dtype(code)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        values = [0, 1, 2, 3, 6, 7, 100, info.bits - 1, info.bits, info.max - 1, info.max]
        return np.array(values + [-value for value in values if info.min] + [info.min], dtype)
    if dtype.kind == "c":
        parts = _special(f"f{dtype.itemsize // 2}", subnormals, few)
        return OTHERS["pair"](*(grid.ravel() for grid in np.meshgrid(parts, parts)))
    info = np.finfo(dtype)
    values = [0, 0.5, 1, 2, 3, np.inf, np.nan]
    if not few:
        values += [0.1, 1.5, 2.5, 1 - info.epsneg, 1 + info.eps, 1e-4, 21, 100, 1000, np.log(info.max) + 0.2]
        values += [np.sqrt(info.tiny) / 8, np.sqrt(info.max) * 8, info.max]
    if not few and (subnormals or code != "f4"):
        values += [info.tiny, info.tiny / 8, info.smallest_subnormal]
    return np.concatenate([np.array(values, dtype), -np.array(values, dtype)])


def _random(code, rng, count=500):
    dtype = np.dtype(code)
    if dtype.kind == "c":
        return OTHERS["pair"](*(_random(f"f{dtype.itemsize // 2}", rng) for _ in range(2)))
    if dtype.kind == "f":
        return (rng.standard_normal(count) * 10 ** rng.uniform(-2, 1, count)).astype(dtype)
    return (rng.integers(-(2**63), 2**63, count) >> rng.integers(0, 64, count)).astype(dtype)


@functools.cache
def _samples(inputs, subnormals):
    """Every combination of special values, and then random ones."""
    few = len(inputs) == 2 and inputs[0][0] == "c"
    grids = np.meshgrid(*(_special(code, subnormals, few) for code in inputs))
    rng = np.random.default_rng(0)
    arrays = [np.concatenate([grid.ravel(), _random(code, rng)]) for grid, code in zip(grids, inputs, strict=True)]
    if few:  # in which a square overflows or underflows
        scale = np.finfo(inputs[0]).max ** 0.75
        arrays = [np.concatenate([a, a[-500:] * scale, a[-500:] / scale]).astype(a.dtype) for a in arrays]
    return arrays


def operands(loop, subnormals):
    if loop.name == "cast" and loop.inputs == ("f2",):
        arrays = [np.arange(1 << 16, dtype="u2").view("f2")]
    elif loop.name == "cast" and loop.output == "f2" and loop.inputs[0][0] == "f":
        exact = np.append(np.arange(0x7C00, dtype="u2").view("f2"), 65536.0 * np.ones(1)).astype(loop.inputs[0])
        ties = (exact[1:] + exact[:-1]) / 2
        near = [ties, -ties, np.nextafter(ties, exact[1:]), np.nextafter(ties, exact[:-1])]
        arrays = [np.concatenate([*_samples(loop.inputs, subnormals), exact, *near])]
    else:
        arrays = _samples(loop.inputs, subnormals)
    keep = _is_defined(loop, *arrays)
    return [a[np.broadcast_to(keep, a.shape)] for a in arrays]


def _is_defined(loop, a, b=None):
    """False where NumPy refuses the operands, or where its result depends on its version or on the processor."""
    kind, result = a.dtype.kind, np.dtype(loop.output)
    if loop.name == "cast" and kind in "fc" and result.kind in "iu":
        real, info = a.real.astype(float), np.iinfo(result)
        return (real >= min(info.min, -100 * (info.bits < 32))) & (real < float(info.max + 1))
    if loop.name == "power" and kind == "i":
        return b >= 0
    if loop.name == "reciprocal" and kind in "iu":
        return a != 0
    if kind != "c":
        return True
    if loop.name in ("multiply", "square"):  # a fused multiply-add hides that one product overflows
        return ~(_largest_finite(a) * _largest_finite(a if b is None else b) > np.finfo(a.dtype).max)
    if loop.name in ("power", "float_power"):  # the C library's complex product mends NaN, and NumPy's does not
        return np.isfinite(b) & (np.isfinite(a) | np.isin(b, range(-3, 4))) & (abs(b) < 100) & (NUMPY_2 | (a != 0))
    if loop.name == "log1p":  # NumPy's overflows
        return np.isfinite(abs(a)) | ~np.isfinite(a)
    if loop.name == "arccosh":
        return NUMPY_2 | ~np.isnan(a)
    return NUMPY_2 or loop.name != "sign"


def _largest_finite(array):
    parts = abs(_parts(array))
    return np.where(np.isfinite(parts), parts, 0).max(axis=0)


def _parts(array):
    return np.stack([array.real, array.imag] if array.dtype.kind == "c" else [array]).astype(float)


def _has_any_zero(loop, a, b=None):
    """True where a zero in the result may have either sign."""
    if loop.name in ("maximum", "minimum", "fmax", "fmin", "nextafter"):
        return a == b
    if a.dtype.kind == "c" and loop.name in ("multiply", "square", "power", "float_power"):
        return True
    return a.dtype.kind == "c" and loop.name in ROUNDED and ~np.isfinite(a)


def _agrees(loop, arrays, found, expected, subnormals):
    if expected.dtype.kind not in "fc":
        return found.view(f"u{found.itemsize}") == expected.view(f"u{found.itemsize}")
    is_complex, info = arrays[0].dtype.kind == "c", np.finfo(expected.dtype)
    ours, theirs = _parts(found), _parts(expected)
    error = 0
    if loop.name in ROUNDED or (is_complex and loop.name in ROUNDED_IF_COMPLEX):
        size = _largest_finite(expected)
        if loop.name in (("log1p", "expm1") if is_complex else ("logaddexp", "logaddexp2")):  # sums that may cancel
            size = np.maximum(size, 1)
        if is_complex and loop.name in ("power", "float_power"):  # the exponential magnifies its argument's error
            size = size * np.fmax(1, _largest_finite(arrays[1] * np.log(arrays[0])))
        error = (1 if loop.output == "f2" else ULPS) * (float(info.eps) * size + float(info.smallest_subnormal))
    if not subnormals and info.bits == 32:
        error = error + float(info.tiny)
    same = (ours == theirs) | (abs(ours - theirs) <= error) | (np.isnan(ours) & np.isnan(theirs))
    same &= (np.signbit(ours) == np.signbit(theirs)) | (ours != 0) | (theirs != 0) | _has_any_zero(loop, *arrays)
    if is_complex and loop.name in ("sin", "sinh", "arcsin", "arccos", "arcsinh", "arccosh"):
        # C leaves the sign beside a NaN open.
        same |= np.isnan(expected) & (abs(ours) == abs(theirs))
    return same.all(axis=0)


def differences(name, run, subnormals=True):
    """A line for each result of the function `name` that is not NumPy's, with at most three for each loop.

    `run(number, operands, out)` launches the kernel. Without `subnormals`, it may flush those of float32 to zero.
    """
    lines = []
    for number, loop in enumerate(loops()):
        if loop.name != name:
            continue
        with np.errstate(all="ignore"):
            arrays = operands(loop, subnormals)
            if name == "cast":
                expected = (arrays[0] if loop.output[0] in "bc" else arrays[0].real).astype(loop.output)
            else:
                expected = np.ascontiguousarray(OTHERS.get(name, getattr(np, name, None))(*arrays))
            assert expected.dtype == loop.output, loop
            found = np.full(expected.nbytes, 0x5A, "u1").view(expected.dtype)
            run(number, arrays, found)
            wrong = np.flatnonzero(~_agrees(loop, arrays, found, expected, subnormals))
        for i in wrong[:: len(wrong) // 3 + 1]:
            lines.append(
                f"{loop} of {[a[i].item() for a in arrays]} is {found[i]}, not {expected[i]} ({len(wrong)} such)"
            )
    return lines


NAMES = ["cast", *OTHERS, *sorted(UFUNCS)]
