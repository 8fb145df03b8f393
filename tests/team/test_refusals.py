"""Bad arguments on one rank: it raises the cause, the others learn of it, and the team goes on."""

import itertools
import tracemalloc

import numpy as np
import pytest
from support import assert_same, need_ranks, pattern, poisoned, upload

import shmem
from shmem._heap import sharing, windows

pytestmark = pytest.mark.sampled(12)


def assert_usable(team):
    total = upload(team, np.array([team.rank + 1]))
    team.allreduce(total, total)
    assert_same(team, total, np.array([sum(range(team.size + 1))]))


def overlapping(operation, *, ratio=1):
    """A call whose source ends in its destination on the rank that is `bad`."""

    def run(team, bad):
        a, n = team.device.xp.zeros(6 * team.size + 4, "i4"), 2 * team.size
        dst_size, src_size = {1: (n, n), "gather": (n, 2), "scatter": (2, n)}[ratio]
        getattr(team, operation)(a[src_size - bad :][:dst_size], a[:src_size])

    return run


def layouts(team, shape=(4, 6)):
    return shmem.Layout(team, shape, (0, 1)), shmem.Layout(team, shape, (1, 0))


def transpose_of_another_dtype(team, bad):
    rows, columns = layouts(team)
    transpose, xp = shmem.Transpose(rows, columns, "f8"), team.device.xp
    transpose(xp.empty(columns.shape), xp.zeros(rows.shape, "i8" if bad else "f8"))


def transpose_onto_its_source(team, bad):
    rows, columns = layouts(team, (team.size, team.size))
    a = team.device.xp.zeros(2 * team.size)
    shmem.Transpose(rows, columns, "f8")(a[team.size - bad :][: team.size, None], a[None, : team.size])


def transpose_between_teams(team, bad):
    other = team.split(0)
    shmem.Transpose(layouts(team)[0], layouts(other if bad else team)[1], "f8")


def transpose_to_a_tuple(team, bad):
    rows, columns = layouts(team)
    shmem.Transpose(rows, (1, 0) if bad else columns, "f8")


def scatter_of_another_shape(team, bad):
    layouts(team)[0].scatter(np.zeros((6, 4)) if bad else None, root=team.size - 1)


def short_allgather(team, bad):
    team.allgather(team.device.xp.zeros(2 * team.size + bad), team.device.xp.zeros(2))


CASES = {
    "allreduce": (overlapping("allreduce"), ValueError, "overlap"),
    "allgather": (overlapping("allgather", ratio="gather"), ValueError, "overlap"),
    "reduce_scatter": (overlapping("reduce_scatter", ratio="scatter"), ValueError, "overlap"),
    "allgather's size": (short_allgather, ValueError, "with 2 each need"),
    "transposed dtype": (transpose_of_another_dtype, TypeError, "src has dtype int64, but float64"),
    "transposed in place": (transpose_onto_its_source, ValueError, "overlap"),
    "transposed teams": (transpose_between_teams, ValueError, "different teams"),
    "transposed tuple": (transpose_to_a_tuple, TypeError, "two layouts, not Layout and tuple"),
    "scatter": (scatter_of_another_shape, ValueError, r"has shape \(6, 4\)"),
    "fill with None": (lambda team, bad: team.full(3, None if bad else 1, "i4"), TypeError, "is None"),
    "fill too large": (lambda team, bad: team.full(3, 1 << 70 * bad, "i8"), ValueError, "does not fit dtype"),
    "colour": (lambda team, bad: team.split(-bad), ValueError, "must not be negative"),
    "xrange": (lambda team, bad: team.split_2d(1 - bad), ValueError, "at least 1, not 0"),
}


@pytest.mark.parametrize("case", CASES)
def test_one_rank_passes_a_bad_argument(world, case):
    run, kind, words = CASES[case]
    bad = int(world.rank == world.size - 1)
    with world.split(0) as team:
        if team.kernels_can_wait and not bad:  # a kernel passes on no text
            words = f"rank {team.size - 1} passed a bad argument"
        with pytest.raises(kind if bad else shmem.MismatchError, match=words):
            run(team, bad)
            team.device.synchronize()
        assert_usable(team)


class Faulty:
    """An argument whose own code fails, whatever it is asked for."""

    def __init__(self, error):
        self._error = error

    def _fail(self, *arguments, **options):
        raise self._error

    __index__ = __iter__ = __bool__ = __fspath__ = __array__ = __dlpack__ = __dlpack_device__ = _fail


def slab(team):
    return shmem.Layout(team, (8,), (0,))


USES = {
    "shape": (lambda team, value: team.empty(value), 3),
    "ragged": (lambda team, value: team.empty(3, ragged=value), True),
    "root": (lambda team, value: team.broadcast(np.zeros(1), value), 0),
    "array": (lambda team, value: team.allreduce(np.zeros(1), value), np.zeros(1)),
    "periodic": (lambda team, value: shmem.Halo(slab(team), 1, "f8", periodic=value), True),
    "kinds": (lambda team, value: shmem.fft.Plan(team, (4, 4), "f8", kinds=value), None),
    "path": (lambda team, value: slab(team).load(value), "absent.npy"),
}


@pytest.mark.parametrize("kind", [KeyError, AssertionError, ZeroDivisionError, AttributeError])
@pytest.mark.parametrize("use", USES)
def test_an_argument_s_own_exception_is_raised_as_it_is(world, use, kind):
    (run, good), own, bad = USES[use], kind("mine"), world.rank == world.size - 1
    with pytest.raises(kind if bad else shmem.MismatchError) as caught:
        run(world, Faulty(own) if bad else good)
        world.device.synchronize()
    assert "bug" not in str(caught.value)
    assert not bad or (caught.value is own and own.args == ("mine",))
    assert_usable(world)


def counted(team, **numbers):
    team.alltoallv(np.zeros(team.size), np.zeros(team.size), **{"send_counts": [1] * team.size, **numbers})


TAKE_A_FEW_NUMBERS = {
    "shape": lambda team, value: team.empty(value),
    "local shape": lambda team, value: team.device.empty(value),
    "value": lambda team, value: team.full(3, value, "i8"),
    "grid": lambda team, value: shmem.Layout(team, (8,), value),
    "slices": lambda team, value: shmem.Layout.from_slices(team, (8,), value),
    "batch": lambda team, value: slab(team).empty(batch=value),
    "width": lambda team, value: shmem.Halo(slab(team), value, "f8"),
    "periodic": lambda team, value: shmem.Halo(slab(team), 1, "f8", periodic=value),
    "axes": lambda team, value: shmem.fft.Plan(team, (4, 4), "c8", axes=value),
    "modes": lambda team, value: shmem.fft.Plan(team, (4, 4), "c8", modes=value),
    "send_counts": lambda team, value: counted(team, send_counts=value),
    "recv_offsets": lambda team, value: counted(team, recv_offsets=value),
    "receive_counts": lambda team, value: team.receive_counts(value),
    "ranks": lambda team, value: team.migrate(value, np.zeros(team.size)),
    "cells": lambda team, value: slab(team).owner([value]),
    "positions": lambda team, value: slab(team).locate([value]),
    "index": lambda team, value: slab(team).select(value),
    "root": lambda team, value: team.broadcast(np.zeros(1), value),
}
LONG = 2_000_000  # enough to see a copy, and too little to harm the machine if one is made
HUGE = {
    "range": lambda size: range(LONG),
    "range past 64 bits": lambda size: range(10**30),
    "iterator": lambda size: itertools.repeat(1, LONG),
    "list": lambda size: [1] * LONG,
    "bytes": lambda size: bytearray(LONG),
    "array": lambda size: np.broadcast_to(1, LONG),
    "nested": lambda size: [range(LONG)] * size,
}


@pytest.mark.parametrize("use", TAKE_A_FEW_NUMBERS)
def test_a_huge_iterable_is_refused_before_it_is_copied(world, use):
    for name, make in HUGE.items():
        value = make(world.size)
        tracemalloc.start()
        try:
            with pytest.raises((TypeError, ValueError)) as caught:
                TAKE_A_FEW_NUMBERS[use](world, value)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < LONG // 2, name
        assert len(str(caught.value)) < 500, name
    assert_usable(world)


def test_a_generator_gives_leading_axes(world):
    layout = slab(world)
    assert layout.empty(batch=(n for n in (2, 3))).shape == (2, 3, *layout.shape)


@pytest.mark.parametrize("call", ["alltoallv", "ialltoallv"])
@pytest.mark.parametrize("side", ["src", "dst", "dst with counts that it asks for"])
@pytest.mark.parametrize(("lead", "row"), [((2,), (3,)), ((2,), (5, 3)), ((1, 2), (3,))])
def test_packed_counts_that_add_up_to_rows_are_refused(world, call, side, lead, row):
    size, bad, name, length = world.size, world.rank == world.size - 1, side[:3], int(np.prod(row))
    shape, twos = (size * lead[0], *lead[1:], *row), [2] * size
    src = upload(world, pattern(2 * size * length, "f4", world.rank))
    dst = poisoned(world, src.size, "f4")
    sent = [pattern(src.size, "f4", peer).reshape(-1, 2)[world.rank] for peer in range(size)]

    def run(arrays, counts, **offsets):
        result = getattr(world, call)(
            arrays["dst"], arrays["src"], counts, None if "asks" in side else counts, **offsets
        )
        if call == "ialltoallv":
            result.wait()
        world.device.synchronize()

    flat = {"dst": dst, "src": src}
    shaped = flat | {name: flat[name].reshape(shape)}
    run(flat, twos)  # the same memory and counts must not pass as a repeated call
    assert_same(world, dst[: 2 * size], np.concatenate(sent))
    offsets = "send_offsets" if name == "src" else "recv_offsets"
    words = f"rows of {name} .* multiply the counts by {length}.* {offsets} or a flat view"
    with pytest.raises(ValueError, match=words) if bad else pytest.raises(shmem.MismatchError):
        run(shaped if bad else flat, twos)

    world.device.memset(dst, 0xFF)
    run(shaped, twos, **{offsets: 2 * np.arange(size)})
    assert_same(world, dst[: 2 * size], np.concatenate(sent))
    run(shaped, [2 * length] * size)
    rows = [pattern(src.size, "f4", peer).reshape(size, -1)[world.rank] for peer in range(size)]
    assert_same(world, dst, np.concatenate(rows))


@pytest.mark.parametrize("spare", [0, 1])
def test_spare_rows_in_a_destination_are_not_taken_for_counts_in_rows(world, spare):
    size = world.size
    dst = poisoned(world, (3 * size, 3), "f4")  # as many rows as elements arrive
    src = np.concatenate([pattern((size, 3), "f4", world.rank), np.zeros((spare, 3), "f4")])
    world.alltoallv(dst, upload(world, src), [3] * size)
    assert_same(world, dst[:size], np.stack([pattern((size, 3), "f4", peer)[world.rank] for peer in range(size)]))


@pytest.mark.parametrize("step", ["offer", "attach"])
@pytest.mark.parametrize(("fault", "kind"), [(OSError, shmem.OutOfMemoryError), (shmem.DeviceError,) * 2])
def test_a_segment_that_one_rank_cannot_share_fails_on_all(world, monkeypatch, step, fault, kind):
    need_ranks(world, 2)
    if not world.comm.bcast(world.route(1) == "direct"):
        pytest.skip("needs ranks that map each other's memory")

    def refuse(*arguments):
        raise fault("refused on purpose")

    with world.split(0) as team:
        with monkeypatch.context() as patch, pytest.raises(kind, match="rank 1: refused on purpose"):
            if team.rank == 1:
                patch.setattr(sharing, step, refuse)
            team.zeros(3 << 20, "u1")
        a = team.full(3 << 20, team.rank, "u1")
        if team.rank < 2:
            assert int(team.peer(a, 1 - team.rank)[-1]) == 1 - team.rank
        assert_usable(team)


@pytest.mark.parametrize("largest", [7, 64, 200])
def test_a_strided_put_and_get_that_need_several_mpi_calls(world, monkeypatch, largest):
    """As with arrays past 1 GiB: the limit cuts an element, a row, or between rows."""
    monkeypatch.setattr(windows, "_LARGEST_CALL", largest)
    ahead, behind = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    a, part = world.zeros((7, 6, 8), "i8", kind="pinned"), np.s_[1:, ::-2, 1:5]
    world.put(a[part], pattern(a[part].shape, "i8", world.rank), ahead)
    world.barrier()
    expected = np.zeros(a.shape, "i8")
    expected[part] = pattern(a[part].shape, "i8", behind)
    assert_same(world, a, expected)
    back = poisoned(world, a[part].shape, "i8")
    world.get(back, a[part], ahead)
    assert_same(world, back, pattern(a[part].shape, "i8", world.rank))
    world.barrier()


def test_calls_that_involve_no_other_rank(world):
    with pytest.raises(TypeError, match="must be a Team, not"):
        world.translate(0, world.comm)
    with pytest.raises(TypeError, match="two layouts, not tuple and tuple"):
        shmem.Transpose((0, 1), (1, 0), "f8")
    with pytest.raises(ValueError, match="at least one axis"):
        shmem.Layout(world, (), ())
    assert f"{world.size}" in repr(world)


def test_a_device_s_bad_arguments(device):
    with pytest.raises(TypeError, match="NumPy array, not list"):
        device.map([1.0])
    with pytest.raises(TypeError, match="event must be an Event"):
        device.high.wait(device.low)
    with pytest.raises(TypeError, match="later must be an Event"):
        device.event().elapsed(None)


def test_axes_that_interleave_are_a_destination_only_if_no_elements_meet(device):
    memory, values = np.zeros(20, "u1"), pattern((3, 3), "u1", 1)
    with pytest.raises(ValueError, match="overlap each other"):
        device.copy(np.lib.stride_tricks.as_strided(memory, (3, 3), (2, 4)), values)
    assert not memory.any()
    apart = np.lib.stride_tricks.as_strided(memory, (3, 3), (3, 4))
    device.copy(apart, values)
    np.testing.assert_array_equal(apart, values)
