"""shmem.triton: real kernels on a GPU, and Triton's interpreter on the host."""

import contextlib
import importlib
import operator
import time

import numpy as np
import pytest
from support import all_direct, assert_same, need_ranks, pattern, poisoned, sent_by, upload

pytestmark = pytest.mark.any_route

COUNT = 2048  # several elements for each thread
PATIENCE = 60.0  # a peer may still be compiling
WORDS = ["int32", "uint32", "int64", "uint64"]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


@pytest.fixture(autouse=True)
def _import_triton(world, monkeypatch):
    """Not during collection, where it would cost every other run some seconds, and the backend is not known."""
    global kernels, tl, torch, triton
    on_host = world.device.backend == "host"
    torch = pytest.importorskip("torch")
    torch.set_num_threads(1)
    if not on_host:
        if not torch.cuda.is_available():
            pytest.skip("needs PyTorch for this GPU")
        torch.cuda.set_device(world.device.index)
    monkeypatch.setenv("TRITON_INTERPRET", str(int(on_host)))
    triton = pytest.importorskip("triton")
    tl, kernels = triton.language, importlib.import_module("kernels_in_triton")


def tensor(array):
    return torch.from_dlpack(array)


def table(team, array):
    return tensor(team.peer_table(tensor(array)))


def can_wait(team):
    return team.device.backend == "host" or team.kernels_can_wait


def need_direct(team):
    if team.comm.allreduce(not all_direct(team)):
        pytest.skip("needs the direct route")


def test_triton_points_to_each_peer_or_to_nothing(team):
    a, found = team.zeros(9, "int16")[3:], poisoned(team, (5, team.size), "int64")
    ranks = triton.next_power_of_2(team.size)
    kernels.addresses[(team.size,)](tensor(found), table(team, a), tensor(a), team.size, ranks)
    expected = [(team.peer_pointer(a, rank) or 0) + 2 for rank in range(team.size)]
    assert_same(team, found, np.array([expected] * 5))


@pytest.mark.parametrize(("word", "add"), [("int32", False), ("uint64", False), ("uint32", True), ("int64", True)])
def test_triton_signals_follow_their_data(team, word, add):
    """The ranks take turns to be late, so that the others' kernels have to wait."""
    shape, grid, word_type = (team.size, COUNT), (team.size,), getattr(tl, word)
    boxes, flags = poisoned(team, shape, "int64", symmetric=True), team.zeros(team.size, word)
    tables = table(team, boxes), table(team, flags)
    reached = np.array([team.peer_pointer(boxes, rank) is not None for rank in range(team.size)])
    for turn in (1, 2, 3):
        src, dst = upload(team, sent_by(team, team.rank, COUNT, "int64", turn)), poisoned(team, shape, "int64")
        team.barrier()
        time.sleep(0.05 * (team.rank == turn % team.size))
        kernels.send[grid](*tables, tensor(src), team.rank, turn, word_type, add, COUNT, num_warps=8)
        if not can_wait(team):
            team.barrier()
        kernels.receive[grid](tensor(dst), *tables, team.rank, turn, PATIENCE, word_type, COUNT, num_warps=8)
        sent = np.stack([pattern(COUNT, "int64", rank, team.rank, turn) for rank in range(team.size)])
        assert_same(team, dst, np.where(reached[:, None], sent, -1))
        assert_same(team, flags, (turn * reached).astype(word))


@pytest.mark.parametrize(("word", "step"), [("int32", -3), ("uint64", 2**40 + 1)])
def test_triton_adds_once_for_each_program(world, word, step):
    need_direct(world)
    programs = 8
    counter, tickets = world.zeros(1, word), poisoned(world, (programs, COUNT), word)
    kernels.draw[(programs,)](tensor(tickets), table(world, counter), step, COUNT)
    world.barrier()
    drawn = np.concatenate(world.comm.allgather(world.device.to_host(tickets)))
    assert (drawn == drawn[:, :1]).all()
    assert sorted(drawn[:, 0].tolist()) == sorted(step * n for n in range(len(drawn)))
    assert_same(world, counter, np.array([0 if world.rank else step * len(drawn)], word))


@pytest.mark.parametrize("word", WORDS)
def test_triton_compares_all_bits_with_their_sign(world, word):
    """The signal's top bit is set, and a 64-bit one differs from two of the values in its upper half only."""
    limits = np.iinfo(word)
    signal = (limits.min or limits.max // 2 + 1) + 2 ** (limits.bits - 2) + 5
    values = [signal, signal - 2 ** (limits.bits - 2), 5]
    flags, passed = world.full(3, 7, word), poisoned(world, (3, 12), "int32")
    kernels.compare[(1,)](tensor(passed), tensor(flags[1:]), tensor(upload(world, np.array([signal, *values], word))))
    assert_same(world, flags, np.array([7, signal, 7], word))
    expected = [[compare(signal, value) for compare in COMPARISONS * 2] for value in values]
    assert_same(world, passed, np.array(expected, "int32"))


def test_triton_waits_for_as_long_as_it_is_told(world):
    flag, passed = world.zeros(1, "int32"), poisoned(world, COUNT, "int32")

    def seconds_taken(value, seconds, outcome):
        start = time.monotonic()
        kernels.wait[(1,)](tensor(passed), tensor(flag), ">=", value, seconds, COUNT)
        assert_same(world, passed, np.full(COUNT, outcome, "int32"))
        return time.monotonic() - start

    assert seconds_taken(0, PATIENCE, True) < PATIENCE
    assert 0.29 < seconds_taken(16, 0.3, False) < 10
    assert seconds_taken(16, float("nan"), False) < 10


def test_triton_sees_a_put_signal_in_a_tensor(world):
    """The interpreter must work on the tensor's own memory, and on no copy."""
    need_ranks(world, 2)
    need_direct(world)
    box, flag = poisoned(world, 4, "int64", symmetric=True), world.zeros(1, "int64")
    passed, sent = poisoned(world, COUNT, "int32"), pattern(4, "int64", 1)
    world.barrier()
    if world.rank == 1:
        time.sleep(0.2)
        world.put_signal(box, upload(world, sent), flag, 2**40, 0)
    if not can_wait(world):
        world.barrier()
    if world.rank == 0:
        kernels.wait[(1,)](tensor(passed), tensor(flag), kernels.EQ, 2**40, PATIENCE, COUNT)
        assert_same(world, passed, np.ones(COUNT, "int32"))
        assert_same(world, box, sent)
    world.barrier()


def assert_relayed(team, programs, laps, warps):
    first = np.arange(COUNT, dtype="int32") << 16
    boxes, flags = poisoned(team, (programs, COUNT), "int32", symmetric=True), team.zeros(programs, "int32")
    late, tables = upload(team, np.zeros(1, "int32")), (table(team, boxes), table(team, flags))
    if team.rank == 0:
        team.device.copy(boxes[0], first)
    team.barrier()
    kernels.relay[(programs,)](tensor(late), *tables, team.rank, team.size, laps, PATIENCE, COUNT, num_warps=warps)
    team.barrier()
    assert_same(team, late, np.zeros(1, "int32"))
    assert_same(team, flags, np.full(programs, laps, "int32"))
    if team.rank == 0:
        stops = programs * team.size
        assert_same(team, boxes[0], first[:: (-1) ** (laps * stops)] + laps * stops * (stops + 1) // 2)


def test_triton_relays_between_ranks_within_one_launch(world):
    need_ranks(world, 2)
    need_direct(world)
    if not can_wait(world):
        pytest.skip("needs kernels that run side by side")
    assert_relayed(world, 1, 5 if world.device.backend == "host" else 2001, 8)


@pytest.mark.gpu
@pytest.mark.parametrize("warps", [1, 16])
def test_triton_relays_between_the_programs_of_one_gpu(world, warps):
    with world.split(world.rank) as alone:
        assert_relayed(alone, 3, 2001, warps)


def test_triton_runs_in_order_with_the_team_on_a_side_stream(world):
    """The kernel's input is late, and the all-to-all reads its output."""
    on_host, shape = world.device.backend == "host", (world.size, COUNT)
    counter, tickets = tensor(world.zeros(1, "int64")), tensor(poisoned(world, shape, "int64", symmetric=True))
    dst, own = poisoned(world, shape, "int64"), tensor(world.peer_table(counter))[world.rank :]
    world.barrier()
    with contextlib.nullcontext() if on_host else torch.cuda.stream(torch.cuda.Stream()):
        for turn in (1, 2):  # the first compiles, which gives the stream time to drain
            if not on_host:
                torch.cuda._sleep(10**8)
            counter.fill_(100 * turn + world.rank)
            kernels.draw[(world.size,)](tickets, own, 0, COUNT)
            world.alltoall(tensor(dst), tickets)
        world.barrier()
    assert_same(world, dst, np.repeat(200 + np.arange(world.size), COUNT).reshape(shape))


def test_triton_refuses_bad_use_where_it_runs(world):
    passed, flag = tensor(poisoned(world, COUNT, "int32")), tensor(world.zeros(1, "int32"))
    for word, cmp, words in [(flag.float(), "==", "32- or 64-bit integer"), (flag, "=>", "cmp must be")]:
        with pytest.raises(triton.TritonError) as caught:
            kernels.wait[(1,)](passed, word, cmp, 0, 0.0, COUNT)
        assert words in kernels.first_cause(caught.value)
