import math

import numpy as np
import pytest
from layouts import uneven
from support import assert_same, is_poison, need_ranks, pattern, poisoned, random_grid, scatter_strides, upload

import shmem
from shmem.layout._redistribution import Redistribution

pytestmark = pytest.mark.sampled(8)


def slabs(team, shape, axis):
    return shmem.Layout(team, shape, [team.size if a == axis else 1 for a in range(len(shape))])


def test_blocks_tile_the_array_as_numpy_splits_it(team):
    layout = slabs(team, (3, 7), 1)
    columns = np.array_split(np.arange(7), team.size)
    assert [np.arange(7)[layout.slices_of(r)[1]].tolist() for r in range(team.size)] == [c.tolist() for c in columns]
    assert layout.shape == (3, len(columns[team.rank]))
    assert team.is_symmetric(layout.empty("f4"))


@pytest.mark.parametrize("root", [None, "last"])
def test_scatter_and_gather(team, root):
    layout, whole = slabs(team, (5, 2, 3), 1), pattern((5, 2, 3), "c8")
    local = layout.scatter(whole if team.rank == team.size - 1 else None, team.size - 1)
    assert_same(team, local, whole[layout.slices])
    gathered = layout.gather(local, root and team.size - 1)
    if root is None or team.rank == team.size - 1:
        assert type(gathered) is np.ndarray
        assert_same(team, gathered, whole)
    else:
        assert gathered is None


@pytest.mark.parametrize("batch", [(3,), (2, 1, 2), (0,)])
def test_leading_axes(team, batch):
    layouts = uneven(team, (5, 7, 4)), shmem.Layout(team, (5, 7, 4), (1, 0, 0))
    for source, target in layouts, layouts[::-1]:
        transpose = shmem.Transpose(source, target, "f4")
        for repeat, leading in enumerate([batch, (), batch]):
            whole = pattern((*leading, 5, 7, 4), "f4", repeat)
            src = source.scatter(None if team.rank else whole)
            assert_same(team, src, whole[(..., *source.slices)])
            dst = poisoned(team, (*leading, *target.shape), "f4", symmetric=repeat < 2)
            transpose(dst, src)
            assert_same(team, dst, whole[(..., *target.slices)])
            assert_same(team, target.gather(dst), whole)


def test_leading_axes_must_agree(world):
    rows, columns = slabs(world, (6, 6), 0), slabs(world, (6, 6), 1)
    transpose, a, b = shmem.Transpose(rows, columns, "f8"), rows.zeros(batch=(2, 3)), columns.zeros(batch=(2, 3))
    for _ in range(2):  # a cached call must not serve the same memory in another shape
        transpose(b, a)
    with pytest.raises(ValueError, match=r"leading axes \(3, 2\) and src has \(2, 3\)"):
        transpose(b.reshape(3, 2, *columns.shape), a)
    need_ranks(world, 2)
    if world.rank == 0:
        a, b = a.reshape(6, *rows.shape), b.reshape(6, *columns.shape)
    with pytest.raises(shmem.MismatchError):
        transpose(b, a)
        world.device.synchronize()
    with pytest.raises(shmem.MismatchError, match=r"leading axes \((6,|2, 3)\)"):
        rows.gather(a)


@pytest.mark.parametrize("seed", range(16))
def test_random_layouts(team, seed):
    rng, own = np.random.default_rng(seed), np.random.default_rng([seed, team.rank])
    ndim, dtype = seed % 5 + 1, rng.choice(["u1", "f4", "c8", "c16"])
    shape = tuple(rng.integers(1, 2 + round(40_000 ** (1 / ndim)), ndim).tolist())
    source, target = (shmem.Layout(team, shape, random_grid(rng, team.size, ndim)) for _ in range(2))
    symmetric = poisoned(team, target.shape, dtype, symmetric=True)
    local = poisoned(team, target.shape, dtype)
    with shmem.Transpose(source, target, dtype) as transpose:
        for repeat, dst in enumerate(
            [symmetric, symmetric, [local, scatter_strides(local, own), symmetric][own.integers(3)]]
        ):
            whole = pattern(shape, dtype, seed, repeat)
            src = upload(team, whole[source.slices].copy())
            transpose(dst, scatter_strides(src, own) if repeat else src)
            assert_same(team, dst, whole[target.slices])
    with pytest.raises(shmem.ClosedError):
        transpose(dst, src)


@pytest.mark.parametrize("where", ["symmetric", "local", "symmetric in Fortran order"])
def test_boxes_larger_than_the_chunks(world, where):
    shape = (95 if world.device.backend == "host" else 285, 131, 257)
    source, target, whole = slabs(world, shape, 0), slabs(world, shape, 2), pattern(shape, "c16")
    flipped = "Fortran" in where
    dst = poisoned(world, target.shape[:: 1 - 2 * flipped], "c16", symmetric=where != "local")
    dst = dst.T if flipped else dst
    shmem.Transpose(source, target, "c16")(dst, upload(world, whole[source.slices]))
    assert_same(world, dst, whole[target.slices])


def test_data_goes_only_to_peers_that_share_it(world):
    layout = slabs(world, (12, 12), 0)
    schedule = Redistribution(world.rank, layout._blocks, layout._blocks).schedule(4, (48, 4), (48, 4))
    assert [(box.peer, box.nbytes) for box in schedule.sends] == [(world.rank, 4 * math.prod(layout.shape))]


def test_bad_layouts(world):
    for grid in [(world.size + 1, 1), (world.size,), (-world.size, -1)]:
        with pytest.raises(ValueError, match=rf"for example \({world.size}, 1\)"):
            shmem.Layout(world, (4, 4), grid)
    with pytest.raises(ValueError, match=r"^making a transpose .*\(4, 4\) is expected"):
        shmem.Transpose(slabs(world, (4, 4), 0), slabs(world, (4, 5), 1), "f4")


def test_absurd_arguments_get_short_errors(world):
    huge, endless, layout = 10**5000, range(1, 10**12), slabs(world, (4, 4), 0)
    for call in [
        *(lambda shape=shape: shmem.Layout(world, shape, (0, 1)) for shape in [(huge, 2), (huge, 0), endless]),
        *(lambda grid=grid: shmem.Layout(world, (4, 4), grid) for grid in [(huge, 0), endless]),
        *(lambda batch=batch: layout.empty(batch=batch) for batch in [huge, (0, huge), -huge, endless]),
        lambda: shmem.Layout.from_slices(world, (4, 4), np.s_[::huge, :]),
        lambda: shmem.Layout.from_slices(world, (4, 4), [slice(huge)] * 10_000),
    ]:
        with pytest.raises((ValueError, shmem.OutOfMemoryError), match=r"shape|grid|batch|slice") as caught:
            call()
        assert len(str(caught.value)) < 400


def test_one_rank_s_mistake_raises_everywhere(world):
    need_ranks(world, 2)
    rows, columns, odd = slabs(world, (10, 10), 0), slabs(world, (10, 10), 1), world.rank == 0
    with pytest.raises(shmem.MismatchError, match="rank 0 made Transpose"):
        shmem.Transpose(rows, rows if odd else columns, "f4")
    there, back = shmem.Transpose(rows, columns, "f4"), shmem.Transpose(columns, rows, "f4")
    a, b = (poisoned(world, layout.shape, "f4", symmetric=True) for layout in (rows, columns))
    with pytest.raises(ValueError, match=rf"\({rows.shape[0]}, 10\) is expected" if odd else "rank 0 passed a bad"):
        there(b, np.zeros((10, 11), "f4") if odd else a)
        world.device.synchronize()
    with pytest.raises(shmem.MismatchError):
        there(b, world.device.xp.ones_like(a)) if odd else back(a, world.device.xp.ones_like(b))
        world.device.synchronize()
    assert is_poison(world, a)
    assert is_poison(world, b)
