"""Ranks that close in different ways, two unless a scenario needs more. Arguments: the route, then the scenarios."""

import contextlib
import os
import subprocess
import sys
import time

import harness
import numpy as np
from harness import RANK, exchange, meet, raises
from support import delay

import shmem
from shmem._comm import deadlines, notices, standoffs
from shmem._lifecycle import closing
from shmem._waiting import progress

standoffs.GRACE, standoffs.ANNOUNCE_AFTER = 0.6, 0.3


@contextlib.contextmanager
def promptly():
    """Far below the time limit. Afterwards a new world works."""
    start = time.monotonic()
    yield
    with shmem.init() as world:
        exchange(world)
    assert time.monotonic() - start < 30


def close_meets_a_collective():
    """As under a fixture when one rank's test fails. Rank 1 then waits in MPI, where it hears no news."""
    with promptly():
        world = shmem.init()
        with raises(shmem.MismatchError, "close", "sync"):
            world.close() if RANK == 1 else world.barrier()
        if RANK == 0:
            world.close()
        meet()


def team_survives_a_failed_close():
    with shmem.init() as world:
        with raises(shmem.MismatchError, "close"):
            world.close() if RANK == 1 else world.barrier()
        exchange(world)


def end_of_a_block_meets_a_collective():
    with promptly(), raises(shmem.MismatchError, "close", "sync"), shmem.init() as world:
        if RANK == 0:
            world.barrier()
    with raises(shmem.ClosedError):
        world.barrier()


def close_begins_with_a_split():
    """Rank 1 waits in the close of the split, and rank 0 in the world."""
    with promptly(), raises(shmem.MismatchError, "close", "sync"), shmem.init() as world:
        team = world.split(0)
        if RANK == 0:
            world.barrier()
    with raises(shmem.ClosedError):
        team.barrier()


def worlds_in_opposite_orders():
    with promptly():
        worlds, errors = [shmem.init(), shmem.init()], []
        for world in worlds[:: 1 - 2 * RANK]:
            try:
                world.close()
            except shmem.MismatchError as error:
                errors.append(str(error))
        assert any("waits for a closing rank in close" in text for text in harness.EVERYONE.allreduce(errors))


def close_meets_the_next_init():
    with promptly():
        world = shmem.init()
        if RANK == 1:
            with raises(shmem.MismatchError, "waits for rank 0", "in init"):
                world.close()


def close_instead_of_a_signal():
    with promptly(), contextlib.suppress(shmem.WaitTimeoutError), shmem.init(backend="host") as world:
        flag = world.zeros(1, "i8")
        if RANK == 0:
            with raises(shmem.WaitTimeoutError, "rank 1 called close"):
                world.wait_until(flag, "==", 1)


def slow_rank_is_waited_for():
    """Rank 0 waits in another team meanwhile, but not for the closing rank."""
    with shmem.init() as world:
        alone = world.split(RANK)
        if RANK == 0:
            end = time.monotonic() + 2
            progress.run(alone._state.deadlines.until("test", lambda: time.monotonic() > end, list))
        arrived = time.monotonic()
    assert time.monotonic() >= max(harness.EVERYONE.allgather(arrived)) and world._resources not in closing.worlds


def slow_stream_is_waited_for():
    """On a GPU, rank 1 is in `close` long before its part of the earlier call runs."""
    with shmem.init() as world:
        team = world.split(0)
        if RANK == 1:
            delay(world.device, 2)
        world.sync() if RANK == 1 else world.barrier()
        team.close()
        exchange(world)


def exit_zero_reports_a_request():
    with raises(shmem.MismatchError, "alltoall"), shmem.init() as world:
        world.ialltoall(np.empty(2 + 2 * RANK), np.zeros(2 + 2 * RANK))
        sys.exit(0)


def new_exception_at_an_old_address():
    try:
        raise KeyError
    except KeyError:
        world = shmem.init()
    if RANK == 0:
        with raises(KeyError):
            try:
                raise KeyError
            finally:
                world.close()
    meet()  # rank 1 closes only after rank 0 has
    world.close()


def interrupted_close():
    """Ctrl-C reaches rank 0 at each line in turn. No rank is left waiting, and later worlds work."""
    files, done = {module.__file__ for module in (closing, deadlines, notices)}, set()

    def trace(frame, event, _):
        place = frame.f_code.co_filename, frame.f_lineno
        if event == "line" and place not in done:
            done.add(place)
            raise KeyboardInterrupt
        return trace if place[0] in files else None

    interrupted = True
    while interrupted:
        with promptly():
            world, earlier = shmem.init(), sys.gettrace()
            try:
                sys.settrace(trace if RANK == 0 else earlier)
                world.close()
                interrupted = False
            except KeyboardInterrupt:
                world.close()
            except shmem.WaitTimeoutError as error:
                assert RANK == 1 and "rank 0" in str(error)
            finally:
                sys.settrace(earlier)
            with raises(shmem.ClosedError):
                world.barrier()
            interrupted = harness.EVERYONE.bcast(interrupted)
    assert RANK or len(done) > 60


def news_is_passed_on():
    """On 6 ranks that count as a large team, ranks 0 and 3 are no neighbours."""
    notices.SMALL_TEAM = 2
    with promptly(), contextlib.suppress(KeyError), shmem.init(backend="host") as world:
        if RANK == 0:
            raise KeyError("no input")
        with raises(shmem.WaitTimeoutError, "Rank 0 had KeyError: 'no input'"):
            world.barrier()


class Lazy(harness.MPI.Intracomm):
    """Like UCX at a pair's first synchronous send, it holds a message back until the sender has called it again."""

    held = None

    def Issend(self, *arguments):
        self.held = arguments
        self.promise = harness.MPI.Grequest.Start(None, None, None)
        return self.promise

    def Iprobe(self):
        if self.held:
            self.Ssend(*self.held)
            self.held = None
            self.promise.Complete()
        return super().Iprobe()


def news_leaves_an_idle_rank():
    with contextlib.suppress(KeyError), shmem.init(timeout=20) as world:
        channel = world._state.world.notices
        if RANK == 1:
            channel.comm = Lazy(channel.comm)
            raise KeyError("no input")
        with raises(shmem.WaitTimeoutError, "cannot finish", "no input"):
            world.barrier()
    meet()
    channel.comm = harness.MPI.Intracomm(channel.comm)


def sum_with_a_rank_slow_between_rounds(world):
    """On 2 nodes of 2, without threads. Ranks 0 and 2 finish at once, while rank 1 waits for rank 3's second round."""
    total = np.zeros(1)
    request = world.iallreduce(total, np.ones(1)) if RANK == 3 else None
    meet()
    if RANK == 3:
        time.sleep(deadlines.LEAVER_GRACE + 1)
    (request or world.iallreduce(total, np.ones(1))).wait()
    assert total == 4


def finished_ranks_may_leave():
    with promptly(), contextlib.suppress(KeyError), shmem.init(backend="host") as world:
        sum_with_a_rank_slow_between_rounds(world)
        raise KeyError


def finished_ranks_may_close_another_team():
    with shmem.init(backend="host") as world:
        team = world.split(0)
        sum_with_a_rank_slow_between_rounds(world)
        team.close()


def standoff_behind_other_ranks():
    """On 2 nodes of 2, rank 3 hears from rank 0 only through rank 1, which is not in the team that closes."""
    with promptly(), shmem.init(backend="host") as world:
        team = world.split(RANK in (0, 3))
        if RANK == 0:
            with raises(shmem.MismatchError, "waits for rank 1", "in sync"):  # the team's rank 1
                team.close()
        world.barrier()


def suspended_job():
    """Both ranks stand still for longer than the time limit, while rank 0 waits."""
    with shmem.init(backend="host") as world:
        processes = " ".join(map(str, harness.EVERYONE.allgather(os.getpid())))
        world._state.deadlines.timeout = 3
        if RANK == 1:
            script = f"sleep 0.3; kill -STOP {processes}; sleep 4; kill -CONT {processes}; sleep 0.2"
            subprocess.run(["sh", "-c", script], check=True)
        world.barrier()


harness.choose_route(sys.argv[1])
harness.run(globals()[name] for name in sys.argv[2:])
