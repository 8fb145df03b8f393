"""Three ranks, of which one never arrives. Arguments: the route, then the scenarios."""

import contextlib
import os
import signal
import sys
import time

import harness
import numpy as np
from harness import EVERYONE, RANK, SIZE, meet, raises, say

import shmem

LIMIT = 3.0
LATE = 2  # alone on the second pretend node
WAKE = signal.SIGRTMIN  # these queue up
PROCESSES = EVERYONE.allgather(os.getpid())
woken = os.pipe()
os.set_blocking(woken[1], False)
signal.signal(WAKE, lambda *_: None)
signal.set_wakeup_fd(woken[1])


@contextlib.contextmanager
def late_rank_asleep():
    """The late rank is out of MPI before the others enter the block, and stays out until all have left it."""
    meet()
    if RANK == LATE:
        for process in PROCESSES[:LATE]:
            os.kill(process, WAKE)
    else:
        os.read(woken[0], 1)
    yield
    if RANK == LATE:
        for _ in range(SIZE - 1):
            os.read(woken[0], 1)
    else:
        os.kill(PROCESSES[LATE], WAKE)


def times_out(team, action, operation, missing):
    start = time.monotonic()
    with raises(shmem.WaitTimeoutError, operation, f"team of {team.size}") as caught:
        action()
        team.device.synchronize()  # where a kernel does the waiting, this reports it
    assert caught[0].missing == missing, (caught[0].missing, caught[0])
    assert LIMIT / 3 < time.monotonic() - start < 3 * LIMIT
    with raises(shmem.ClosedError):
        team.barrier()


def close_in_turn(world):
    """The late rank first, so that no rank can count on another's close."""
    for rank in reversed(range(SIZE)):
        if rank == RANK:
            start = time.monotonic()
            world.close()
            world.close()
            assert time.monotonic() - start < LIMIT / 2
        meet()


def never_joined(world, action, operation, missing=(LATE,)):
    with late_rank_asleep():
        if RANK != LATE:
            times_out(world, action, operation, list(missing))
    close_in_turn(world)


def start():
    world = shmem.init(timeout=LIMIT)
    return world, world.zeros((SIZE, 20_000), "i8"), world.zeros((SIZE, 20_000), "i8")


def collective():
    world, dst, src = start()
    never_joined(world, lambda: world.alltoall(dst, src), "alltoall")


def request():
    world, dst, src = start()
    never_joined(world, lambda: world.ialltoall(dst, src).wait(), "alltoall")


def allocation():
    world, _, _ = start()
    never_joined(world, lambda: world.empty(10), "empty")


def split():
    world, _, _ = start()
    never_joined(world, lambda: world.split(0), "split")


def close():
    """Rank 1 comes later than rank 0, and so is closing a team that has had its timeout: it does not raise."""
    world, _, _ = start()
    with late_rank_asleep():
        if RANK == 0:
            times_out(world, world.close, "close", [LATE])
        if RANK == 1:
            time.sleep(LIMIT / 2)
            world.close()
    close_in_turn(world)


def straggler():
    """Rank 1's late arrival ends a round of rank 0's verdict, and must not give rank 0 its time anew."""
    world, _, _ = start()
    values = world.zeros(8, "f2")  # Python folds these, between the rounds
    world.allreduce(values, values)
    with late_rank_asleep():
        if RANK == 0:
            times_out(world, lambda: world.allreduce(values, values), "allreduce", [LATE])
        if RANK == 1:
            time.sleep(0.8 * LIMIT)
            begin = time.monotonic()
            with raises(shmem.WaitTimeoutError, "rank 0 ran out of time"):
                world.allreduce(values, values)
            assert time.monotonic() - begin < LIMIT
    close_in_turn(world)


def wait_until():
    world, _, _ = start()
    flag = world.zeros(1, "i8", kind="pinned")
    never_joined(world, lambda: world.wait_until(flag, "==", 1), "wait_until", missing=())


def sub_team():
    """Rank 1 is no member, and knows nothing of the timeout when it closes the world."""
    world, _, _ = start()
    team = world.split_strided(LATE, -LATE, 2)
    with late_rank_asleep():
        if RANK == 0:
            times_out(team, team.barrier, "sync", [0])
    close_in_turn(world)


def arrival_after_the_timeout():
    """The late rank's call may find all it needs, but it must neither hang nor get wrong data."""
    world, dst, _ = start()
    sent, expected = harness.blocks(world, dst.shape[1])
    src = world.device.xp.asarray(sent)
    with late_rank_asleep():
        if RANK != LATE:
            times_out(world, lambda: world.alltoall(dst, src), "alltoall", [LATE])
    if RANK == LATE:
        begin = time.monotonic()
        with contextlib.suppress(shmem.WaitTimeoutError):
            world.alltoall(dst, src)
            assert np.array_equal(world.device.to_host(dst), expected)
            world.empty(1)
            raise AssertionError("allocated alone")
        assert time.monotonic() - begin < LIMIT
    close_in_turn(world)


def on_a_sleeping_target(action):
    """Whether a call needs its target depends on the route and the MPI: it is right, or it times out."""
    world, _, _ = start()
    words, route = world.full(1000, RANK, "i8", kind="pinned"), world.route(LATE)
    with late_rank_asleep():
        try:
            if RANK != LATE:
                action(world, words)
        except shmem.WaitTimeoutError as error:
            assert route != "direct"
            assert error.missing == [LATE], error
    meet()
    world.close()


def put_and_get():
    def action(world, words):
        if RANK == 0:
            world.get(found := np.zeros_like(words), words, LATE)
            world.device.synchronize()
            assert (found[1:] == LATE).all()
        else:
            world.put(words[:1], words[1:2], LATE)
            world.quiet()

    on_a_sleeping_target(action)


def atomic():
    def action(world, words):
        assert (world.compare_swap(words[:1], -1, 0, LATE) if RANK else world.fetch_add(words[:1], 0, LATE)) == LATE

    if sys.argv[1] != "auto" and harness.MPI.get_vendor()[0] == "Open MPI":
        raise harness.Skip("Open MPI's atomics cannot be interrupted: see stuck_in_an_atomic")
    on_a_sleeping_target(action)


def init():
    pair = EVERYONE.Split(RANK == 1, RANK)
    with late_rank_asleep():
        if RANK == 0:
            with raises(shmem.WaitTimeoutError, "init") as caught:
                shmem.init(pair, timeout=LIMIT)
            assert caught[0].missing == [1]
    assert not shmem.is_initialized()


def fresh_world():
    with shmem.init() as world:
        harness.exchange(world)


def asleep_for_good():
    world, _, _ = start()
    if RANK == LATE:
        time.sleep(1000)
    times_out(world, world.barrier, "sync", [LATE])
    world.close()
    say("exiting", RANK)
    sys.exit()


def stuck_in_an_atomic():
    """Open MPI blocks until the target enters MPI. Where the call returns or raises, the job ends here."""
    world, _, _ = start()
    words = world.zeros(1, "i8", kind="pinned")
    meet()
    if RANK == 0:
        time.sleep(1)
        world.fetch_add(words, 1, LATE)
        say("unavailable", "this MPI's atomics do not need their target")
        sys.exit(1)
    time.sleep(1000)


def stuck_in_a_split():
    """The late rank stops after the timed round, just before MPI's own split."""
    world, _, _ = start()
    if RANK == LATE:
        world._state.deadlines.blocking = lambda _: time.sleep(1000)
    world.split(0)


harness.choose_route(sys.argv[1])
harness.run(globals()[name] for name in sys.argv[2:])
