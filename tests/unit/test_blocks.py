"""The geometry behind `Layout`, on more ranks than a test can start."""

import math

import numpy as np
import pytest
from layouts import bisected

from shmem.layout._blocks import GridDecomposition, TableDecomposition, balanced_factors


@pytest.mark.parametrize(
    "factors", [(1, 1), (3, 2), (7, 1), (9, 8), (3, 2, 1), (3, 2, 2), (6, 6, 5), (32, 32, 32), (2,) * 15 + (1,) * 17]
)
def test_chosen_grids_are_balanced(factors):
    assert balanced_factors(math.prod(factors), len(factors)) == factors


def test_ranks_run_through_the_grid_in_c_order():
    blocks = map(GridDecomposition((4, 9, 6), (2, 1, 3)).block_of, range(6))
    assert [(block[0].start, block[2].start) for block in blocks] == [(0, 0), (0, 2), (0, 4), (2, 0), (2, 2), (2, 4)]


def test_a_hole_is_found_where_a_block_is_missing():
    whole = bisected((1 << 30, 1000, 7), 40, np.random.default_rng(1))
    assert whole.find_hole() is None
    for rank in range(40):
        rest = TableDecomposition(whole.shape, np.delete(whole.starts, rank, 0), np.delete(whole.stops, rank, 0))
        assert rest.find_hole() == (tuple(whole.starts[rank]) if all(whole.block_of(rank)) else None)
