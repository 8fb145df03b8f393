import numpy as np
import pytest
from layouts import uneven
from support import assert_same, need_ranks, pattern

import shmem


def test_zeros_in_a_grid_are_chosen(world):
    pencils = {1: (1, 1), 2: (2, 1), 3: (3, 1), 4: (2, 2), 5: (5, 1), 6: (3, 2), 7: (7, 1), 8: (4, 2)}[world.size]
    layout = shmem.Layout(world, (9, 9, 9), (0, 1, 0))
    assert layout.grid == (pencils[0], 1, pencils[1])
    assert layout == shmem.Layout(world, (9, 9, 9), layout.grid)
    assert layout.coords == np.unravel_index(world.rank, layout.grid)
    assert shmem.Layout(world, (9, 9), (0, world.size)).grid == (1, world.size)
    with pytest.raises(ValueError, match="product is the team's size"):
        shmem.Layout(world, (9, 9), (0, world.size + 1))


@pytest.mark.parametrize("shape", [(7,), (2, 9), (5, 4, 6), (3, 0)])
@pytest.mark.parametrize("cut", ["grid", "slices"])
def test_indices_and_owners(team, shape, cut):
    layout = uneven(team, shape) if cut == "slices" else shmem.Layout(team, shape, [0] * len(shape))
    for found, expected in zip(layout.indices(), np.ix_(*(np.r_[s] for s in layout.slices)), strict=True):
        assert_same(team, found, expected.astype("i8"))
    painted = np.full([n + 2 for n in shape], -1)
    for rank in range(team.size):
        painted[tuple(slice(s.start + 1, s.stop + 1) for s in layout.slices_of(rank))] = rank
    cells = np.moveaxis(np.indices(painted.shape), 0, -1) - 1
    for given in cells, cells.tolist(), cells.astype(">i2"), cells.astype("u8"), team.device.xp.asarray(cells, "i4"):
        assert isinstance(layout.owner(given), team.device.xp.ndarray)
        assert_same(team, layout.owner(given), painted)
    assert_same(team, layout.owner([-1] * len(shape)), np.array(-1))
    assert layout.owner(np.empty((0, len(shape)), int)).shape == layout.owner([]).shape == (0,)


def test_bad_cells(world):
    layout = shmem.Layout(world, (4, 4), (0, 0))
    with pytest.raises(TypeError, match=r"owner.*float64, but integers"):
        layout.owner(np.zeros((3, 2)))
    with pytest.raises(ValueError, match=r"\(2, 3\), but \(\.\.\., 2\)"):
        layout.owner(np.zeros((2, 3), int))


@pytest.mark.parametrize("cut", ["grid", "slices"])
def test_positions_are_located(world, cut):
    shape, xp = (9, 5, 7), world.device.xp
    layout = uneven(world, shape) if cut == "slices" else shmem.Layout(world, shape, (0, 1, 0))
    painted = np.empty(shape, "i8")
    for rank in range(world.size):
        painted[layout.slices_of(rank)] = rank
    x = np.random.default_rng(world.rank).integers(-20, 60, (2, 700, 3)) / 4
    cells = np.floor(x).astype(int)
    wrapped = painted[tuple(np.moveaxis(cells % shape, -1, 0))]
    unaligned = np.zeros(x.shape[:-1], [("id", "u1"), ("x", "f8", 3)])["x"]
    unaligned[...] = x
    columns = xp.asarray(x.transpose(2, 0, 1).copy()).transpose(1, 2, 0)
    for given in x, x.tolist(), x.astype(">f8"), unaligned, columns, xp.asarray(x[:, ::-1].copy())[:, ::-1]:
        assert isinstance(layout.locate(given), xp.ndarray)
        assert_same(world, layout.locate(given), wrapped)
    outside = (cells < 0) | (cells >= shape)
    assert_same(world, layout.locate(x, periodic=False), np.where(outside.any(axis=-1), -1, wrapped))
    assert_same(world, layout.locate(x, periodic=[True, False, True]), np.where(outside[..., 1], -1, wrapped))
    assert_same(world, layout.locate([-1, 5, -1]), np.array(painted[8, 0, 6]))
    assert layout.locate(np.empty((0, 3))).shape == layout.locate([]).shape == (0,)
    with pytest.raises(ValueError, match=r"ranks\[0\] is -1"):
        world.migrate(layout.locate([[0, np.nan, 0]]), xp.zeros(1))


def test_bad_positions(world):
    layout = shmem.Layout(world, (4, 4), (0, 0))
    with pytest.raises(TypeError, match=r"locate.*int64, but float32 or float64.*use owner"):
        layout.locate(np.zeros((3, 2), "i8"))
    with pytest.raises(TypeError, match="float16"):
        layout.locate(np.zeros((3, 2), "f2"))
    with pytest.raises(ValueError, match=r"x has shape \(2, 3\), but \(\.\.\., 2\)"):
        layout.locate(np.zeros((2, 3)))
    with pytest.raises(ValueError, match="each of the 2 axes"):
        layout.locate(np.zeros((3, 2)), periodic=[True])
    with pytest.raises(TypeError, match="periodic must be True or False"):
        layout.locate(np.zeros((3, 2)), periodic="no")


def test_slices_are_read_as_numpy_reads_them(world):
    whole, last = pattern((6, 5), "f4"), world.size - 1
    own = {0: np.s_[:-2, ...], last: np.s_[-2:99, :]}.get(world.rank, np.s_[4:1, 2:]) if last else ...
    layout = shmem.Layout.from_slices(world, whole.shape, own)
    assert (layout.grid, layout.coords, layout.shape) == (None, None, whole[own].shape)
    assert_same(world, layout.scatter(whole), whole[own])


def test_layouts_are_equal_if_their_blocks_are(world):
    need_ranks(world, 2)
    a, b = uneven(world, (9, 9)), uneven(world, (9, 9))
    other = shmem.Layout.from_slices(world, (9, 9), a.slices_of(world.size - 1 - world.rank))
    assert len({a, b, other}) == 2
    assert repr(a) == repr(b) != repr(other)
    assert len(repr(a)) < 60


def hears_rank_0(team):
    """Whether errors here quote that rank's words. A kernel passes on only numbers."""
    return team.rank == 0 or not team.kernels_can_wait


def test_overlaps_and_holes_raise_everywhere(world):
    rank, size = world.rank, world.size
    with pytest.raises(ValueError, match=rf"hole: no rank owns cell \({size - 1}, 2\)"):
        shmem.Layout.from_slices(world, (size, 3), np.s_[rank : rank + 1, : 3 - (rank == size - 1)])
    need_ranks(world, 2)
    row = min(rank, size - 2)  # the volumes add up, though the last row is missing
    with pytest.raises(ValueError, match=rf"rank {size - 2} and .* of rank {size - 1} overlap in \[{size - 2}:"):
        shmem.Layout.from_slices(world, (size, 3), np.s_[row : row + 1, :])
    with pytest.raises(shmem.MismatchError, match=rf"shape \({size}, 4\)"):
        shmem.Layout.from_slices(world, (size, 3 + (rank == 0)), np.s_[rank : rank + 1, :])


@pytest.mark.parametrize(
    ("bad", "text"),
    [(np.s_[::2, :], "step"), (np.s_[:], "2 slices"), (np.s_[0, :], "one slice"), (np.s_[:1.5, :], "integer bounds")],
)
def test_one_rank_s_bad_slices_raise_everywhere(world, bad, text):
    with pytest.raises((TypeError, ValueError), match=text if hears_rank_0(world) else "rank 0 passed a bad"):
        shmem.Layout.from_slices(world, (4, 4), bad if world.rank == 0 else np.s_[:0, :0])


def test_arrays_with_leading_axes(world):
    layout = uneven(world, (5, 4))
    assert layout.empty(batch=3).shape == (3, *layout.shape)
    assert_same(world, layout.zeros("i2", batch=(2, 1)), np.zeros((2, 1, *layout.shape), "i2"))
    with pytest.raises(ValueError, match="negative" if hears_rank_0(world) else "rank 0 passed a bad"):
        layout.empty(batch=2 if world.rank else -1)
    need_ranks(world, 2)
    text = r"batch=\(2,\)"
    with pytest.raises(shmem.MismatchError, match=text):
        layout.zeros(batch=3 if world.rank else 2)
    with pytest.raises(shmem.MismatchError, match=text):
        layout.zeros(batch=() if world.rank else 2)
