"""MPI windows: when they cannot be made, and Ctrl-C on any line of a call through one."""

import contextlib
import ctypes
import gc
import itertools
import os
import sys
import weakref

import numpy as np
import pytest
from support import need_ranks

import shmem
from shmem._comm import abort, mpi
from shmem._heap import windows


@pytest.fixture
def far(comm):
    """A world whose ranks reach each other only through MPI."""
    with shmem.init(backend="host", transport="mpi", timeout=60) as world:
        need_ranks(world, 2)
        yield world


def assert_only_one_sided_calls_are_refused(world, text):
    a = world.full(world.size, world.rank)
    with pytest.raises(shmem.UnsupportedError, match=text):
        world.put(a, a, (world.rank + 1) % world.size)
    world.alltoall(a, a)
    assert a.tolist() == list(range(world.size))


def test_a_window_that_fails_on_one_rank_is_used_by_none(far, monkeypatch):
    create, made = windows._create, []

    def fail_on_rank_1(*arguments):
        made.append(create(*arguments))
        return "MPI_ERR_WIN: cannot register the memory" if far.rank == 1 else made[0]

    monkeypatch.setattr(windows, "_create", fail_on_rank_1)
    monkeypatch.setattr(windows, "_open", set())
    assert_only_one_sided_calls_are_refused(far, r"MPI_Win_create failed \(rank 1: MPI_ERR_WIN")
    made[0].Unlock_all()
    made[0].Free()


def test_windows_leave_mpich_s_context_ids_to_teams(far, monkeypatch):
    monkeypatch.setattr(mpi, "library", lambda: "MPICH 4.2")
    monkeypatch.setattr(windows, "MAX_MPICH_WINDOWS", len(windows._open) + (far.rank != 1))
    assert_only_one_sided_calls_are_refused(far, "room for only")
    monkeypatch.undo()
    far.trim()
    a = far.zeros(1, int)
    far.fetch_add(a, 1, 0)
    far.barrier()
    assert a[0] == (0 if far.rank else far.size)


def test_no_window_is_made_without_thread_local_keys(far):
    libc, keys = ctypes.CDLL(None), []
    while far.rank == 1 and not libc.pthread_key_create(ctypes.byref(key := ctypes.c_uint()), None):
        keys.append(key)
    list(map(libc.pthread_key_delete, keys[:8]))
    try:
        assert_only_one_sided_calls_are_refused(far, "thread-local keys")
    finally:
        list(map(libc.pthread_key_delete, keys[8:]))


@contextlib.contextmanager
def ctrl_c_at(count, path=windows.__file__):
    """Raises at that line, of those that run under `path`. Yields a list that says whether it came to that."""
    lines, hit = itertools.count(), []

    def trace(frame, event, _):
        if event == "line" and next(lines) == count:
            hit.append((frame.f_code.co_name, frame.f_lineno))
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: trace if frame.f_code.co_filename.startswith(path) else None)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield hit
    finally:
        sys.settrace(previous)


class Spy:
    """Stands for an MPI window, and notes the memory of the calls that are posted and not flushed."""

    def __init__(self, win):
        self.win, self.posted, self.unflushed_put = win, [], False

    def __getattr__(self, name):
        def call(*arguments):
            if name in ("Rget", "Rput"):
                request = getattr(self.win, name)(*arguments)
                self.posted.append((request, arguments[0]))
                self.unflushed_put |= name == "Rput"
                return request
            self.unflushed_put &= name != "Flush"
            return getattr(self.win, name)(*arguments)

        return call


@pytest.mark.parametrize("operation", ["put", "get", "atomic", "flush"])
def test_ctrl_c_on_any_line_frees_no_buffer_and_forgets_no_put(far, operation):
    a, peer, deadlines = far.zeros(64, "u8"), (far.rank + 1) % far.size, far._state.deadlines
    (arena,) = far._resources.heap.arenas
    window, dirty = arena.window, far._state.world.dirty
    spy = window._win = Spy(window._win)

    def run(steps):
        with contextlib.closing(steps):
            shmem._waiting.progress.run(steps)

    for count in itertools.count():
        local = far._state.backend.buffer(np.ones(32, "u8"), "local")
        alive = weakref.ref(local.array)
        if operation == "flush":
            far.put(a[:1], a[:1], peer)
        with ctrl_c_at(count) as hit:
            if operation == "atomic":
                run(window.atomic(deadlines, "fetch_or", peer, 8, 8, windows.Atomic.OR, 1, 0))
            elif operation == "flush":
                run(windows.flush_all(dirty, deadlines, "quiet"))
            else:
                run(getattr(window, operation)(deadlines, operation, local, peer, 0, a[::2]))
        del local
        gc.collect(0)
        pending = [request for request, _ in spy.posted if request]
        assert alive() is not None or not pending or operation not in ("put", "get"), f"freed at line {hit}"
        assert dirty or not spy.unflushed_put, f"forgot a put at line {hit}"
        assert not window._flushing, f"would block the window's end, after line {hit}"
        armed = [thread for thread, call in abort._blocked.items() if call.is_running(thread)]
        assert not armed, f"left the watchdog armed at line {hit}"
        mpi.MPI.Request.Waitall(pending)
        spy.posted.clear()
        far.quiet()
        assert not dirty
        if not hit:
            break
    assert count > 15
    window._win = spy.win
    far.barrier()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("call", ["get", "put_signal"])
def test_after_ctrl_c_a_team_is_right_or_closed(comm, call):
    """Rank 0 is interrupted at every 19th line of the whole call, each time in a new team."""
    with shmem.init(backend="host", transport="mpi", timeout=60) as world:
        need_ranks(world, 2)
        a, flag = world.full(32, world.rank + 1), world.zeros(1, "i8")
        for count in itertools.count(0, 19):
            hit = []
            with world.split(0 if world.rank < 2 else None) or contextlib.nullcontext() as team:
                if world.rank == 0:
                    with ctrl_c_at(count, os.path.dirname(shmem.__file__)) as hit:
                        if call == "get":
                            team.get(np.empty(16, int)[::-1], a[::2], 1)
                        else:
                            team.put_signal(a[::2], np.full(16, 2), flag, 1, 1)
                    with contextlib.suppress(shmem.ClosedError):
                        team.get(seen := np.zeros(32, int), a, 1)
                        assert (seen == 2).all(), f"after line {hit}"
            world.barrier()
            if not comm.bcast(hit):
                break
        assert count > 100
