"""Every loop of every function that can be fused, against NumPy: the kernels' on a GPU, and the strips' on the host."""

import fused_numbers
import numpy as np
import pytest
from support import ON_STANDIN

from shmem.fft import Plan

pytestmark = [pytest.mark.slow, pytest.mark.any_route]

THREADS = 128


@pytest.mark.gpu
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


def test_every_loop_gives_on_the_host_what_numpy_gives(world):
    if world.device.backend != "host" or world.size > 1:
        pytest.skip("needs one rank on the host")
    with Plan(world, (2, 2), "f8") as plan:

        def run(number, operands, out):
            name, _, output = fused_numbers.loops()[number]
            function = (lambda a: a.astype(output)) if name == "cast" else getattr(np, name)
            out[...] = plan.fuse(function)(*(array[None] for array in operands))[0]

        names = ["cast", *sorted(fused_numbers.UFUNCS)]
        wrong = [line for name in names for line in fused_numbers.differences(name, run)]
    assert not wrong, "\n".join(wrong)
