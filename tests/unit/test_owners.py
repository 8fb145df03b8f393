"""The lookup behind `Layout.owner` and `Layout.locate`, on more ranks than a test can start."""

import math

import numpy as np
import pytest
from layouts import bisected

from shmem.layout import _owners
from shmem.layout._blocks import GridDecomposition, TableDecomposition


def find(device, blocks, values, periodic=False):
    backend = device._backend
    owners = _owners.Owners(blocks, backend)
    return device.to_host(owners(device.xp.asarray(values), (periodic,) * len(blocks.shape), backend.stream(None)))


def assert_owners(device, blocks, count):
    painted = np.full([n + 2 for n in blocks.shape], -1)
    for rank in range(count):
        painted[tuple(slice(r.start + 1, r.stop + 1) for r in blocks.block_of(rank))] = rank
    cells = np.moveaxis(np.indices(painted.shape), 0, -1) - 1
    np.testing.assert_array_equal(find(device, blocks, cells), painted)
    np.testing.assert_array_equal(find(device, blocks, cells + 0.75), painted)


def holder(blocks, cell):
    return next(blocks.overlapping(tuple(range(i, i + 1) for i in cell)), [-1])[0]


@pytest.mark.parametrize(
    ("shape", "grid"),
    [((50, 41, 23), (4, 1, 7)), ((3, 12), (5, 4)), ((0, 3), (2, 2)), ((3, 4, 2, 5, 3), (2, 1, 3, 2, 1))],
)
def test_owners_in_a_grid(device, shape, grid):
    assert_owners(device, GridDecomposition(shape, grid), math.prod(grid))


@pytest.mark.parametrize("shape", [(90,), (31, 45), (20, 17, 25), (4, 0)])
@pytest.mark.parametrize(("bins", "table"), [(1 << 20, 1 << 20), (12, 20)])
def test_owners_in_a_table(device, monkeypatch, shape, bins, table):
    monkeypatch.setattr(_owners, "_MOST_BINS", bins)
    monkeypatch.setattr(_owners, "_LONGEST_TABLE", table)
    assert_owners(device, bisected(shape, 60, np.random.default_rng(0)), 60)


def test_owners_in_a_pinwheel(device):
    corners = np.array([[0, 0, 2, 1], [2, 0, 3, 2], [1, 2, 3, 3], [0, 1, 1, 3], [1, 1, 2, 2]])
    table = TableDecomposition((3, 3), corners[:, :2], corners[:, 2:])
    assert table.find_hole() is None
    assert_owners(device, table, 5)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_cells_of_every_integer_type(device, dtype):
    blocks, limits = GridDecomposition((70_000,), (999,)), np.iinfo(dtype)
    cells = [0, 100, limits.min, limits.max, limits.max // 2 + 1, min(limits.max, (1 << 32) + 5)]
    assert find(device, blocks, np.array(cells, dtype)[:, None]).tolist() == [holder(blocks, [i]) for i in cells]


@pytest.mark.parametrize("length", [(1 << 30) - 1, 1 << 30, (1 << 30) + 1, (1 << 32) + 7, (1 << 55) + 3])
def test_cells_beside_the_cuts_of_a_long_axis(device, length):
    grids = [(GridDecomposition((length,), (parts,)), parts) for parts in (1, 2, 3, 7, 641, 1024)]
    for blocks, count in *grids, (bisected((length,), 50, np.random.default_rng(0)), 50):
        cells = [blocks.block_of(rank)[0].stop + shift for rank in range(count) for shift in (-1, 0)]
        assert find(device, blocks, np.array(cells)[:, None]).tolist() == [holder(blocks, [i]) for i in cells]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("length", [1, 7, (1 << 24) + 1, (1 << 24) + 3, 1 << 30, (1 << 40) + 1])
def test_positions_wrap_exactly(device, dtype, length):
    marks = np.array([1e-20, 0.5, 1, length, 2 * length, 2**30, 2**31, 2**32, 2**62, 2**63, 2**64, 1e30, 3e38], dtype)
    marks = np.concatenate([marks, np.nextafter(marks, -np.inf), np.nextafter(marks, np.inf), np.zeros(1, dtype)])
    x = np.concatenate([marks, -marks, np.array([np.nan, np.inf, -np.inf], dtype)])[:, None]
    cells = [math.floor(value) for value in x[:-3, 0].tolist()]
    blocks = GridDecomposition((length,), (min(length, 1 << 25),))
    assert find(device, blocks, x, True).tolist() == [holder(blocks, [i % length]) for i in cells] + [-1] * 3
    assert find(device, blocks, x, False).tolist() == [holder(blocks, [i]) for i in cells] + [-1] * 3
