"""Halos against numpy.pad and numpy.add.at, and what happens when ranks disagree."""

import gc
import math
import time
import weakref

import numpy as np
import pytest
from support import assert_same, delay, need_ranks, pattern, random_grid, scatter_strides, upload

import shmem
from shmem._engine.program import Program

DTYPES = ["f8", "f4", "c16", "i4", "u1", "c8", "i2", "f2", "i8", "?"]


def random_blocks(rng, shape, size):
    """Cuts a random block in two until there is one for each rank. Some are empty."""
    blocks = [[slice(0, n) for n in shape]]
    while len(blocks) < size:
        old, axis = blocks[rng.integers(len(blocks))], rng.integers(len(shape))
        cut = int(rng.integers(old[axis].start, old[axis].stop + 1))
        blocks.append([*old[:axis], slice(cut, old[axis].stop), *old[axis + 1 :]])
        old[axis] = slice(old[axis].start, cut)
    return [blocks[i] for i in rng.permutation(size)]


def random_halo(team, seed):
    rng = np.random.default_rng([seed, team.size])
    ndim = 1 + seed % 4
    shape = rng.integers(1, [0, 14, 10, 7, 4][ndim], ndim).tolist()
    if seed % 3:
        layout = shmem.Layout(team, shape, random_grid(rng, team.size, ndim))
    else:
        layout = shmem.Layout.from_slices(team, shape, random_blocks(rng, shape, team.size)[team.rank])
    width = rng.choice([[0, 1, 2, 5, 30], [0, 1, 2, 3, 11], [0, 1, 1, 2, 4], [0, 1, 1]][ndim - 1], ndim).tolist()
    halo = shmem.Halo(layout, width, DTYPES[seed % len(DTYPES)], periodic=(rng.random(ndim) < 0.7).tolist())
    return halo, [(), (), (3,), (2, 1), (0,), (2,), ()][seed % 7]


def mirrored(halo, rank):
    """For each place of a rank's padded block, the flat global index that it shows, or -1."""
    shape = halo.layout.global_shape
    cells = np.arange(math.prod(shape)).reshape(shape)
    for axis, (width, periodic) in enumerate(zip(halo.width, halo.periodic, strict=True)):
        pads = [(width * (a == axis),) * 2 for a in range(len(shape))]
        cells = np.pad(cells, pads, "wrap") if periodic else np.pad(cells, pads, constant_values=-1)
    slices = halo.layout.slices_of(rank)
    return cells[tuple(slice(s.start, s.stop + 2 * w) for s, w in zip(slices, halo.width, strict=True))]


def place(team, values, seed):
    """Symmetric, plain, strided, strided and symmetric, or NumPy: neighbours have different kinds."""
    symmetric = upload(team, values, symmetric=True)
    backwards = upload(team, values[..., ::-1].copy(), symmetric=True)[..., ::-1]
    strided = scatter_strides(upload(team, values), np.random.default_rng([seed, team.rank]))
    kinds = [symmetric, upload(team, values), strided, backwards, values.copy()]
    return kinds[(seed // 2 + team.rank) % 5 if seed % 2 else 0]


def before_and_after_update(halo, batch, *origin):
    layout = halo.layout
    whole = pattern((*batch, *layout.global_shape), halo.dtype, *origin)
    before = pattern((*batch, *halo.shape), halo.dtype, *origin, 1 + layout.team.rank)
    before[halo.interior] = whole[(..., *layout.slices)]
    cells = mirrored(halo, layout.team.rank)
    after = before.copy()
    after[..., cells >= 0] = whole.reshape(*batch, math.prod(layout.global_shape))[..., cells[cells >= 0]]
    return before, after


def before_and_after_accumulate(halo, batch, *origin):
    """Small whole numbers, whose sums are exact in any order."""
    layout = halo.layout
    total = np.zeros((*batch, math.prod(layout.global_shape)), halo.dtype)
    for rank in range(layout.team.size):
        cells, rng = mirrored(halo, rank), np.random.default_rng([*origin, rank])
        real, imaginary = rng.integers(-3, 4, (2, *batch, *cells.shape))
        values = (real + 1j * imaginary if halo.dtype.kind == "c" else real > 2 if halo.dtype == bool else real).astype(
            halo.dtype
        )
        np.add.at(total, (..., cells[cells >= 0]), values[..., cells >= 0])
        if rank == layout.team.rank:
            before = values
    after = before.copy()
    after[halo.interior] = total.reshape(*batch, *layout.global_shape)[(..., *layout.slices)]
    return before, after


def check(team, halo, batch=(), seed=0):
    """Each call twice on one array, since a repeated call takes another path."""
    a = place(team, np.zeros((*batch, *halo.shape), halo.dtype), seed)
    for call, make in ((halo.update, before_and_after_update), (halo.accumulate, before_and_after_accumulate)):
        for repeat in range(2):
            before, after = make(halo, batch, seed, repeat)
            team.device.copy(a, before)
            call(a)
            assert_same(team, a, after)


@pytest.mark.parametrize("first", range(0, 42, 14))
def test_random_halos_agree_with_numpy(world, first):
    for seed in range(first, first + 14):
        halo, batch = random_halo(world, seed)
        with halo:
            check(world, halo, batch, seed)


def test_the_window_is_that_on_numpy_pad(team):
    layout = shmem.Layout(team, (7, 6, 5), (0, 0, 1))
    whole, halo = pattern(layout.global_shape, "f8", 1), shmem.Halo(layout, 2, "f8")
    a = halo.empty()
    assert team.is_symmetric(a) and a.shape == halo.shape == tuple(n + 4 for n in layout.shape)
    assert (halo.width, halo.periodic) == ((2, 2, 2), (True, True, True))
    a[halo.interior] = upload(team, whole[layout.slices])
    halo.update(a)
    assert_same(team, a, np.pad(whole, 2, "wrap")[tuple(slice(s.start, s.stop + 4) for s in layout.slices)])
    assert_same(team, halo.zeros(batch=(2, 3)), np.zeros((2, 3, *halo.shape)))


@pytest.mark.parametrize("seed", [0, 1])
def test_faces_larger_than_the_routes_buffers(world, seed):
    check(world, shmem.Halo(shmem.Layout(world, (2 * world.size, 200, 190), (0, 1, 1)), (2, 1, 1), "f8"), (), seed)


@pytest.mark.parametrize(("shape", "width"), [((0, 4), 1), ((1, 1), (3, 7)), ((2,), 1), ((5, 5), 0)])
def test_degenerate_shapes(world, shape, width):
    halo = shmem.Halo(shmem.Layout(world, shape, (0,) * len(shape)), width, "f4", periodic=0 not in shape)
    check(world, halo)


def test_records_are_updated_but_not_added(world):
    halo = shmem.Halo(shmem.Layout(world, (9, 4), (0, 1)), 1, [("id", "i2"), ("tag", "S3")])
    a, after = before_and_after_update(halo, (), 3)
    halo.update(a)
    assert a.tobytes() == after.tobytes()
    with pytest.raises(TypeError, match="cannot be added"):
        halo.accumulate(a)


def test_accumulate_is_the_adjoint_and_gives_the_same_bits(world):
    layout = shmem.Layout(world, (7, 6, 5), (0, 0, 1))
    halo = shmem.Halo(layout, (3, 2, 6), "f8", periodic=(True, False, True))
    x, y = pattern(layout.shape, "f8", world.rank, 1), pattern(halo.shape, "f8", world.rank, 2)
    padded = halo.zeros()
    padded[halo.interior] = upload(world, x)
    halo.update(padded)
    sums = []
    for repeat in range(4):
        a = place(world, y, repeat)
        delay(world.device, 0.003 * ((world.rank + repeat) % 3))
        halo.accumulate(a)
        sums.append(world.device.to_host(a))
    assert len({found.tobytes() for found in sums}) == 1
    left, right = world.comm.allreduce(
        np.array([np.vdot(world.device.to_host(padded), y), np.vdot(x, sums[0][halo.interior])])
    )
    assert left == pytest.approx(right, rel=1e-13)


def test_iupdate_follows_its_stream_and_outlives_the_halo(world):
    halo = shmem.Halo(shmem.Layout(world, (12, 40), (0, 1)), 2, "f8")
    cases = [before_and_after_update(halo, batch, len(batch)) for batch in ((), (3,))]
    sources, arrays = [upload(world, before) for before, _ in cases], [halo.zeros(), halo.zeros(batch=3)]
    world.device.synchronize()
    with world.device.low as stream:
        delay(world.device, 0.01 * (world.rank == 0))
        for a, source in zip(arrays, sources, strict=True):
            a[...] = source
    started = [halo.iupdate(a, stream) for a in arrays]
    halo.close()
    for request, a, (_, after) in zip(started, arrays, cases, strict=True):
        request.wait()
        assert_same(world, a, after)


def test_many_updates_in_a_row_between_other_calls(world):
    """Each rank shifts its cells by one, so a ghost that is early or late stays visible to the end."""
    layout = shmem.Layout(world, (3 * world.size + 1, 700), (0, 1))
    halo, whole = shmem.Halo(layout, (1, 0), "i8"), pattern(layout.global_shape, "i8", 5)
    a = halo.zeros()
    a[halo.interior] = upload(world, whole[layout.slices])
    for step in range(60):
        halo.update(a) if step % 5 else halo.iupdate(a).wait()
        a[1:-1] = a[:-2].copy()
        if step % 7 == 0:
            world.sync()
    assert_same(world, a[halo.interior], np.roll(whole, 60, 0)[layout.slices])


def ring(team, width=1, **options):
    return shmem.Halo(shmem.Layout(team, (4 * team.size, 300), (0, 1)), (width, 1), "f8", **options)


@pytest.mark.parametrize("call", ["update", "accumulate"])
def test_a_call_does_not_wait_for_a_rank_that_is_no_neighbour(open_world, call):
    """The last rank of a line stays away. Its neighbour then sends nothing yet, so the first must be 3 steps off."""
    with open_world() as team:
        need_ranks(team, 2)
        ring(team, 9).close()  # closed halos no longer count
        halo = ring(team, int(team.size > 3), periodic=False)
        a = halo.zeros()
        getattr(halo, call)(a)
        team.barrier()
        if team.rank == team.size - 1:
            request, deadline = team.comm.irecv(source=0), time.monotonic() + 10
            while not request.Test():
                assert time.monotonic() < deadline
                time.sleep(0.001)
        getattr(halo, call)(a)
        team.device.synchronize()
        if team.rank == 0:
            team.comm.send(None, team.size - 1)


MISTAKES = {
    "shape": (ValueError, "must end in"),
    "dtype": (TypeError, "Nothing is cast"),
    "closed": (shmem.ClosedError, "halo has been closed"),
    "batch": (shmem.MismatchError, "halo"),
    "other halo": (shmem.MismatchError, "halo"),
    "other call": (shmem.MismatchError, "called halo accumulate"),
    "barrier": (shmem.MismatchError, "called sync or barrier"),
}


@pytest.mark.parametrize("later", ["barrier", "update"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_raises_once_on_every_rank(world, mistake, later):
    """Ranks go on until they hear of it, in a call of the team or in further updates."""
    need_ranks(world, 2)
    halo, other, closed = ring(world), ring(world, periodic=False), ring(world)
    closed.close()
    a, pair, odd = halo.zeros(), halo.zeros(batch=2), world.rank == world.size - 1
    halo.update(a)
    wrong = {
        "shape": lambda: halo.update(a[1:]),
        "dtype": lambda: halo.update(a.view("i8")),
        "closed": lambda: closed.update(a),
        "batch": lambda: halo.update(pair),
        "other halo": lambda: other.update(a),
        "other call": lambda: halo.accumulate(a),
        "barrier": world.barrier,
    }[mistake]
    kind, words = MISTAKES[mistake] if odd else (shmem.MismatchError, f"team of {world.size}")
    with pytest.raises(kind, match=words):
        wrong() if odd else halo.update(a)
        for _ in range(world.size if later == "update" else 0):
            world.device.synchronize()
            halo.update(a)
        world.device.synchronize()
        world.barrier()
    world.barrier()
    check(world, halo)


@pytest.mark.parametrize("mistake", ["shape", "batch"])
def test_a_barrier_queued_behind_a_mistake_leaves_the_ranks_in_step(world, mistake):
    """Far ranks hear of it in the barrier. A near one has queued that too, and the faulty rank may have skipped it."""
    need_ranks(world, 3)
    halo = ring(world, periodic=False)
    a, pair = halo.zeros(), halo.zeros(batch=2)
    for _ in range(3):
        with pytest.raises(ValueError, match="halo|must end in" if world.rank < 2 else "halo|resume at one place"):
            halo.update(a if world.rank else {"shape": a[1:], "batch": pair}[mistake])
            world.barrier()
        check(world, halo)


def test_the_error_says_that_ranks_may_be_in_different_calls(world):
    need_ranks(world, 3)
    halo = ring(world, periodic=False)
    a, pair = halo.zeros(), halo.zeros(batch=2)
    with pytest.raises(shmem.MismatchError, match="all must resume at one place"):
        halo.update(a if world.rank else pair)
        world.device.synchronize()
        world.barrier()
    check(world, halo)


def test_ranks_in_halos_with_different_neighbours_still_meet(world):
    need_ranks(world, 2)
    wide, narrow = ring(world, 9), ring(world)
    a, b = wide.zeros(), narrow.zeros()
    if world.rank:
        wide.close()
    ring(world).close()  # must not forget a halo that one rank has open
    with pytest.raises(shmem.MismatchError):
        narrow.update(b) if world.rank else wide.update(a)
        world.device.synchronize()
        world.barrier()
    check(world, narrow)


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"width": -1}, ValueError, "must not be negative"),
        ({"width": (1, 1, 1)}, ValueError, "each of the 2 axes"),
        ({"width": 1.0}, TypeError, "width must be an integer"),
        ({"width": 10**30}, shmem.OutOfMemoryError, "no machine"),
        ({"width": 10**6}, shmem.UnsupportedError, "wraps around"),
        ({"periodic": "no"}, TypeError, "periodic must be"),
        ({"periodic": [True]}, ValueError, "each of the 2 axes"),
        ({"dtype": object}, TypeError, "Python objects"),
        ({"dtype": "3f8"}, TypeError, "leading axes"),
    ],
)
def test_a_bad_argument_to_the_constructor(world, arguments, kind, words):
    layout, odd = shmem.Layout(world, (8, 8), (0, 1)), world.rank == 0
    with pytest.raises(kind if odd else shmem.Error, match=words if odd else "rank 0"):
        shmem.Halo(layout, **{"width": 1, "dtype": "f8", **(arguments if odd else {})})
    world.barrier()


@pytest.mark.parametrize("arguments", [{"width": 2}, {"dtype": "i8"}, {"periodic": (True, False)}])
def test_ranks_that_make_different_halos(world, arguments):
    need_ranks(world, 2)
    layout = shmem.Layout(world, (8, 8), (0, 1))
    with pytest.raises(shmem.MismatchError, match=r"rank 0 made Halo\(.*Every rank must make the same"):
        shmem.Halo(layout, **{"width": 1, "dtype": "f8", **({} if world.rank else arguments)})
    check(world, shmem.Halo(layout, 1, "f8"))


def test_a_halo_closes_with_its_team_and_a_dropped_one_frees_its_buffers(world, monkeypatch):
    with world.split(0) as team:
        halo, dropped = ring(team), ring(team)
        a = halo.zeros()
        programs, seal = [], Program.seal
        with monkeypatch.context() as patch:
            patch.setattr(Program, "seal", lambda self, *a: programs.append(weakref.ref(self)) or seal(self, *a))
            dropped.accumulate(a)
        del dropped
        team.barrier()
        team.device.synchronize()
        gc.collect()
        assert [program() for program in programs] == [None]
        halo.update(a)
    with pytest.raises(shmem.ClosedError):
        halo.update(a)


@pytest.mark.gpu
def test_a_graph_replays_update_and_accumulate(world):
    if not world.kernels_can_wait:
        pytest.skip("needs kernels that run side by side")
    halo = shmem.Halo(shmem.Layout(world, (20, 30, 40), (0, 0, 1)), 2, "f8")
    a, b, new = halo.zeros(), halo.zeros(batch=2), halo.zeros(batch=3)
    halo.update(a)
    halo.accumulate(b)
    world.barrier()
    with world.device.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        halo.update(a)
        halo.accumulate(b)
        with pytest.raises(shmem.UnsupportedError, match="one earlier call"):
            halo.update(new)
        graph = stream.end_capture()
        halo.close()
        for repeat in range(3):
            cases = before_and_after_update(halo, (), repeat), before_and_after_accumulate(halo, (2,), repeat)
            for array, (before, _) in zip((a, b), cases, strict=True):
                world.device.copy(array, before)
            graph.launch(stream)
            for array, (_, after) in zip((a, b), cases, strict=True):
                assert_same(world, array, after)


@pytest.mark.parametrize("periodic", [True, (True, True, False), (False, True, True)])
@pytest.mark.parametrize("grid", [(0, 1, 1), (1, 0, 1), (0, 0, 1)])
def test_faces_too_large_to_ride_with_the_envelope(world, grid, periodic):
    with shmem.Halo(shmem.Layout(world, (70, 66, 72), grid), (1, 2, 1), "f8", periodic=periodic) as halo:
        for seed in range(2):
            check(world, halo, seed=seed)
