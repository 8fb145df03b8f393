"""Three ranks, for one of which `init` goes differently. Arguments: the route, then the scenarios."""

import ctypes
import errno
import os
import sys
import warnings
from unittest import mock

import harness
import numpy as np
from harness import EVERYONE, RANK, SIZE, exchange, raises

import shmem
from shmem._comm import mpi
from shmem._heap import sharing

ODD = 1
DATA_TAG, HEADER_BYTES = 0, 64  # as in native/engine/verdicts.h
WORD, INT = ctypes.c_size_t, ctypes.c_int
POST = ctypes.CFUNCTYPE(INT, WORD, INT, WORD, INT, INT, WORD, WORD)  # MPI_Isend and MPI_Irecv
WATCHERS = []  # native code may call them for as long as the process lives


def on_one_rank(patch):
    return patch if RANK == ODD else mock.patch.dict({})


def denied(name):
    return on_one_rank(mock.patch.object(sharing, name, side_effect=OSError(errno.EACCES, "not permitted here")))


def still_opens():
    assert not shmem.is_initialized()
    with shmem.init() as world:
        exchange(world)


def falls_back(broken, reason):
    with denied(broken), shmem.init() as world:
        for peer in set(range(SIZE)) - {RANK}:
            if ODD in (RANK, peer):
                assert world.route(peer) in ("mpi", "staged")
                assert f"rank {ODD} {reason}" in world.route_reason(peer)
                assert "not permitted here" in world.route_reason(peer)
            else:
                assert (world.route(peer), world.route_reason(peer)) == ("direct", None)
        for count in (1, 100_000):
            exchange(world, count)
        assert world.split_shared().size == (1 if RANK == ODD else 2)
        ranks, found = world.full(4, RANK, kind="pinned"), np.zeros(4, int)
        assert (world.peer(ranks, ODD) is None) == (RANK != ODD)
        world.get(found, ranks, (RANK + 1) % SIZE)
        world.barrier()
        assert (found == (RANK + 1) % SIZE).all()
    with denied(broken), raises(shmem.UnsupportedError, "'direct'", reason):
        shmem.init(transport="direct")
    still_opens()


def cannot_map():
    falls_back("attach", "cannot map")


def cannot_share():
    falls_back("offer", "cannot share")


def ipc_fails():
    """As under Slurm's --gpus-per-task. Rank 2 is on another pretend node, so rank 0 has peers on two MPI routes."""
    attach, (send, receive, *others) = sharing.attach, mpi._functions()
    pinned, carried = [], []

    def open_handle(backend, kind, *arguments):
        if kind == "device":
            raise shmem.DeviceError("IpcOpenMemHandle failed: invalid argument")
        return attach(backend, kind, *arguments)

    def watched(function):
        def post(address, nbytes, datatype, peer, tag, comm, request):
            has_data = tag == DATA_TAG or (function == send and nbytes > HEADER_BYTES)
            if has_data and ODD in (RANK, peer):  # MPI would open an IPC handle for device memory
                carried.append(any(0 <= address - at < n for b, n in pinned for at in (b.address, b.pointer)))
            return POST(function)(address, nbytes, datatype, peer, tag, comm, request)

        WATCHERS.append(POST(post))
        return ctypes.cast(WATCHERS[-1], ctypes.c_void_p).value

    def allocate_and_note(kind, nbytes, *arguments):
        block = allocate(kind, nbytes, *arguments)
        pinned.extend([(block, nbytes)] * (kind == "pinned"))
        return block

    with (
        mock.patch.dict(os.environ, SHMEM_PRETEND_NODES="2"),
        on_one_rank(mock.patch.object(sharing, "attach", open_handle)),
        mock.patch.object(mpi, "_functions", return_value=[watched(send), watched(receive), *others]),
        shmem.init() as world,
    ):
        state, xp = world._state, world.device.xp
        if world.device.backend == "host" or not state.world.topology.gpu_aware:
            raise harness.Skip("needs a GPU and a GPU-aware MPI")
        for peer in set(range(SIZE)) - {RANK}:
            assert world.route(peer) == ("staged" if ODD in (RANK, peer) else "mpi")
        assert RANK == 2 or "--gpus-per-task" in world.route_reason(1 - RANK)
        assert RANK == 2 or ("IPC_MODE_LEGACY=1" in world.route_reason(1 - RANK)) == (world.device.backend == "hip")
        allocate = state.backend.allocate
        with mock.patch.object(state.backend, "allocate", allocate_and_note):
            for count in (1, 100_000):
                exchange(world, count)
                a = xp.full(count, RANK + 1)
                world.allreduce(a, a)
                world.broadcast(a, ODD)
                assert (world.device.to_host(a) == 6).all()
            whole = np.arange(48.0**3).reshape(48, 48, 48) % 7
            with shmem.fft.Plan(world, whole.shape, "complex128", tune=True) as plan:
                spectrum = plan.forward(xp.asarray(whole[plan.input.slices].astype(complex)))
                assert np.allclose(world.device.to_host(spectrum), np.fft.fftn(whole)[plan.output.slices])
        assert set(carried) == {True}
        a = world.zeros(4)
        with raises(shmem.UnsupportedError):
            world.put(a, xp.ones(4), (RANK + 1) % SIZE)


def mpi_is_not_gpu_aware():
    with (
        mock.patch.dict(os.environ, SHMEM_PRETEND_NODES="2"),
        on_one_rank(mock.patch.dict(os.environ, SHMEM_GPU_AWARE_MPI="0")),
        shmem.init() as world,
    ):
        if world.device.backend == "host":
            raise harness.Skip("needs a GPU")
        far = 0 if RANK == 2 else 2
        assert world.route(far) == "staged"
        assert "not GPU-aware" in world.route_reason(far)
        exchange(world, 100_000)


def hipcc_is_missing():
    """On one rank's node. Only a CuPy for ROCm of 14.1 or later needs it."""
    with shmem.init() as world:
        if world.device.backend != "hip":
            raise harness.Skip("needs an AMD GPU")
        cupy = world.device.xp
    for version, needs_it in ("14.0.1", False), ("14.1.0", True), ("15.0.0a1", True):
        with (
            mock.patch.object(cupy, "__version__", version),
            mock.patch("shutil.which", return_value=None if RANK == ODD else "/opt/rocm/bin/hipcc"),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            still_opens()
        assert sum("hipcc is not on PATH" in str(warning.message) for warning in caught) == (needs_it and RANK == ODD)


def different_arguments():
    with raises(shmem.MismatchError, f"rank {ODD} asked for", "transport=staged", "transport=auto"):
        shmem.init(transport="staged" if RANK == ODD else "auto")
    with raises(shmem.MismatchError, "backend=host", "backend=auto"):
        shmem.init(backend="host" if RANK == ODD else "auto")
    with shmem.init(timeout=100 + RANK, device="closest" if RANK == ODD else None) as world:  # these may differ
        exchange(world)


def bad_arguments():
    for kind, name, value in [
        (ValueError, "backend", "hipp"),
        (TypeError, "transport", 3),
        (ValueError, "timeout", 0),
        (ValueError, "timeout", "soon"),
        (TypeError, "device", 0.5),
        (ValueError, "device", "far"),
        (ValueError, "device", 99),
        (ValueError, "device", -1),
    ]:
        with raises(kind if RANK == ODD else shmem.MismatchError, name) as caught:
            shmem.init(**({name: value} if RANK == ODD else {}))
        assert type(caught[0]) is kind if RANK == ODD else f"rank {ODD}" in str(caught[0])
    with on_one_rank(mock.patch.dict(os.environ, SHMEM_TIMEOUT="never")), raises(ValueError, "SHMEM_TIMEOUT"):
        shmem.init()
    for comm in ("world", EVERYONE.Split(harness.MPI.UNDEFINED)):
        with raises(TypeError, "intracommunicator"):
            shmem.init(comm)
    still_opens()


def warning_as_error():
    """A misspelt variable warns, which a strict program turns into an exception, here on one rank only."""
    with (
        on_one_rank(mock.patch.dict(os.environ, SHMEM_TIMOUT="5")),
        warnings.catch_warnings(),
        raises(UserWarning if RANK == ODD else shmem.MismatchError, "SHMEM_TIMOUT"),
    ):
        warnings.simplefilter("error", UserWarning)
        shmem.init()
    still_opens()


def absent_backend():
    absent = "cuda" if shmem._device.backends.examine("auto")[0] == "hip" else "hip"
    with raises(shmem.UnsupportedError, absent):
        shmem.init(backend=absent)
    still_opens()


def worlds_on_parts():
    part = EVERYONE.Split(RANK == ODD, -RANK)
    with shmem.init(part) as small, shmem.init() as whole:
        part.Free()
        assert small.translate(small.rank, whole) == RANK
        exchange(small)
        exchange(whole)


harness.choose_route(sys.argv[1])
harness.run(globals()[name] for name in sys.argv[2:])
