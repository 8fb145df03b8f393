import numpy as np
import pytest
from layouts import uneven
from support import assert_same, need_ranks, pattern

import shmem


def cut_as(world, shape, cut):
    return uneven(world, shape) if cut == "slices" else shmem.Layout(world, shape, (0, 1, 0))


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
    layout = cut_as(world, shape, cut)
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


@pytest.mark.parametrize("cut", ["grid", "slices"])
@pytest.mark.parametrize("index", [np.s_[-2:-1, ...], np.s_[1::7, :99, 2::2], np.s_[:, 4:2, :]], ids=str)
def test_a_selection_is_a_layout_of_that_part(world, cut, index):
    layout, whole = cut_as(world, (9, 5, 7), cut), pattern((2, 9, 5, 7), "f4")
    a, expected = world.device.xp.asarray(whole[(..., *layout.slices)]), whole[(slice(None), *index)]
    part, where = layout.select(index)
    assert part.global_shape == expected.shape[1:] and part == layout.select(index)[0] != layout
    assert part.grid is None or part == shmem.Layout(world, part.global_shape, part.grid)
    assert_same(world, part.gather(a[where]), expected)
    even = cut_as(world, part.global_shape, "grid")
    assert_same(world, part.normal(5), even.gather(even.normal(5))[part.slices])
    cells = np.moveaxis(np.indices(part.shape), 0, -1) + [s.start for s in part.slices]
    assert_same(world, part.owner(cells), np.full(part.shape, world.rank))
    assert_same(world, part.locate(cells + 0.5 - part.global_shape), np.full(part.shape, world.rank))
    smaller, within = part.select(np.s_[..., 1::2])
    assert_same(world, smaller.gather(a[where][within]), expected[..., 1::2])


@pytest.mark.parametrize("cut", ["grid", "slices"])
def test_a_selection_works_wherever_a_layout_does(world, cut, folder):
    layout, whole = cut_as(world, (12, 4, 7), cut), np.random.default_rng(0).random((12, 4, 7))
    part, where = layout.select(np.s_[8:, :, :6:2])
    a, expected = layout.scatter(whole)[where], whole[8:, :, :6:2]
    part.save(folder / "part.npy", a)
    assert_same(world, np.load(folder / "part.npy"), expected)
    assert_same(world, part.load(folder / "part.npy"), expected[part.slices])

    rows = shmem.Layout(world, part.global_shape, (0, 1, 1))
    with shmem.Transpose(part, rows, "f8") as transpose:
        transpose(b := rows.zeros(), a)
    assert_same(world, b, expected[rows.slices])

    with shmem.Halo(part, 1, "f8") as halo:
        padded = halo.zeros()
        padded[halo.interior] = a
        halo.update(padded)
    assert_same(world, padded, np.pad(expected, 1, "wrap")[tuple(slice(s.start, s.stop + 2) for s in part.slices)])

    with shmem.fft.Plan(world, part.global_shape, "f8", grid=part) as plan:
        assert plan.input.slices == part.slices
        np.testing.assert_allclose(plan.output.gather(plan.forward(a)), np.fft.rfftn(expected), atol=1e-12)


@pytest.mark.parametrize(
    ("bad", "text"),
    [
        (np.s_[2, :], "write 2:3"),
        (np.s_[:, -1], "write -1:(?!0)"),
        (np.s_[::-1, :], "axis 0 has step -1"),
        (np.s_[:, ::0], "axis 1 has step 0"),
        (np.s_[:], "2 slices"),
    ],
)
def test_one_rank_s_bad_selection_raises_everywhere(world, bad, text):
    with pytest.raises((TypeError, ValueError), match=text if hears_rank_0(world) else "rank 0 passed a bad"):
        shmem.Layout(world, (4, 4), (0, 1)).select(bad if world.rank == 0 else ...)


def test_ranks_must_select_the_same_points(world):
    need_ranks(world, 2)
    rows, columns = shmem.Layout(world, (4, 4), (0, 1)), shmem.Layout(world, (4, 4), (1, 0))
    with pytest.raises(shmem.MismatchError, match=r"select.*\[0:3:2, 0:4\]"):
        rows.select(np.s_[:: 1 if world.rank else 2, :])
    with pytest.raises(shmem.MismatchError, match=r"grid=\(1, "):
        (rows if world.rank else columns).select(...)
    assert rows.select(np.s_[-1:, ...] if world.rank else np.s_[3:9:5, :4])[0].global_shape == (1, 4)


def test_noise_is_the_same_for_every_layout(world):
    shape, last = (3, 5, 7), world.size - 1
    on_one = shmem.Layout.from_slices(world, shape, ... if world.rank == last else np.s_[:0, ...])
    for dtype in "f8", "c16":
        whole = on_one.gather(on_one.normal(7, dtype, batch=2))
        assert len(np.unique(whole)) == whole.size
        for layout in (
            uneven(world, shape),
            shmem.Layout(world, shape, (0, 1, 1)),
            shmem.Layout(world, shape, (1, 1, 0)),
        ):
            assert isinstance(layout.normal(7), world.device.xp.ndarray)
            assert_same(world, layout.normal(7, dtype, batch=(1, 2)), whole[(None, ..., *layout.slices)])
            assert_same(world, layout.normal(np.uint8(7), dtype), whole[0][layout.slices])


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"seed": -1}, ValueError, "seed -1 must be from 0"),
        ({"seed": 2**64}, ValueError, r"to 2\*\*64 - 1"),
        ({"seed": 1.0}, TypeError, "seed must be an integer"),
        ({"seed": None}, TypeError, "seed must be an integer"),
        ({"seed": 0, "dtype": "f2"}, TypeError, "not float16"),
        ({"seed": 0, "dtype": ">f8"}, TypeError, "not >f8"),
        ({"seed": 0, "batch": -1}, ValueError, "negative"),
    ],
)
def test_bad_arguments_for_noise(world, arguments, error, text):
    with pytest.raises(error, match=f"normal.*{text}"):
        shmem.Layout(world, (1,), (0,)).normal(**arguments)
