"""Wherever a program catches an error, calls of different steps or arrays never trade data, and no rank hangs."""

import contextlib
import time

import numpy as np
import pytest
from support import assert_same, need_ranks

import shmem

pytestmark = pytest.mark.sampled(6)

CAUGHT = TypeError, ValueError
STEPS, FAULTY_STEP = 7, 2


class Solver:
    """Calls whose data says the step and the array. Rank 0 makes one mistake, in the first call of `FAULTY_STEP`."""

    def __init__(self, team, mistake="dtype", grid=(0, 1)):
        self.team, self.mistake, self.xp = team, mistake, team.device.xp
        self.halo = shmem.Halo(shmem.Layout(team, (4 * team.size, 4 * team.size), grid), (1, 0), "f8")
        self.done = []
        """The step and the name of each call that has returned."""
        self.errors = 0

    def _array(self, step, name, shape):
        a = self.xp.full(shape, -1.0)
        a[self.halo.interior if shape == self.halo.shape else ...] = 100 * step + ord(name)
        if (self.team.rank, step) != (0, FAULTY_STEP) or not self.mistake:
            return a
        mistake, self.mistake = self.mistake, None
        return a.astype("f4") if mistake == "dtype" else self.xp.stack([a, a])

    def _check(self, step, name, a):
        found = self.team.device.to_host(a)
        assert (found == 100 * step + ord(name)).all(), f"step {step} of {name} has {set(found.ravel().tolist())}"
        self.done.append((step, name))

    def update(self, step, name="a"):
        self.halo.update(a := self._array(step, name, self.halo.shape))
        self._check(step, name, a)

    def start(self, step, name):
        request = self.halo.iupdate(a := self._array(step, name, self.halo.shape))
        return lambda: (request.wait(), self._check(step, name, a))

    def reduce(self, step, name="r"):
        """The smallest of the value and of its negative: only equal values leave both as they were."""
        a = self._array(step, name, (2,))
        a[..., 1] *= -1
        self.team.allreduce(a, a, "min")
        self._check(step, name, abs(a))

    def gather(self, step):
        layout = self.halo.layout
        self._check(step, "g", layout.gather(self.xp.full(layout.shape, 100.0 * step + ord("g"))))

    def barrier(self, step):
        self.team.barrier()

    @contextlib.contextmanager
    def caught(self):
        try:
            yield
        except CAUGHT:
            self.errors += 1

    def finish(self):
        """The team works again after a barrier, which may itself be where a rank hears of the error."""
        for _ in range(3):
            with self.caught():
                self.team.barrier()
                break
        else:
            pytest.fail("no barrier brings the ranks together")
        self.mistake = None
        self.update(99)
        self.reduce(99)
        assert self.errors


@pytest.fixture
def fresh(world):
    """A team whose neighbours come from no other test's halos."""
    need_ranks(world, 2)
    with world.split(0) as team:
        yield team


@pytest.fixture(params=["dtype", "batch"])
def solver(fresh, request):
    return Solver(fresh, request.param)


CALLS = {
    "a": Solver.update,
    "b": lambda solver, step: solver.update(step, "b"),
    "r": Solver.reduce,
    "s": lambda solver, step: solver.reduce(step, "s"),
    "g": Solver.gather,
    "n": lambda solver, step: solver.halo.zeros(),
    "|": Solver.barrier,
}


@pytest.mark.parametrize(
    "program", ["a", "ab", "a b", "a r", "a r s", "a b |", "a |", "ab r", "r", "rs", "r a", "gag", "a g g", "na", "|a"]
)
def test_a_try_around_parts_of_each_step(solver, program):
    """Each word of the program is one `try` block."""
    for step in range(STEPS):
        for block in program.split():
            with solver.caught():
                for call in block:
                    CALLS[call](solver, step)
    solver.finish()


def test_a_blocking_call_in_which_no_rank_has_raised_brings_lost_ranks_together(solver):
    for step in range(STEPS):
        with solver.caught():
            solver.update(step)
    solver.gather(STEPS)
    solver.update(STEPS)


def test_the_others_hear_of_an_old_request_that_raises_after_the_recovery(fresh):
    solver = Solver(fresh)
    a = solver.xp.ones(2)
    with pytest.raises(CAUGHT):
        request = fresh.iallreduce(a, a if fresh.rank else None)
        fresh.barrier()
    fresh.barrier()
    with solver.caught():
        request.wait() if fresh.rank else fresh.barrier()
    solver.finish()


def test_two_barriers_with_a_try_each_do_not_meet_each_other(solver):
    for step in range(STEPS):
        with solver.caught():
            solver.update(step)
        with solver.caught():
            solver.team.barrier()
        with solver.caught():
            solver.team.barrier()
    assert solver.done[-1] == (STEPS - 1, "a")
    solver.finish()


def test_a_request_that_raises_at_its_start_here_and_in_its_wait_there(solver):
    for step in range(STEPS):
        waits = []
        with solver.caught():
            waits.append(solver.start(step, "a"))
        with solver.caught():
            for wait in waits:
                wait()
            solver.start(step, "b")()
    solver.finish()


def test_a_wait_that_raises_on_some_ranks_only_after_all_have_raised(solver):
    for step in range(STEPS):
        waits = []
        with solver.caught():
            waits.append(solver.start(step, "a"))
            solver.update(step, "b")
        with solver.caught():
            for wait in waits:
                wait()
            solver.update(step, "c")
    solver.finish()


def test_a_request_that_has_paired_with_a_blocking_call_counts_as_one(solver):
    solver.start(0, "a")() if solver.team.rank == 2 else solver.update(0)
    for step in range(STEPS):
        with solver.caught():
            solver.update(step)
    solver.finish()


def test_a_failed_call_that_is_tried_again(solver):
    for step in range(STEPS):
        for _ in range(2):
            with solver.caught():
                solver.update(step)
                break
    solver.finish()


def test_a_loop_that_starts_again_with_a_halo_call(solver):
    for _ in range(2):
        with solver.caught():
            for step in range(STEPS):
                solver.update(step)
            solver.team.barrier()
    solver.finish()


@pytest.mark.parametrize("tries", ["one", "for each call", "for each start"])
def test_two_requests_in_flight(solver, tries):
    for step in range(STEPS):
        if tries == "one":
            with solver.caught():
                first, second = solver.start(step, "a"), solver.start(step, "b")
                first(), second()
            continue
        waits = []
        for name in "ab":
            with solver.caught():
                waits.append(solver.start(step, name))
        for group in [waits] if tries == "for each start" else [[wait] for wait in waits]:
            with solver.caught():
                for wait in group:
                    wait()
    solver.finish()


@pytest.mark.parametrize("program", ["ar", "a|", "r", "ra|"])
def test_a_try_up_to_a_call_of_the_team_costs_one_step(solver, program):
    for step in range(STEPS):
        with solver.caught():
            for call in program:
                CALLS[call](solver, step)
    assert solver.errors == 1
    assert {step for step, _ in solver.done} >= set(range(STEPS)) - {FAULTY_STEP}


@pytest.mark.parametrize("program", ["abr", "aaar", "rsr"])
def test_with_a_barrier_in_the_handler_any_step_can_be_tried_again(solver, program):
    for step in range(STEPS):
        while True:
            try:
                for call in program:
                    CALLS[call](solver, step)
                break
            except CAUGHT:
                solver.errors += 1
                solver.team.barrier()
    assert solver.errors == 1


def test_a_blocking_update_goes_on_after_two_requests(solver):
    with pytest.raises(CAUGHT):
        for wait in [solver.start(FAULTY_STEP, "a"), solver.start(FAULTY_STEP, "b")]:
            wait()
        solver.team.barrier()
    solver.update(STEPS)


@pytest.mark.parametrize("handler", ["load", "barrier", "allreduce", "own MPI"])
@pytest.mark.parametrize("requests", [False, True])
def test_one_try_around_the_loop_and_recovery_in_the_handler(solver, handler, requests, tmp_path):
    team, layout = solver.team, solver.halo.layout
    path = team.comm.bcast(tmp_path / "state.npy")
    layout.save(path, solver.xp.full(layout.shape, 5.0))
    with pytest.raises(CAUGHT):
        for step in range(STEPS):
            if requests:
                for wait in [solver.start(step, "a"), solver.start(step, "b")]:
                    wait()
            else:
                solver.update(step)
        team.barrier()
    if handler == "load":
        assert_same(team, layout.load(path), np.full(layout.shape, 5.0))
    elif handler == "allreduce":
        solver.reduce(0)
    else:
        assert handler == "barrier" or team.comm.allreduce(1) == team.size
        team.barrier()
    solver.update(0)
    team.barrier()


def test_a_barrier_in_a_try_of_its_own_raises_on_all_ranks_or_on_none(solver):
    raised = []
    for step in range(STEPS):
        with solver.caught():
            solver.update(step)
        before = solver.errors
        with solver.caught():
            solver.team.barrier()
        raised.append(solver.errors - before)
    assert solver.team.comm.allgather(raised) == [raised] * solver.team.size
    assert solver.done[-1] == (STEPS - 1, "a")
    solver.finish()


@pytest.mark.parametrize("program", ["a", "ar", "a r", "a b r"])
def test_no_rank_waits_for_one_that_is_in_the_program_s_own_mpi_call(solver, program):
    for step in range(STEPS):
        for block in program.split():
            with solver.caught():
                for call in block:
                    CALLS[call](solver, step)
        assert solver.team.comm.allreduce(step) == step * solver.team.size
    solver.finish()


def test_ranks_that_no_halo_connects_do_not_wait_for_each_other(fresh):
    """Each column of the grid trades ghosts within itself, so the other never hears of the error."""
    if fresh.size != 4:
        pytest.skip("needs 4 ranks")
    solver = Solver(fresh, grid=(2, 2))
    for step in range(FAULTY_STEP + 3):
        with solver.caught():
            solver.update(step)
        fresh.comm.barrier()
    solver.finish()


@pytest.mark.parametrize("mistake", ["dtype", "batch", "barrier"])
def test_a_faulty_rank_and_its_neighbours_raise_while_the_others_are_away(fresh, mistake):
    solver = Solver(fresh, None if mistake == "barrier" else mistake)
    with solver.caught():
        solver.barrier(0) if (mistake, fresh.rank) == ("barrier", 0) else solver.update(FAULTY_STEP)
    assert fresh.comm.allgather(solver.errors) == [rank in (0, 1, fresh.size - 1) for rank in range(fresh.size)]
    solver.finish()


def test_lost_ranks_are_told_what_to_do(fresh):
    need_ranks(fresh, 4)
    solver = Solver(fresh)
    for step in range(STEPS - 1):
        with solver.caught():
            solver.update(step)
    with pytest.raises(shmem.MismatchError, match=r"may be in different steps.*at one place, with barrier\(\)"):
        solver.update(STEPS)
    solver.finish()


@pytest.mark.parametrize("calls", [0, 1, 2])
def test_a_team_that_is_left_after_an_error_leaves_no_message_to_the_next(world, calls):
    """MPI gives the next team the same communicator number. Far ranks leave without having heard of the error."""
    need_ranks(world, 2)
    for _ in range(3):
        with contextlib.suppress(KeyError), world.split(0) as team:
            solver = Solver(team)
            for step in range(FAULTY_STEP, FAULTY_STEP + 1 + calls):
                with solver.caught():
                    solver.update(step)
            world.comm.barrier()
            raise KeyError
    with world.split(0) as team:
        assert len(world._resources.children) <= 2  # this one, and the fixture `shuffled`
        solver = Solver(team, None)
        solver.update(0)
        solver.reduce(0)


def test_a_team_closes_although_far_ranks_first_hear_of_an_error_in_close(world):
    need_ranks(world, 2)
    for _ in range(5):
        with contextlib.suppress(shmem.MismatchError), world.split(0) as team:
            solver = Solver(team)
            with solver.caught():
                solver.update(FAULTY_STEP)
    with world.split(0) as team:
        assert len(world._resources.children) <= 2
        Solver(team, None).reduce(0)


def test_an_error_stays_within_its_team(world):
    need_ranks(world, 3)
    with world.split(int(world.rank < 2)) as team:
        with pytest.raises(shmem.MismatchError) if world.rank < 2 else contextlib.nullcontext():
            a = world.device.xp.ones(1 + (world.rank == 0))
            team.allreduce(a, a)
            world.device.synchronize()
        Solver(world, None).reduce(0)


def test_a_bad_request_raises_without_waiting_for_any_rank(world):
    need_ranks(world, 2)
    a = world.device.xp.ones(world.size)
    if world.rank:
        world.comm.barrier()
        with pytest.raises(shmem.MismatchError, match="rank 0 passed a bad argument"):
            world.ialltoall(a, a).wait()
            world.device.synchronize()
    else:
        with pytest.raises(TypeError):
            world.ialltoall(None, a)
        world.comm.barrier()
    Solver(world, None).reduce(0)


@pytest.mark.gpu
def test_a_graph_fails_on_a_revoked_team_and_works_after_a_barrier(world):
    need_ranks(world, 2)
    if not world.kernels_can_wait:
        pytest.skip("needs kernels that wait")
    a = world.full(4, 1.0)
    world.allreduce(a, a, "max")
    with world.device.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        world.allreduce(a, a)
        graph = stream.end_capture()
        with pytest.raises(shmem.MismatchError):
            world.allreduce(a, a, "min" if world.rank else "max")
            world.device.synchronize()
        time.sleep(0.01 * world.rank)
        graph.launch()
        with pytest.raises(shmem.MismatchError, match="an earlier call has failed"):
            world.device.synchronize()
        world.barrier()
        graph.launch()
        world.barrier()
    assert_same(world, a, np.full(4, float(world.size)))
