"""The fused kernels' library of numbers, compiled as plain C++, against NumPy."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import fused_numbers
import numpy as np
import pytest
from amd_compiler import compile_for

from shmem.fft._fused.operations import C_TYPES, UFUNCS, cost

PRELUDE = """
#include <math.h>
#define __device__
#define __global__
#define __forceinline__ inline
static struct { int x; } blockIdx, blockDim, threadIdx;
"""
LAUNCH = """
extern "C" void launch(int number, int count, const void* a, const void* b, void* out) {
  for (threadIdx.x = 0; threadIdx.x < count; ++threadIdx.x) apply(number, count, a, b, out);
}
"""


@pytest.fixture(scope="module")
def run():
    text = PRELUDE + fused_numbers.source() + LAUNCH
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    path = Path(tempfile.gettempdir()) / f"shmem-fused-numbers-{os.getuid()}-{digest}.so"
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}")
        checks = [
            "-fsanitize=signed-integer-overflow,shift,integer-divide-by-zero",
            "-fsanitize-undefined-trap-on-error",
        ]
        command = ["c++", "-std=c++17", *checks, "-shared", "-fPIC", "-xc++", "-", "-o", draft]
        subprocess.run(command, input=text, text=True, check=True)
        draft.replace(path)
    launch = ctypes.CDLL(str(path)).launch

    def run(number, operands, out):
        launch(number, len(out), *(ctypes.c_void_p(a.ctypes.data) for a in (operands[0], operands[-1], out)))

    return run


@pytest.mark.parametrize("name", fused_numbers.NAMES)
def test_every_loop_gives_what_numpy_gives(run, name):
    assert not (wrong := fused_numbers.differences(name, run)), "\n".join(wrong)


def test_integer_results_that_numpy_lacks_are_truncated(run):
    def apply(name, *operands):
        out = np.full(5, 99, "i4")
        run(fused_numbers.loops().index((name, ("i4",) * len(operands), "i4")), operands, out)
        return out.tolist()

    a = np.arange(-2, 3, dtype="i4")
    assert apply("reciprocal", a) == apply("power", a, np.full(5, -3, "i4")) == [0, -1, 0, 1, 0]
    assert apply("power", a, np.full(5, -2, "i4")) == [0, 1, 0, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "real"), [("gfx90a", "float"), ("gfx942", "double")])
def test_amd_code_inlines_the_mathematics_and_needs_no_scratch(architecture, real):
    step = "a = np::maximum_(np::scaled(np::exp_(a), np::absolute_(b)), np::power_(np::sqrt_(a), np::divide_(b, a)));"
    kernel = f"""extern "C" __global__ void apply(np::complex<{real}>* data) {{
      auto a = data[threadIdx.x], b = data[threadIdx.x + 64];
      {step * 2}
      data[threadIdx.x] = a;
    }}"""
    listing = compile_for(architecture, fused_numbers.library() + kernel)
    assert re.findall(r"\.private_segment_fixed_size: +(\d+)", listing) == ["0"]
    assert "s_swappc" not in listing


def test_costs_rank_the_functions():
    single, double, complex_ = map(np.dtype, ("f4", "f8", "c8"))
    assert (cost("add", single), cost("multiply", complex_), cost("unknown", complex_)) == (1, 4, 1)
    assert cost("divide", single) < cost("sin", single) < cost("sin", double)
    assert min(cost(name, np.dtype(code)) for name in UFUNCS for code in C_TYPES) == 1
