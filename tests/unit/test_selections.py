"""The geometry behind `Layout.select`, on more ranks than a test can start."""

import math

import numpy as np
import pytest
from layouts import bisected

from shmem.halo._geometry import Mirrors
from shmem.layout._blocks import GridDecomposition, SelectedGrid, common, extents
from shmem.layout._owners import Owners
from shmem.layout._slicing import as_selection, restrict


def random_index(rng, shape):
    def bound(low, high):
        return None if rng.random() < 0.5 else int(rng.integers(low, high))

    return tuple(slice(bound(-n - 2, n // 2 + 1), bound(-2, n + 3), rng.choice([1, 1, 2, 3, 7, 10**30])) for n in shape)


def cut_out(whole, block):
    return whole[tuple(slice(r.start, r.stop) for r in block)]


def owners(device, blocks, cells):
    backend = device._backend
    found = Owners(blocks, backend)(device.xp.asarray(cells), (False,) * len(blocks.shape), backend.stream(None))
    return device.to_host(found)


@pytest.mark.parametrize(
    ("shape", "grid"), [((48,), (6,)), ((40,), (17,)), ((23, 5), (4, 7)), ((16, 9, 12), (4, 1, 3))]
)
@pytest.mark.parametrize("cut", ["grid", "slices"])
def test_selections_of_selections_agree_with_numpy(device, shape, grid, cut):
    rng, size = np.random.default_rng(0), math.prod(grid)
    for _ in range(12):
        blocks = GridDecomposition(shape, grid) if cut == "grid" else bisected(shape, size, rng)
        whole = np.arange(math.prod(shape)).reshape(shape)
        for _ in range(2):
            index = random_index(rng, whole.shape)
            kept, painted = as_selection(index, whole.shape), np.full(whole[index].shape, -1)
            for rank in range(size):
                part, where = restrict(blocks, rank, kept)
                found = cut_out(whole, blocks.block_of(rank))[where]
                assert found.shape == extents(part.block_of(rank))
                assert np.array_equal(found, cut_out(whole[index], part.block_of(rank)))
                cut_out(painted, part.block_of(rank))[...] = rank
            assert part.shape == painted.shape and (painted >= 0).all()
            assert np.array_equal(owners(device, part, np.moveaxis(np.indices(part.shape), 0, -1)), painted)
            region = tuple(range(n // 3, n - n // 4) for n in part.shape)
            expected = [(rank, part.block_of(rank)) for rank in range(size) if all(common(part.block_of(rank), region))]
            assert list(part.overlapping(region)) == expected
            blocks, whole = part, whole[index]


@pytest.mark.parametrize("index", [np.s_[7:8, :], np.s_[::9, 1:], np.s_[12:, ::4]])
@pytest.mark.parametrize("periodic", [True, False])
def test_a_halo_finds_the_same_neighbours_as_in_a_table(index, periodic):
    part = GridDecomposition((20, 6), (7, 3)).select(as_selection(index, (20, 6)))
    table = part.as_table()
    for rank in range(21):
        assert table.block_of(rank) == part.block_of(rank)
        ours, theirs = (Mirrors(blocks, rank, (1, 2), (periodic,) * 2) for blocks in (part, table))
        assert (ours.of_cells, ours.of_ghosts) == (theirs.of_cells, theirs.of_ghosts)


def test_a_selection_is_a_plain_grid_only_if_its_cuts_are_even():
    def selected(index):
        return GridDecomposition((16, 9), (4, 1)).select(as_selection(index, (16, 9)))

    assert selected(np.s_[1::2, 3:4]).name == GridDecomposition((8, 1), (4, 1)).name
    uneven = [selected(index) for index in (np.s_[:8, :], np.s_[8:, :], np.s_[::8, :], np.s_[1:, :])]
    assert all(isinstance(blocks, SelectedGrid) for blocks in uneven)
    assert len({blocks.name for blocks in uneven}) == len(uneven)
    assert selected(np.s_[3:4, :]).name == selected(np.s_[-13:9:50, ...]).name


def test_the_cost_is_not_that_of_the_array_or_the_job(device):
    shape = (1 << 40, 1 << 15)
    blocks = GridDecomposition(shape, (1 << 20, 1 << 10))
    part, where = restrict(blocks, (1 << 29) + 1, as_selection(np.s_[:: 1 << 39, 33:34], shape))
    assert where == (slice(0, 1, 1), slice(1, 2, 1))
    assert [rank for rank, _ in part.overlapping((range(2), range(1)))] == [1, (1 << 29) + 1]
    assert owners(device, part, [[0, 0], [1, 0], [2, 0]]).tolist() == [1, (1 << 29) + 1, -1]
