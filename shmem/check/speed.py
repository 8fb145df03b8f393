"""The all-to-all and the FFT, timed beside plain MPI's. Only wrong data fails; `shmem.bench` takes more care."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.fft

import shmem
from shmem import Array, system
from shmem.bench.data import address
from shmem.bench.timing import Contender, measure
from shmem.check.trial import Check, Trial, field_of, labels

_SECONDS = 0.3  # for each row


def mpi_alltoall(world: shmem.Team, dst: Array, src: Array, takes_arrays: bool) -> Callable[[], object]:
    """Prepare `MPI_Alltoall`, through pinned memory unless MPI takes the arrays. The caller keeps both alive."""
    device = world.device
    arrays = [a if takes_arrays else device.empty(a.shape, a.dtype, kind="pinned") for a in (src, dst)]
    buffers = [[system.MPI.buffer.fromaddress(address(a), a.nbytes), system.MPI.FLOAT] for a in arrays]
    exchange = functools.partial(world.comm.Alltoall, *buffers)

    def staged() -> None:
        device.copy(arrays[0], src)
        exchange()
        device.copy(dst, arrays[1])

    return exchange if takes_arrays else staged


def _peer(world: shmem.Team, dst: Array, src: Array) -> tuple[str, Callable[[], object]]:
    takes_arrays = system.describe_world(world).mpi_takes_arrays
    name = "MPI_Alltoall" if takes_arrays else "MPI_Alltoall through pinned memory"
    return name, mpi_alltoall(world, dst, src, takes_arrays)


def _time(trial: Trial, case: str, peer: str, ours: Contender, theirs: Contender) -> None:
    measure(trial.world, [ours, theirs], _SECONDS, 5)
    for name, contender in ("shmem", ours), (peer, theirs):
        if contender.wrong:
            trial.problems.append(f"{case}: {name} gave {contender.wrong} wrong values")
    trial.times.append({"case": case, "seconds": ours.seconds, "peer": peer, "peer_seconds": theirs.seconds})


def _time_alltoall(trial: Trial, count: int) -> None:
    world, ranks = trial.world, np.arange(trial.world.size)
    src, expected = trial.upload(labels(world.rank, ranks, count)), labels(ranks, world.rank, count)
    ours, theirs = trial.target(expected.shape), trial.target(expected.shape, symmetric=False)

    def contender(call: Callable[[], object], dst: Array) -> Contender:
        return Contender(call, lambda: trial.poison(dst), lambda: int((world.device.to_host(dst) != expected).sum()))

    peer, exchange = _peer(world, theirs, src)
    call = functools.partial(world.alltoall, ours, src)
    _time(trial, f"alltoall, {8 * count:,} bytes a peer", peer, contender(call, ours), contender(exchange, theirs))


def alltoall(trial: Trial) -> None:
    total = 1 << (17 if trial.world.device.backend == "host" else 21)
    for count in (1, max(total // trial.world.size, 2)):
        _time_alltoall(trial, count)


def fft(trial: Trial) -> None:
    world, device, size = trial.world, trial.world.device, trial.world.size
    xp, on_host = device.xp, device.backend == "host"
    library: Any = scipy.fft if on_host else xp.fft
    target = 64 if on_host else 256
    rows = -(-target // size)
    edge = rows * size
    depth = max(min(target, target**3 // (rows * edge)), 1)  # a rank's share does not grow with the job
    u = trial.upload(field_of((rows, edge, depth), np.complex64, world.rank))
    packed, columns = xp.empty((size, rows, rows, depth), np.complex64), xp.empty((edge, rows, depth), np.complex64)
    name, exchange = _peer(world, columns, packed)

    def plain() -> Array:
        packed[...] = library.fft2(u).reshape(rows, size, rows, depth).transpose(1, 0, 2, 3)
        if not on_host:
            xp.cuda.get_current_stream().synchronize()
        exchange()
        return library.fft(columns, axis=0)

    expected = device.to_host(plain())
    with shmem.fft.Plan(world, (edge, edge, depth), np.complex64, grid=(0, 1, 1), output_grid=(1, 0, 1)) as plan:
        out = plan.output.empty(np.complex64)

        def count_wrong() -> int:
            return int((~(abs(device.to_host(out) - expected) <= 1e-4 * abs(expected).max())).sum())

        ours = Contender(functools.partial(plan.forward, u, out), lambda: trial.poison(out), count_wrong)
        peer = f"{'SciPy' if on_host else 'CuPy'} and {name}"
        # The peer's result is the reference, so a fault in either shows as a difference.
        _time(trial, f"FFT, {edge} x {edge} x {depth} complex64", peer, ours, Contender(plain, int, int))


CHECKS: dict[str, Check] = {"timed alltoall": alltoall, "timed FFT": fft}
