"""The geometry behind `Layout`, on more ranks than a test can start."""

import math

import numpy as np
import pytest

from shmem.layout import _owners
from shmem.layout._blocks import GridDecomposition, TableDecomposition, balanced_factors


def bisected(shape, count, rng):
    """Blocks from random cuts of the largest block, in random order."""
    boxes = [np.array([[0] * len(shape), shape])]
    while len(boxes) < count:
        boxes.sort(key=lambda box: (box[1] - box[0]).prod())
        left, right, axis = boxes[-1], boxes[-1].copy(), rng.integers(len(shape))
        left[1, axis] = right[0, axis] = rng.integers(left[0, axis], left[1, axis] + 1)
        boxes.append(right)
    table = rng.permutation(np.array(boxes, np.int64))
    return TableDecomposition(shape, table[:, 0], table[:, 1])


def assert_owners(blocks, count):
    painted = np.full([n + 2 for n in blocks.shape], -1)
    for rank in range(count):
        painted[tuple(slice(r.start + 1, r.stop + 1) for r in blocks.block_of(rank))] = rank
    cells = np.moveaxis(np.indices(painted.shape), 0, -1) - 1
    np.testing.assert_array_equal(_owners.owners_of(blocks, np)(cells), painted)


@pytest.mark.parametrize(
    "factors", [(1, 1), (3, 2), (7, 1), (9, 8), (3, 2, 1), (3, 2, 2), (6, 6, 5), (32, 32, 32), (2,) * 15 + (1,) * 17]
)
def test_chosen_grids_are_balanced(factors):
    assert balanced_factors(math.prod(factors), len(factors)) == factors


def test_ranks_run_through_the_grid_in_c_order():
    blocks = map(GridDecomposition((4, 9, 6), (2, 1, 3)).block_of, range(6))
    assert [(block[0].start, block[2].start) for block in blocks] == [(0, 0), (0, 2), (0, 4), (2, 0), (2, 2), (2, 4)]


@pytest.mark.parametrize(("shape", "grid"), [((50, 41, 23), (4, 1, 7)), ((3, 12), (5, 4)), ((0, 3), (2, 2))])
def test_owners_in_a_grid(shape, grid):
    assert_owners(GridDecomposition(shape, grid), math.prod(grid))


@pytest.mark.parametrize("shape", [(90,), (31, 45), (20, 17, 25), (4, 0)])
@pytest.mark.parametrize(("bins", "table"), [(1 << 20, 1 << 20), (12, 20)])
def test_owners_in_a_table(monkeypatch, shape, bins, table):
    monkeypatch.setattr(_owners, "_MOST_BINS", bins)
    monkeypatch.setattr(_owners, "_LONGEST_TABLE", table)
    assert_owners(bisected(shape, 60, np.random.default_rng(0)), 60)


def test_owners_in_a_pinwheel():
    corners = np.array([[0, 0, 2, 1], [2, 0, 3, 2], [1, 2, 3, 3], [0, 1, 1, 3], [1, 1, 2, 2]])
    table = TableDecomposition((3, 3), corners[:, :2], corners[:, 2:])
    assert table.find_hole() is None
    assert_owners(table, 5)


def test_a_hole_is_found_where_a_block_is_missing():
    whole = bisected((1 << 30, 1000, 7), 40, np.random.default_rng(1))
    assert whole.find_hole() is None
    for rank in range(40):
        rest = TableDecomposition(whole.shape, np.delete(whole.starts, rank, 0), np.delete(whole.stops, rank, 0))
        assert rest.find_hole() == (tuple(whole.starts[rank]) if all(whole.block_of(rank)) else None)
