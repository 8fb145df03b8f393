"""Random fused functions on random plans. FUSED_CASES sets how many, and FUSED_SEED the first seed."""

import os

import numpy as np
import pytest
from fused_reference import Checked, RandomFunction, as_if_large
from layouts import uneven
from support import random_grid

from shmem.fft import Plan

FIRST = int(os.environ.get("FUSED_SEED", 0))
CASES = int(os.environ.get("FUSED_CASES", 6))

# By the number of axes. No generated kernel has the length 17, and the short ones leave some ranks nothing.
LENGTHS = {2: [2, 5, 9, 17, 22, 48, 64], 3: [2, 3, 5, 8, 9, 17, 12, 18], 4: [2, 3, 4, 5, 8]}
COSINES_AND_SINES = [f"{name}{number}" for name in ("dct", "dst") for number in range(1, 5)]


def random_plan(team, rng):
    ndim = int(rng.choice([2, 3, 3, 3, 4]))
    shape = rng.choice(LENGTHS[ndim], ndim).tolist()
    axes = list(range(ndim)) if rng.random() < 0.7 else rng.permutation(ndim)[: rng.integers(1, ndim + 1)].tolist()
    truncated, mixed = rng.choice([0, 0, 0.6], 2)
    modes = [int(rng.integers(1, shape[axis] + 1)) if rng.random() < truncated else shape[axis] for axis in axes]
    kinds = [str(rng.choice(COSINES_AND_SINES)) if rng.random() < mixed else "fft" for _ in axes]
    dtype, norm = str(rng.choice(["f4", "f8", "c8", "c16"])), str(rng.choice(["backward", "ortho", "forward"]))

    padded, wire = rng.choice([0, 0.7]), rng.choice([None, "float32"])
    support = [int(rng.integers(1, shape[axis] + 1)) if rng.random() < padded else shape[axis] for axis in axes]

    field_shape, spectral_shape = list(shape), list(shape)
    for axis, points, count in zip(axes, support, modes, strict=True):
        field_shape[axis], spectral_shape[axis] = points, count
    periodic = [axis for axis, kind in zip(axes, kinds, strict=True) if kind == "fft"]
    if periodic and dtype.startswith("f"):
        spectral_shape[periodic[-1]] = spectral_shape[periodic[-1]] // 2 + 1

    def cut(lengths, default):
        if rng.random() < default:
            return None
        return uneven(team, lengths) if rng.random() < 0.3 else random_grid(rng, team.size, ndim)

    grid, output_grid = cut(field_shape, 0.4), cut(spectral_shape, 0.7)
    options = {"axes": axes, "norm": norm, "modes": modes, "kinds": kinds, "support": support, "wire": wire}
    return Plan(team, shape, dtype, grid=grid, output_grid=output_grid, **options)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + CASES))
def test_random_functions(world, monkeypatch, seed):
    """On a GPU, two cases in three have generated kernels. Every other case takes the steps of large arrays."""
    if seed % 2:
        as_if_large(monkeypatch, rings=seed % 4 == 1)
    monkeypatch.setenv("SHMEM_FFT_KERNELS", "generated" if seed % 3 and world.device.backend != "host" else "auto")
    with random_plan(world, np.random.default_rng([seed, world.size])) as plan:
        case = RandomFunction(plan, 100 * seed + world.size)
        try:
            checked = Checked(plan, case.function, precision=case.precision, size=1)
            for number in range(2):
                checked.closed, arguments = case.operands(number)
                checked(*arguments)
        except Exception as error:
            blocks = f"this rank's input is {plan.input.slices}, and its output {plan.output.slices}"
            raise AssertionError(f"FUSED_SEED={seed} on {world.size} ranks\n{plan}\n{blocks}\n{case.source}") from error
