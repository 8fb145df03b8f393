"""shmem beside the user's own MPI and threads. Arguments: the route, then the scenarios."""

import concurrent.futures
import contextlib
import functools
import gc
import multiprocessing
import os
import sys
import time

import harness
import numpy as np
from harness import RANK, SIZE, blocks, exchange
from mpi4py import MPI

import shmem

NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE


def every_kind_of_call(world):
    for count in (1, 100_000):
        exchange(world, count)
    with world.split(0, -RANK) as team:
        exchange(team)
    flag = world.zeros(2, "i8", kind="pinned")
    world.put_signal(flag[:1], np.array([RANK]), flag[1:], 1, NEXT)
    world.wait_until(flag[1:], "==", 1)
    world.barrier()
    assert flag[0] == PREVIOUS
    with harness.raises(shmem.MismatchError):
        world.empty(RANK)
    with harness.raises(KeyError), world.split(0):  # tells the others
        raise KeyError


def wildcard_receives():
    """They catch nothing of ours, and we take nothing that was meant for them."""
    boxes = np.full((2, 2), -1)
    requests = [MPI.COMM_WORLD.Irecv(boxes[0], MPI.ANY_SOURCE, MPI.ANY_TAG)]
    with shmem.init() as world:
        requests.append(world.comm.Irecv(boxes[1], MPI.ANY_SOURCE, MPI.ANY_TAG))
        every_kind_of_call(world)
        assert not any(request.Test() for request in requests)
        world.barrier()
        for comm in (MPI.COMM_WORLD, world.comm):
            comm.Send(np.array([RANK, 7]), NEXT)
        MPI.Request.Waitall(requests)
    assert (boxes == [PREVIOUS, 7]).all()


def unreceived_messages():
    with shmem.init() as world:
        comms = MPI.COMM_WORLD, world.comm
        sends = [comm.isend((RANK, tag), NEXT, tag) for comm in comms for tag in range(3)]
        every_kind_of_call(world)
        assert [comm.recv() for comm in comms for _ in range(3)] == [(PREVIOUS, tag) for tag in range(3)] * 2
        MPI.Request.waitall(sends)


def large_send_across_a_call():
    """Rank 1 joins only when it has the message, which moves only if rank 0's wait keeps MPI going."""
    values = np.arange(1 << 20)
    strided = MPI.INT64_T.Create_vector(len(values) // 2, 1, 2).Commit()  # which the receiver cannot just fetch
    with shmem.init(timeout=30) as world:
        array = world.zeros((SIZE, 10))
        calls = world.barrier, lambda: world.ialltoall(array, array).wait(), lambda: world.empty(1)
        for call in calls:
            request = world.comm.Isend([values, 1, strided], 1) if RANK == 0 else MPI.REQUEST_NULL
            if RANK == 1:
                time.sleep(0.1)
                world.comm.Recv(found := np.empty(len(values) // 2, np.int64), 0)
                assert np.array_equal(found, values[::2])
            call()
            request.Wait()
    strided.Free()


def garbage_is_collected_during_a_call():
    """Freeing GPU memory would block rank 0 until its kernel ends, and so keep it from the meeting."""
    with shmem.init() as old:
        garbage = [old.zeros(1, kind="pinned"), old.zeros(1)]
        garbage.append(garbage)
    with shmem.init(timeout=10) as world:
        world.barrier()
        is_ahead = RANK == 0 and world.kernels_can_wait
        if is_ahead:
            world.sync()
        del garbage, old
        gc.collect()
        harness.meet()
        if not is_ahead:
            world.sync()
        exchange(world)


def pending_collective():
    with shmem.init() as world:
        total = np.array([RANK + 1])
        request = world.comm.Iallreduce(MPI.IN_PLACE, total) if RANK == 0 else None
        every_kind_of_call(world)
        (request or world.comm.Iallreduce(MPI.IN_PLACE, total)).Wait()
        assert total[0] == SIZE * (SIZE + 1) // 2


def requests_complete():
    """By waiting in any order, by testing alone, and behind a later call."""
    if os.environ.get("MPI4PY_RC_THREAD_LEVEL") == "single" and MPI.Query_thread() == MPI.THREAD_MULTIPLE:
        raise harness.Skip("this MPI always supports threads")
    with shmem.init() as world:
        other = world.split(0)
        for way in ("wait", "test", "barrier"):
            started = []
            for step, (team, count) in enumerate([(world, 3), (other, 200_000), (world, 100_000)]):
                sent, expected = blocks(team, count, step)
                dst = world.device.xp.zeros(sent.shape, sent.dtype)
                started.append((team.ialltoall(dst, world.device.xp.asarray(sent)), dst, expected))
            if way == "barrier":
                world.barrier()
                assert started[2][0].test()
            for request, dst, expected in started[:: 1 if RANK % 2 else -1]:
                while way == "test" and not request.test():
                    time.sleep(0.001)
                request.wait()
                assert np.array_equal(world.device.to_host(dst), expected)


def two_threads_on_two_teams():
    """Each allocates, exchanges and splits at a pace of its own."""

    def work(team, seed):
        rng = np.random.default_rng([seed, RANK])
        for step in range(24):
            time.sleep(rng.random() * 0.002)
            exchange(team, (5, 3000, 70_000)[step % 3], step + 100 * seed)
            sent, expected = blocks(team, 1000, step)
            team.ialltoall(sent, sent).wait()
            assert np.array_equal(sent, expected)
            flag = team.zeros(1, "i8")
            team.put(flag, np.array([step + 1]), (team.rank + 1) % SIZE)
            team.barrier()
            assert flag[0] == step + 1
            if step % 4 == 0:
                with team.split(0) as inner:
                    exchange(inner)
        team.close()

    with shmem.init(backend="host", timeout=30) as world, concurrent.futures.ThreadPoolExecutor(2) as pool:
        teams = world.split(0), world.split(0, -RANK)
        list(pool.map(work, teams, (1, 2)))


def two_threads_make_and_free_windows():
    """Each thread's barrier also flushes the other's puts, whose team may be closing."""

    def work(parent):
        for step in range(60):
            with parent.split(0) as team:
                words, right = team.zeros(1000, "i8"), (team.rank + 1) % SIZE
                team.put(words, np.full(1000, step), right)
                team.barrier()
                assert (words == step).all()
                team.barrier()
                team.put(words, np.full(1000, step), right)

    with shmem.init(backend="host", timeout=30) as world, concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(work, (world.split(0), world.split(0))))


def refused_if_funneled():
    if MPI.Query_thread() >= MPI.THREAD_SERIALIZED:
        return contextlib.nullcontext()
    return harness.raises(shmem.UnsupportedError, "without support for this thread")


def allocation_in_another_thread():
    """It needs MPI, and so works or is refused, by the thread level."""
    with shmem.init(timeout=30) as world, concurrent.futures.ThreadPoolExecutor(1) as pool:
        allocation = pool.submit(world.zeros, 10)
        with refused_if_funneled():
            assert allocation.result().shape == (10,)


def repeated_calls_in_another_thread():
    """The same for calls over MPI that the main thread has made before, and for the end of its request."""

    def allreduce(world, a):
        return lambda: world.allreduce(a, a)

    def halo(world, _):
        halo = shmem.Halo(shmem.Layout(world, (8, 8), (world.size, 1)), 1, "f8")
        return functools.partial(halo.update, halo.zeros())

    def request(world, a):
        return lambda: world.iallreduce(a, a).wait()

    def fetch_add(world, a):
        return lambda: world.fetch_add(a[:1], 1, (world.rank + 1) % world.size)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for make in allreduce, halo, request, fetch_add:
            with shmem.init(backend="host", transport="mpi", timeout=30) as world:
                call = make(world, world.zeros(4, "i8"))
                call()
                call()
                world.barrier()
                with refused_if_funneled():
                    pool.submit(call).result()

        with shmem.init(backend="host", transport="mpi", timeout=30) as world:
            a = world.full(4, 1)
            if world.rank:
                MPI.COMM_WORLD.recv(source=0)  # so that rank 0's request is unfinished
            started = world.iallreduce(a, a)
            if not world.rank:
                with refused_if_funneled():
                    pool.submit(started.test).result()
                MPI.COMM_WORLD.send(None, 1)
                time.sleep(0.2)  # rank 1's message is there now
                pool.submit(shmem._waiting.progress.poll).result()  # as any wait of that thread does
                assert world._state.has_requests or MPI.Query_thread() >= MPI.THREAD_SERIALIZED
            started.wait()
            assert a.tolist() == [2] * 4


def a_node_s_request_in_another_thread():
    """On a GPU all teams share one queue. Any wait of that thread advances this request, but none of the world's."""
    with shmem.init(transport="auto", timeout=30) as world, concurrent.futures.ThreadPoolExecutor(1) as pool:
        node = world.split_shared()
        a, flag, b = node.full(4, 1), node.zeros(1, "i8", kind="pinned"), world.full(4, 1)

        def work():
            time.sleep(0.2 * node.rank)
            request = node.iallreduce(a, a)
            if node.rank == 0:
                node.wait_any(flag, "==", 1)
            request.wait()
            if node.rank == 1:
                node.put_signal(flag[:0], flag[:0], flag, 1, 0)

        pool.submit(work).result()
        assert node.device.to_host(a).tolist() == [2] * 4
        if world.rank:
            MPI.COMM_WORLD.recv(source=0)  # so that rank 0's request is unfinished
        started = world.iallreduce(b, b)
        if not world.rank:
            with harness.raises(shmem.UnsupportedError, "without support for this thread"):
                pool.submit(started.wait).result()
            for peer in range(1, SIZE):
                MPI.COMM_WORLD.send(None, peer)
        started.wait()
        assert world.device.to_host(b).tolist() == [SIZE] * 4


def in_child(function):
    """Starts `function(wait)` in a forked child. Returns a function that ends the wait and checks the child."""
    context = multiprocessing.get_context("fork")
    go = context.Event()
    child = context.Process(target=function, args=(go.wait,))
    child.start()

    def finish():
        go.set()
        child.join()
        assert child.exitcode == 0

    return finish


def a_forked_child_keeps_its_arrays():
    """Only rank 0 forks, yet no rank reuses the memory, which the child views on a peer too."""
    with shmem.init(backend="host") as world:
        own, other = world.full(1000, 1.0), world.full(1000, 2.0)
        views = [own[::2], world.peer(other, world._state.direct[-1])]
        first = own.ctypes.data

        def check(wait):
            wait()
            assert (views[0] == 1).all() and (views[1] == 2).all()

        finish = in_child(check) if RANK == 0 else None
        world.free(own)
        del own, other
        views.clear()
        later = [world.full(1000, 3.0) for _ in range(3)]
        if finish:
            finish()
        later += [world.empty(1000), world.empty(1000)]
        assert first in [a.ctypes.data for a in later[3:]]


def a_daemon_keeps_its_arrays():
    """A grandchild that outlives its parent and closes the descriptors that it has inherited."""
    with shmem.init(backend="host") as world:
        a, words = world.full(1000, 1.0), world.zeros(2, "i8")
        shared = world.route(RANK) == "direct" and len(world._state.direct) > 1
        if not all(world.comm.allgather(shared)):
            raise harness.Skip("this route shares no memory")
        if (child := os.fork()) == 0:
            if os.fork() == 0:
                os.closerange(3, 4096)
                words[0], deadline = 1, time.monotonic() + 60
                while words[0] == 1 and time.monotonic() < deadline:
                    time.sleep(0.005)
                words[1] = 1 if (a == 1).all() else 2
            os._exit(0)
        os.waitpid(child, 0)
        world.wait_until(words[:1], "==", 1)
        del a
        later = world.full(1000, 2.0)
        words[0] = 2
        world.wait_until(words[1:], "!=", 0)
        assert (words[1], later[0]) == (1, 2)


def many_forks_do_not_grow_the_heap():
    """At every moment some child is alive."""
    with shmem.init(backend="host") as world:
        running, places, descriptors = [], set(), []
        for step in range(12):
            snapshot = world.full(100_000, step)
            places.add(snapshot.ctypes.data)

            def check(wait, snapshot=snapshot, step=step):
                wait()
                assert (snapshot == step).all()

            running.append(in_child(check))
            if len(running) > 2:
                running.pop(0)()
            descriptors.append(len(os.listdir("/proc/self/fd")))
        for finish in running:
            finish()
        assert len(places) <= 5 and descriptors[-1] <= descriptors[5] + 2, (len(places), descriptors)


harness.choose_route(sys.argv[1])
harness.run(globals()[name] for name in sys.argv[2:])
