"""Ctrl-C on every line of a call, and two threads in one team. Usage: interrupts.py ROUTE SCENARIO...

The broken teams leave work in MPI that nothing can cancel, so the job ends without finalising it.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

import harness
import numpy as np
from harness import EVERYONE, RANK

import shmem
from shmem._comm import deadlines

PACKAGE = str(Path(shmem.__file__).parent)
SEEN = set()
"""Lines that an earlier scenario has interrupted."""


class Tracer:
    """Records the lines of shmem that run, or raises on one of them."""

    def __init__(self, target=None):
        self.target, self.lines = target, {}

    def __call__(self, frame, event, _):
        line = frame.f_code.co_filename, frame.f_lineno
        if not line[0].startswith(PACKAGE):
            return None
        if event == "line":
            self.lines[line] = None
            if line == self.target:
                raise KeyboardInterrupt
        return self

    def run(self, action):
        sys.settrace(self)
        try:
            action()
        finally:
            sys.settrace(None)


def interrupt_every_line(world, make, parities=(0, 1)):
    """`make(team, number)` returns an action and a check of its result. Rank 0 is interrupted."""

    def fresh():
        team = world.split(0)
        return team, *make(team, 1)

    if not SEEN and len(parities) == 2:  # the lines of a first call are left to the jobs that run it
        (plain := Tracer()).run(all_to_all(6000, step=2)(world.split(0), 1)[0])
        SEEN.update(plain.lines)
    team, action, check = fresh()
    (survey := Tracer()).run(action)
    check()
    lines = EVERYONE.bcast([line for line in survey.lines if line not in SEEN])
    SEEN.update(lines)
    lines, broken, reached = [line for line in lines if line[1] % 2 in parities], 0, 0
    for line in lines:
        team, action, check = fresh()
        tracer = Tracer(line if RANK == 0 else None)
        with contextlib.suppress(KeyboardInterrupt, shmem.WaitTimeoutError, shmem.ClosedError):
            try:
                tracer.run(action)
            except KeyboardInterrupt:
                if team._state.usable and not has_begun(tracer):
                    action()  # as if the signal had come just before the call
                raise
            check()
        del action, check
        reached += tracer.target in tracer.lines  # the lines of a long wait run only on a busy machine
        bystanders = [np.full(n, 7, "u1") for n in (40, 64, 4800, 96_000) for _ in range(20)]
        try:
            harness.exchange(team, number=5)  # asserts that the data is right
            team.close()
        except (shmem.WaitTimeoutError, shmem.ClosedError):
            broken += 1
        harness.meet()
        assert all((array == 7).all() for array in bystanders), f"a late write after {line}"
    assert survey.lines and (broken or reached < 20), (broken, reached)


def has_begun(tracer):
    """Whether the call had entered the team's guard, inside which it first checks that the team is open."""
    return any(name.endswith(("group.py", "program.py", "host.py")) for name, _ in tracer.lines)


def all_to_all(count, *, step=1, warm=False, request=False):
    def make(team, number):
        sent, expected = harness.blocks(team, count, number)
        xp = team.device.xp
        src, dst = xp.asarray(sent), xp.zeros((team.size, count * step), sent.dtype)[:, ::step]
        if warm:
            team.alltoall(dst, src * 0)

        def check():
            assert np.array_equal(team.device.to_host(dst), expected)

        if request:
            return lambda: team.ialltoall(dst, src).wait(), check
        return lambda: team.alltoall(dst, src, stream=None), check  # without a keyword, a repeated call has no lines

    return make


def first_call_even_lines(world):
    interrupt_every_line(world, all_to_all(6000, step=2), [0])


def first_call_odd_lines(world):
    interrupt_every_line(world, all_to_all(6000, step=2), [1])


def cached_call(world):
    interrupt_every_line(world, all_to_all(3, warm=True))


def request(world):
    interrupt_every_line(world, all_to_all(6000, request=True))


def reduction(world):
    def make(team, number):
        a = team.device.xp.full(40_000, number)

        def check():
            assert (team.device.to_host(a) == number * team.size).all()

        return lambda: team.allreduce(a, a), check

    interrupt_every_line(world, make)


def allocation(world):
    def make(team, number):
        made = []
        team.empty(1, kind="pinned")  # a peer that has entered MPI_Win_create can only wait out the time limit

        def check():
            assert (made[0] == number + team.rank).all() and team.is_symmetric(made[0])

        return lambda: made.append(team.full(5, number + team.rank, kind="pinned")), check

    interrupt_every_line(world, make)


def one_sided(world):
    """Nobody waits for these calls, so only the buffers are at stake."""

    def make(team, number):
        a, last, found = team.full(1200, number, kind="pinned"), team.size - 1, np.zeros(600, int)

        def action():
            team.get(found, a[::2], last)
            team.put(a[1::2], found + 1, last)
            team.quiet()

        def check():
            assert (found == number).all()

        return action, check

    interrupt_every_line(world, make)


def migration(world):
    def make(team, number):
        arrived, ranks = [], np.arange(600) % team.size

        def check():
            assert np.array_equal(team.device.to_host(arrived[0]), np.arange(team.size).repeat(600 // team.size))

        return lambda: arrived.extend(team.migrate(ranks, np.full(600, team.rank))), check

    interrupt_every_line(world, make)


def halo_update(world):
    def make(team, number):
        halo = shmem.Halo(shmem.Layout(team, (team.size, 600), (0, 1)), (1, 0), "i8")
        a = team.device.xp.full(halo.shape, team.rank)

        def check():
            rows = (team.rank + np.arange(-1, 2)) % team.size
            assert (team.device.to_host(a) == rows[:, None]).all()

        return lambda: halo.update(a), check

    interrupt_every_line(world, make)


def transform(world):
    def make(team, number):
        plan, whole = shmem.fft.Plan(team, (6, 8), "c16"), np.arange(48.0).reshape(6, 8) * 1j
        u, spectrum = plan.input.scatter(whole), plan.output.zeros("c16")

        def check():
            assert np.allclose(team.device.to_host(spectrum), np.fft.fftn(whole)[plan.output.slices])

        return lambda: plan.forward(u, spectrum), check

    interrupt_every_line(world, make)


def two_threads(world):
    """The second thread comes while the first waits for a late rank."""
    team, errors = world.split(0), []

    def call():
        try:
            team.allreduce(np.zeros(1), np.ones(1))
            team.allreduce(np.zeros(1), np.ones(1))
        except shmem.Error as error:
            errors.append(error)

    if RANK == 0:
        (thread := threading.Thread(target=call)).start()
        time.sleep(0.3)
        call()
        thread.join()
        assert len(errors) == 2 and any("two threads" in str(error) for error in errors), errors
    harness.meet()
    if RANK:
        call()
        assert [type(error) for error in errors] == [shmem.WaitTimeoutError], errors


def call_in_a_signal_handler(world):
    team = world.split(0)
    if RANK == 0:
        signal.signal(signal.SIGALRM, lambda *_: team.barrier())
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with harness.raises(shmem.UnsupportedError, "signal handler"):
            team.allreduce(np.zeros(1), np.ones(1))


harness.choose_route(sys.argv[1])
deadlines.LEAVER_GRACE = 0
for name in sys.argv[2:]:
    harness.run([globals()[name]], shmem.init(timeout=30))
harness.meet()
time.sleep(0.3)  # for the launcher to forward the output
os._exit(0)
