"""The overlap suite: how much of an `ialltoall` hides behind as much compute on the low-priority stream."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

import shmem
from shmem import Array, system
from shmem.bench import alltoall, data, plain_mpi, timing
from shmem.bench.report import Row, bytes_text
from shmem.bench.run import Entry, Run, Unavailable
from shmem.bench.timing import Contender


def _work(run: Run) -> tuple[Callable[[], object], Array, Array]:
    """Return a short compute step, its output and its answer. It leaves the memory bus to the exchange."""
    x = data.noise(run.xp, (1 << (20 if run.on_gpu else 15),), np.float64 if run.xp is np else np.float32)
    y = run.xp.empty_like(x)
    if not run.on_gpu:
        return functools.partial(np.sin, x, y), y, np.cos(x - np.pi / 2)
    source = "float sum = 0; for (int k = 0; k < terms; k++) sum = sum * 0.5f + x; y = sum;"
    kernel = run.xp.ElementwiseKernel("float32 x, int32 terms", "float32 y", source, "shmem_bench_work")
    return functools.partial(kernel, x, np.int32(512), y), y, x + x


class _Transfer(NamedTuple):
    """Something that runs while the program computes."""

    name: str
    start: Callable[[], Callable[[], object]]
    """Begins it, and returns the wait for it."""
    dst: Array
    expected: Array
    device: shmem.Device


def _ours(run: Run, team: shmem.Team, values: Array, expected: Array) -> _Transfer:
    dst, src = alltoall.symmetric_pair(team, values)
    return _Transfer("ialltoall", lambda: team.ialltoall(dst, src).wait, dst, expected, team.device)


def _bare_mpi(run: Run, values: Array, expected: Array) -> _Transfer:
    """The `mpi` route's own messages, without shmem: what it can hide at best."""
    dst, comm, MPI = run.xp.empty_like(values), run.comm, system.MPI
    rooms, blocks = ([plain_mpi.buffer(row) for row in a] for a in (dst, values))

    def start() -> Callable[[], object]:
        requests = [comm.Irecv(room, peer) for peer, room in enumerate(rooms) if peer != run.rank]
        requests += [comm.Isend(block, peer) for peer, block in enumerate(blocks) if peer != run.rank]
        dst[run.rank] = values[run.rank]  # MPI would send it through the host
        return functools.partial(MPI.Request.Waitall, requests)

    return _Transfer("Isend and Irecv", start, dst, expected, run.device)


def _runtime_copy(run: Run, values: Array, priority: str) -> _Transfer:
    """How MPI moves data within one GPU, on a stream of ordinary priority; and the same on a high one."""
    dst, stream = run.xp.empty_like(values), run.device.high if priority == "high" else run.device.stream()
    runtime = run.xp.cuda.runtime

    def start() -> Callable[[], object]:
        runtime.memcpyAsync(dst.data.ptr, values.data.ptr, values.nbytes, runtime.memcpyDeviceToDevice, stream.ptr)
        return stream.synchronize

    return _Transfer(f"copy at {priority} priority", start, dst, values, run.device)


def _measure(run: Run, transfer: _Transfer, case: str) -> list[Row]:
    step, output, answer = _work(run)
    finish, dst = run.device.low.synchronize, transfer.dst

    def contender(transfers: bool, steps: int) -> Contender:
        def call() -> None:
            wait = transfer.start() if transfers else None
            for _ in itertools.repeat(None, steps):
                step()
            if wait:
                wait()
            finish()

        def poison() -> None:
            dst.fill(np.nan)
            output.fill(np.nan)

        def count_wrong() -> int:
            wrong = data.count_wrong(run.xp, dst, transfer.expected) if transfers else 0
            return wrong + (data.count_wrong(run.xp, output, answer, 1e-5) if steps else 0)

        return Contender(call, poison, count_wrong, transfer.device)

    pilot = timing.measure(run.world, [contender(True, 0), contender(False, 8)], run.options.budget / 5, 3)
    steps = max(round(8 * min(pilot[0].samples) / min(pilot[1].samples)), 1)
    entries = [
        Entry(f"{transfer.name} beside compute", lambda: contender(True, steps)),
        Entry(f"{transfer.name} alone", lambda: contender(True, 0)),
        Entry("compute alone", lambda: contender(False, steps)),
    ]
    rows = list(run.measure("overlap", case, dst.nbytes, entries))
    both, alone, compute = (row.seconds or 0 for row in rows)
    rows[0].figures["hidden_fraction"] = (alone + compute - both) / alone
    rows[2].nbytes = 0
    return rows


def _cases(run: Run, nbytes: int) -> Iterator[tuple[str, Callable[[], _Transfer]]]:
    values, expected = alltoall.blocks(run, nbytes)
    contenders = run.options.contenders
    yield "default route", lambda: _ours(run, run.world, values, expected)
    for route in run.other_routes if "routes" in contenders else ():
        yield f"{route} route", functools.partial(lambda name: _ours(run, run.forced(name), values, expected), route)
    if "mpi" in contenders and run.mpi_takes_arrays:
        yield "MPI alone", lambda: _bare_mpi(run, values, expected)
    for priority in ("ordinary", "high") if run.on_gpu and "limit" in contenders else ():
        yield f"the runtime's copy, {priority}", functools.partial(_runtime_copy, run, values, priority)


def suite(run: Run) -> None:
    with run.device.low:
        for nbytes in run.options.sizes or [(64 if run.on_gpu else 4) << 20]:
            for name, make in _cases(run, nbytes):
                case = f"{bytes_text(nbytes)} per peer, {name}"
                try:
                    rows = _measure(run, make(), case)
                except Unavailable as error:
                    rows = [Row("overlap", case, "ialltoall beside compute", 0, skipped=str(error))]
                for row in rows:
                    run.report.add(row)
