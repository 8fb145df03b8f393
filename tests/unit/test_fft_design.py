"""The arithmetic of plans, for more ranks and larger arrays than a test can run."""

import itertools
import math
import time

import numpy as np
import pytest
from fft_emulation import H100, EmulatedRuntime
from hypothesis import given
from hypothesis import strategies as st
from support import random_grid

from shmem.fft._local.generated.generator import Choices, Generator
from shmem.fft._local.gpu import GpuLibrary
from shmem.fft._local.host.library import HostLibrary
from shmem.fft._local.runtime import ROCM_QUIRKS, Quirks
from shmem.fft._local.vendor.fourier import Fourier
from shmem.fft._local.vendor.gather import Gather
from shmem.fft._planning import filling, stages
from shmem.fft._planning.design import design_of
from shmem.fft._planning.passes import Local
from shmem.fft._planning.problem import as_problem
from shmem.fft._planning.steps import Recipe, Setting, Task, TransposeChunk
from shmem.fft._planning.views import INPUT, OUTPUT, PEERS
from shmem.layout._blocks import TableDecomposition, divisors


def problem(shape, dtype="c8", axes=None, modes=None, kinds=None, support=None, wire=None):
    return as_problem(shape, dtype, axes, None, modes, kinds, support, wire)


@pytest.mark.parametrize(
    ("case", "size", "expected"),
    [
        (problem((8, 8, 8)), 8, [(8, 1, 1), (1, 8, 1)]),
        (problem((8, 8, 8), "f4"), 16, [(4, 4, 1), (4, 1, 4), (1, 4, 4)]),
        (problem((3, 8, 8, 8), axes=(1, 2, 3)), 4, [(1, 4, 1, 1), (1, 1, 4, 1)]),
        (problem((8, 2, 8)), 4, [(4, 1, 1), (1, 1, 4)]),
        (problem((2, 8)), 4, [(4, 1), (1, 4)]),
        (problem((8, 8), axes=(0,)), 4, [(4, 1), (1, 4), (4, 1)]),
    ],
)
def test_default_grids(case, size, expected):
    assert [stage.cut for stage in stages.stages(case, stages.grids(case, size)[0])] == expected


@given(st.data())
def test_every_axis_is_transformed_once_while_it_is_whole(data):
    ndim = data.draw(st.integers(2, 5))
    shape, grid = (tuple(data.draw(st.lists(st.integers(1, n), min_size=ndim, max_size=ndim))) for n in (9, 3))
    axes = tuple(data.draw(st.lists(st.integers(0, ndim - 1), min_size=1, unique=True)))
    path = stages.stages(problem(shape, data.draw(st.sampled_from(["f4", "c8"])), axes), grid)
    assert sorted(t.axis + ndim for stage in path for t in stage.transforms) == sorted(axes)
    for stage in path:
        assert math.prod(stage.cut) == math.prod(grid)
        assert all(stage.cut[t.axis] == 1 for t in stage.transforms)
        assert len(axes) == 1 or all(stage.cut[a] == grid[a] for a in range(ndim) if a not in axes)
    assert all(stage.transforms for stage in path[1 : 2 if len(axes) == 1 else None])
    assert all(path[-1].cut[a] == 1 for a in range(ndim) if a not in axes and grid[a] == 1)


@given(st.data())
def test_no_grid_that_a_plan_chooses_splits_an_untransformed_axis(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 5, 64, 1000]), min_size=2, max_size=5))
    axes = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    kinds = [data.draw(st.sampled_from(["fft", "dct2"])) for _ in axes]
    case = problem(shape, data.draw(st.sampled_from(["f4", "c8"])), axes, kinds=kinds)
    for grid in stages.grids(case, data.draw(st.sampled_from([2, 3, 12, 97, 256, 6000]))):
        ends = grid, stages.stages(case, grid)[-1].cut
        assert all(cut[axis] == 1 for cut in ends for axis in range(len(shape)) if axis not in axes)


def test_blocks_of_ones_own_along_the_only_transformed_axis_take_two_transposes():
    table = TableDecomposition((8, 6), np.array([[0, 0], [1, 0]]), np.array([[1, 6], [8, 6]]))
    assert [stage.cut for stage in stages.stages(problem((8, 6), "f4", (0,)), table)[1:]] == [(1, 2), (2, 1)]


@pytest.mark.parametrize(
    ("usual", "grid", "expected"),
    [((4, 1, 1), (2, 2, 1), False), ((4, 4, 1), (8, 2, 1), True), ((4, 4, 1), (1, 16, 1), False)],
)
def test_the_grids_that_tuning_may_take(usual, grid, expected):
    assert stages.keeps_whole(problem((16, 32, 8), "f4"), grid, usual, None) == expected


@given(st.lists(st.integers(1, 12), min_size=2, max_size=4), st.integers(1, 40), st.sampled_from(["f4", "c16"]))
def test_plans_with_the_same_spectrum_have_the_same_output_layout(modes, size, dtype):
    padded = problem([3 * m // 2 for m in modes], dtype, modes=modes)
    cases = problem(modes, dtype), padded, problem(modes, dtype, support=[-(-m // 3) for m in modes], wire="float32")
    for grid in None, (0,) * len(modes):
        cuts = [filling.filled(case, size, grid, None)[0] or stages.grids(case, size)[0] for case in cases]
        ends = [stages.stages(case, cut)[-1] for case, cut in zip(cases, cuts, strict=True)]
        assert len({(end.cut, end.after) for end in ends}) == 1


@pytest.mark.parametrize(
    ("case", "size", "given", "expected"),
    [
        (problem((8, 8, 8)), 4, ((0, 0, 1), None), ((4, 1, 1), None)),
        (problem((8, 8, 8), "f4"), 4, ((0, 0, 0), None), ((4, 1, 1), None)),
        (problem((8, 8, 8)), 16, ((0, 0, 0), None), ((4, 4, 1), None)),
        (problem((16, 4, 4)), 16, ((0, 0, 1), None), ((4, 4, 1), None)),  # slabs would be empty after the transpose
        (problem((64, 64, 64), "f4"), 4096, ((0, 0, 1), None), ((64, 64, 1), None)),  # all fills leave ranks empty
        (problem((2, 2, 8), axes=(2,)), 4, ((0, 0, 0), None), ((2, 2, 1), None)),
        (problem((8, 8, 8)), 4, ((0, 0, 1), (4, 1, 1)), ((1, 4, 1), (4, 1, 1))),
        (problem((8, 8, 8)), 4, (None, (0, 1, 0)), (None, (1, 1, 4))),
        (problem((8, 8, 8)), 16, ((0, 0, 1), (1, 0, 0)), ((4, 4, 1), (1, 4, 4))),
        (problem((8, 8, 8)), 1, ((0, 0, 1), (0, 0, 0)), ((1, 1, 1), (1, 1, 1))),
    ],
)
def test_zeros_in_grids(case, size, given, expected):
    assert filling.filled(case, size, *given) == expected


@given(st.data())
def test_no_fill_that_leaves_no_rank_empty_has_fewer_transposes(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8, 16]), min_size=2, max_size=4))
    axes = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    case, size = problem(shape, data.draw(st.sampled_from(["f4", "c8"])), axes), data.draw(st.sampled_from([4, 6, 8]))
    transposes = {}
    for grid in itertools.product(divisors(size), repeat=len(shape)):
        if math.prod(grid) == size:
            path = stages.stages(case, grid)
            if all(all(stages.smallest(stage.cut, stage.after).shape) for stage in path):
                transposes[grid] = len(path) - 1
    grid, _ = filling.filled(case, size, (0,) * len(shape), None)
    assert math.prod(grid) == size and transposes.get(grid) == min(transposes.values(), default=None)


@pytest.mark.parametrize(("shape", "size"), [((4096,) * 3, 32768), ((8,) * 5, 30240), ((2,) * 30, 32768)])
def test_zeros_are_filled_quickly_for_many_ranks(shape, size):
    start, zeros = time.process_time(), (0,) * len(shape)
    assert [*map(math.prod, filling.filled(problem(shape), size, zeros, zeros))] == [size, size]
    assert time.process_time() - start < 10  # to compare all pairs of fills would take days


def designs(case, grid, library, uses_mpi=False, rank=0, batch=(), in_place=False, chunks=4):
    """Of forward and backward, with the default chunks."""
    on_host = library == "host"
    quirks = ROCM_QUIRKS if library == "rocfft" else Quirks()
    runtime, size = EmulatedRuntime(quirks), math.prod(grid)
    generator = Generator(runtime, "backward", Choices(H100), 0) if library == "generated" else None
    made = HostLibrary("backward", "portable", 0) if on_host else GpuLibrary(runtime, "backward", generator)
    cliques = np.arange(size) // (4 if uses_mpi else size) if generator or on_host else None
    setting = Setting(rank, math.prod(grid), uses_mpi, on_host and not uses_mpi, not on_host and not uses_mpi, cliques)
    recipe, path = Recipe(grid, chunks if uses_mpi else 64 if on_host else 1), stages.stages(case, grid)
    return [design_of(Task(each, batch, in_place, recipe, made, setting)) for each in (path, stages.backward(path))]


@pytest.mark.sampled(12)
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("library", ["host", "cufft", "rocfft", "generated"])
@pytest.mark.parametrize(
    ("grid", "uses_mpi"),
    [((1, 1, 1), False), ((4, 1, 1), False), ((2, 2, 1), False), ((8, 1, 1), True), ((2, 4, 1), True)],
)
@pytest.mark.parametrize("dtype", ["f8", "c16"])
def test_the_workspace_is_little_more_than_a_block(dtype, grid, library, uses_mpi, in_place):
    cases = [(None, None), ((512, 512, 128), None), (None, ("dct2", "fft", "fft")), (None, ("fft", "fft", "dst1"))]
    for modes, kinds in cases:
        case = problem((768, 768, 192), dtype, modes=modes, kinds=kinds)
        path = stages.stages(case, grid)
        block = max(stages.largest(s.cut, form).nbytes for s in path for form in (s.before, s.after))
        limit = 1.15 if modes and grid[1] > 1 else 1.1  # the small output has less room for a pencil's middle stage
        for chunks in (1, 2, 4) if uses_mpi else (4,):
            for design in designs(case, grid, library, uses_mpi, in_place=in_place, chunks=chunks):
                assert design.workspace_bytes <= limit * block, (modes, kinds, chunks)

    for support, wire in ((384, 384, 96), None), (None, "float32"), ((384, 384, 96), "float32"):
        case = problem((768, 768, 192), dtype, support=support, wire=wire)
        block = stages.largest(stages.stages(case, grid)[-1].cut, case.spectrum).nbytes
        for design in designs(case, grid, library, uses_mpi, in_place=in_place):
            assert design.workspace_bytes <= 1.1 * block, (support, wire)


def transfers(design):
    steps = [step for _, step in design.steps if isinstance(step, TransposeChunk)]
    return [list(step.transposition.sends(step.axis, step.indices)) for step in steps]


@pytest.mark.parametrize("library", ["host", "cufft"])
@pytest.mark.parametrize(
    ("options", "share"), [({"modes": (64,) * 3}, 4 / 9), ({"support": (32,) * 3}, 1 / 3), ({"wire": "float32"}, 1 / 2)]
)
def test_dropped_modes_zeros_and_double_precision_are_not_sent(library, options, share):
    def sent(design):
        steps = [step for _, step in design.steps if isinstance(step, TransposeChunk)]
        (itemsize,) = {step.src.dtype.itemsize for step in steps}
        return itemsize * sum(math.prod(part.shape) for parts in transfers(design) for part in parts)

    cases, uses_mpi = [problem((96,) * 3, "c16", **each) for each in (options, {})], library == "host"
    less, plain = (designs(case, (8, 1, 1) if uses_mpi else (4, 1, 1), library, uses_mpi) for case in cases)
    assert [sent(a) / sent(b) for a, b in zip(less, plain, strict=True)] == pytest.approx([share, share])


def test_the_library_transforms_no_line_of_zeros():
    for design in designs(problem((8, 10, 12), support=(3, 4, 5)), (1, 1, 1), "cufft"):
        lines = [0, 0, 0]
        for _, step in design.steps:
            for axis in step.work.axes if isinstance(step.work, Fourier) else ():
                lines[axis] += math.prod(step.src.shape) // step.src.shape[axis]
        assert lines == [10 * 12, 3 * 12, 3 * 4]


@pytest.mark.parametrize("dtype", ["f4", "c16"])
@pytest.mark.parametrize(("grid", "passes"), [((4, 1, 1), [2, 2]), ((2, 2, 1), [3, 3])])
@pytest.mark.parametrize(("library", "length", "kept"), [("host", 768, 512), ("generated", 1536, 1024)])
def test_our_own_kernels_within_a_node_need_no_exchange_and_no_copy(dtype, grid, passes, library, length, kept):
    found = designs(problem((length, 384, 384), dtype, modes=(kept, 256, 256)), grid, library)
    assert [sum(isinstance(step, Local) for _, step in design.steps) for design in found] == passes
    assert not any(map(transfers, found))


def test_a_row_within_a_node_keeps_its_fused_transpose_among_many_nodes():
    forward, backward = designs(problem((512,) * 3), (16, 4, 1), "generated", uses_mpi=True, rank=21)
    assert (forward.fused, backward.fused) == ({0}, {1})
    assert all(step.packed for _, step in forward.steps if isinstance(step, TransposeChunk)) and transfers(forward)
    assert not designs(problem((512,) * 3), (8, 8, 1), "generated", uses_mpi=True, rank=21)[0].fused


def test_a_batch_takes_no_more_exchanges_than_one_field():
    case = problem((64, 64, 64))
    one, three = (designs(case, (2, 2, 1), "cufft", batch=batch)[0] for batch in ((), (3,)))
    assert len(transfers(one)) == len(transfers(three)) == 2


def test_a_pencil_among_many_ranks_talks_to_its_row_and_column_in_large_messages():
    for design in designs(problem((4096,) * 3), (128, 256, 1), "cufft", uses_mpi=True, rank=12345):
        peers = {part.peer for parts in transfers(design) for part in parts}
        assert len(peers) == 128 + 256 - 1
        assert min(8 * math.prod(part.shape) for parts in transfers(design) for part in parts) >= 32 << 10


@pytest.mark.parametrize(("kinds", "own_passes"), [(None, 1), (("fft", "fft", "dct2"), 0)])
def test_the_norm_has_a_pass_of_its_own_only_if_no_other_takes_it_for_free(kinds, own_passes):
    found = designs(problem((512,) * 3, kinds=kinds), (4, 1, 1), "cufft")
    gathers = [[s for _, s in d.steps if isinstance(s, Local) and isinstance(s.work, Gather)] for d in found]
    assert [sum(step.dst == step.src for step in steps) for steps in gathers] == [0, own_passes]


def random_tasks(rng, library):
    """For each direction, those of every rank, with separate arrays and in place."""
    size, ndim, nodes = int(rng.choice([2, 4, 4, 4, 6])), int(rng.choice([2, 3, 3, 3, 4])), int(rng.choice([1, 2, 2]))
    shape = [int(rng.integers(1, rng.choice([8, 130, 130]))) for _ in range(ndim)]
    axes = rng.permutation(ndim).tolist() if rng.random() < 0.5 else list(range(ndim))
    modes, support = (
        [int(rng.integers(1, shape[axis] + 1)) if rng.random() < chance else None for axis in axes]
        for chance in rng.choice([0, 0, 0.7], 2)
    )
    kinds = rng.choice(["fft", str(rng.choice(["fft", "fft", "dct2"]))], ndim).tolist()
    case = problem(shape, str(rng.choice(["f8", "c16"])), axes, modes, kinds, support, rng.choice([None, "f4"]))
    grid, output = random_grid(rng, size, ndim), random_grid(rng, size, ndim) if rng.random() < 0.3 else None
    recipe = Recipe(grid, int(rng.choice([1, 2, 4])), None, int(rng.integers(1, nodes + 1)))
    path, batch, cliques = (
        stages.stages(case, grid, output),
        (3,) * (rng.random() < 0.3),
        np.arange(size) * nodes // size,
    )
    settings = [Setting(rank, size, nodes > 1, nodes == 1, False, cliques) for rank in range(size)]
    for each in path, stages.backward(path):
        yield [Task(each, batch, in_place, recipe, library, s) for s in settings for in_place in (False, True)]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(6))
def test_no_pass_overwrites_lines_that_it_has_yet_to_read(seed):
    """Nor do ranks differ in their handshakes. A run would show neither unless its lines fill several groups."""
    rng, library, overlapping = np.random.default_rng(seed), HostLibrary("backward", "portable", 0), 0
    for tasks in (tasks for _ in range(100) for tasks in random_tasks(rng, library)):
        handshakes = set()
        for task in tasks:
            design = design_of(task)
            others = ((type(s), getattr(s, "manner", None)) for _, s in design.steps if not isinstance(s, Local))
            handshakes.add((design.verdict_first, *others))
            for work, *views, _ in (step for _, step in design.steps if isinstance(step, Local)):
                dst, src = (v._replace(area=OUTPUT) if task.in_place and v.area == INPUT else v for v in views)
                if dst.area != PEERS and dst.overlaps(src):
                    assert (dst.dtype, dst.offset) == (src.dtype, src.offset) and dst.lies_like(src), (task, work)
                    overlapping += 1
        assert len(handshakes) == 1, tasks[0]
    assert overlapping > 50
