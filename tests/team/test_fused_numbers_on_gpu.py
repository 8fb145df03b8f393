"""The fused kernels' library of numbers, on a GPU, against NumPy."""

import fused_numbers
import numpy as np
import pytest
from support import ON_STANDIN

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

THREADS = 128


@pytest.mark.skipif(ON_STANDIN, reason="a unit test runs the same code on the host")
def test_every_loop_gives_on_the_device_what_numpy_gives(world):
    if world.rank != 0:
        return
    xp = world.device.xp
    kernel = xp.RawKernel(fused_numbers.source(), "apply", options=("--std=c++17",))

    def run(number, operands, out):
        a, b, result = (xp.asarray(array.view("u1")) for array in (operands[0], operands[-1], out))
        kernel((len(out) // THREADS + 1,), (THREADS,), (np.int32(number), np.int32(len(out)), a, b, result))
        out.view("u1")[...] = result.get()

    # CuPy tells both compilers to flush the subnormal numbers of float32.
    wrong = [line for name in fused_numbers.NAMES for line in fused_numbers.differences(name, run, subnormals=False)]
    assert not wrong, "\n".join(wrong)
