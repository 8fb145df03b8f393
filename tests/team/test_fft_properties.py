"""Plans with random arguments against SciPy. FFT_CASES sets how many, for a longer search."""

import os

import numpy as np
import pytest
from fft_emulation import emulate_gpu
from fft_reference import check, check_convolve
from host_fft import AVAILABLE, need_host, stream_small_arrays, use_vectors
from support import ON_STANDIN, random_grid

import shmem
from shmem.fft import Plan, _implementation, _tuning
from shmem.fft._local.runtime import ROCM_QUIRKS, Quirks
from shmem.fft._planning.problem import KINDS
from shmem.fft._planning.steps import Recipe

pytestmark = [pytest.mark.any_route, pytest.mark.sampled(12)]

CASES = int(os.environ.get("FFT_CASES", 16))


def random_layout(team, shape, rng):
    """Blocks from repeated cuts at random places, some of them empty, dealt out in a random order."""
    blocks = [[slice(0, n) for n in shape]]
    axes = rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)]
    while len(blocks) < team.size:
        block, axis = blocks[rng.integers(len(blocks))], rng.choice(axes)
        start, stop = block[axis].start, block[axis].stop
        middle = int(rng.integers(start, stop + 1))
        blocks.append([*block[:axis], slice(middle, stop), *block[axis + 1 :]])
        block[axis] = slice(start, middle)
    return shmem.Layout.from_slices(team, shape, blocks[rng.permutation(team.size)[team.rank]])


def random_cut(team, shape, rng):
    choice = rng.random()
    if choice < 0.45:
        return None
    if choice < 0.65:
        return random_layout(team, shape, rng)
    return tuple(0 if choice > 0.9 and rng.random() < 0.7 else n for n in random_grid(rng, team.size, len(shape)))


def small_shape(rng):
    ndim = int(rng.choice([2, 3, 3, 3, 4, 5]))
    return rng.integers(1, 3 + round(rng.choice([100, 3000]) ** (1 / ndim)), ndim).tolist()


def shape_that_fills_tiles(rng):
    """Two axes are long enough to share a pass on the host."""
    others = [[], [20], [20], [20], [4, 5]][rng.integers(5)]
    shape = [*rng.integers(16, 50 if others else 280, 2), *(rng.integers(1, most + 1) for most in others)]
    return rng.permutation(shape).tolist()


def random_plan(team, rng, shape):
    ndim = len(shape)
    axes = list(range(ndim)) if rng.random() < 0.5 else rng.permutation(ndim)[: rng.integers(1, ndim + 1)].tolist()
    dtype, norm = np.dtype(rng.choice(["f4", "f8", "c8", "c16"])), str(rng.choice(["backward", "ortho", "forward"]))
    truncated, mixed = rng.choice([0, 0.5, 1], 2)
    modes = [int(rng.integers(1, shape[axis] + 1)) if rng.random() < truncated else shape[axis] for axis in axes]
    kinds = [str(rng.choice(KINDS[1 + (shape[axis] < 2) :])) if rng.random() < mixed * 0.8 else "fft" for axis in axes]

    padded, wire = rng.choice([0, 0, 0.5, 1]), rng.choice([None, "float32"])
    support = [int(rng.integers(1, shape[axis] + 1)) if rng.random() < padded else None for axis in axes]

    field = list(shape)
    for axis, points in zip(axes, support, strict=True):
        field[axis] = points or shape[axis]
    spectrum, periodic = list(shape), [axis for axis, kind in zip(axes, kinds, strict=True) if kind == "fft"]
    for axis, kept in zip(axes, modes, strict=True):
        spectrum[axis] = kept // 2 + 1 if dtype.kind == "f" and [axis] == periodic[-1:] else kept
    grid, output_grid = random_cut(team, field, rng), random_cut(team, spectrum, rng)
    options = {"axes": axes, "norm": norm, "modes": modes, "kinds": kinds, "support": support, "wire": wire}
    plan = Plan(team, shape, dtype, grid=grid, output_grid=output_grid, **options)
    assert (plan.input.global_shape, plan.output.global_shape) == (tuple(field), tuple(spectrum))
    assert plan.wire == (wire or np.finfo(dtype).dtype)
    assert plan.output_dtype == (np.result_type(dtype, np.complex64) if periodic else dtype)
    for given, layout in (grid, plan.input), (output_grid, plan.output):
        if isinstance(given, tuple):
            assert all(n in (0, parts) for n, parts in zip(given, layout.grid, strict=True))
        else:
            assert given in (None, layout)
    return plan


def vary_the_steps(monkeypatch, rng):
    """Small arrays take the steps of large ones: chunks, slices, and little room."""
    choices = int(rng.choice([1, 2, 3, 20])), rng.choice([None, None, None, "staged"]), int(rng.integers(1, 3))
    small_bytes, plain = int(rng.choice([1, 1, 1 << 20])), _implementation.make_library

    def make_library(*arguments):
        library = plain(*arguments)
        library.small_bytes = small_bytes
        return library

    def recipe(state, problem, grid, kernels):
        chunks, via, landings = choices
        landings = landings if via or state.distant else 1
        return Recipe(grid, chunks, via, landings, kernels, smallest_message=1)

    monkeypatch.setattr(_tuning, "default_recipe", recipe)
    monkeypatch.setattr(_implementation, "make_library", make_library)


@pytest.mark.parametrize("seed", range(CASES))
@pytest.mark.parametrize("library", ["default", "varied", "tiled", "streamed", "cufft", "rocfft"])
def test_random_plans(world, monkeypatch, library, seed):
    rng = np.random.default_rng([seed, world.size, *library.encode()])
    if library in ("cufft", "rocfft"):
        emulate_gpu(monkeypatch, world, Quirks() if library == "cufft" else ROCM_QUIRKS)
    if fills_tiles := library in ("tiled", "streamed"):
        need_host(world)
        use_vectors(monkeypatch, AVAILABLE[(seed + world.rank) % len(AVAILABLE)])
    if library == "streamed":
        stream_small_arrays(monkeypatch)
        if seed % 3 == 0:  # no two axes fit the cache together
            monkeypatch.setattr("shmem.fft._local.host.library._PLANE_BYTES", 0)
    if library != "default" and (not fills_tiles or rng.random() < 0.5):
        vary_the_steps(monkeypatch, rng)
    batch = [(), (), (), (3,), (2, 1), (1,), (2, 2), (0,)][rng.integers(8)]
    with random_plan(world, rng, shape_that_fills_tiles(rng) if fills_tiles else small_shape(rng)) as plan:
        check(plan, seed, rounds=1, batch=batch)
        check(plan, seed, rounds=1, batch=batch, in_place=True)
        if seed % 5 == 0 or not ON_STANDIN:  # which takes a second to compile each convolution
            check_convolve(plan, seed, batch, in_place=rng.random() < 0.5)
