"""The overlap suite: how much of an `ialltoall` hides behind as much compute on the low-priority stream."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from shmem import Array, system
from shmem.bench import data, plain_mpi, timing
from shmem.bench.collectives import Case, alltoall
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


def _ours(run: Run, case: Case, route: str | None) -> Contender:
    team = run.forced(route) if route else run.world
    dst, src = case.symmetric(team)
    return run.writes(lambda: team.ialltoall(dst, src).wait, dst, case.expected, device=team.device)


def _bare_mpi(run: Run, values: Array, expected: Array) -> Contender:
    """The `mpi` route's own messages, without shmem: what it can hide at best."""
    dst, comm, MPI = run.xp.empty_like(values), run.comm, system.MPI
    rooms, blocks = ([plain_mpi.buffer(row) for row in a] for a in (dst, values))

    def start() -> Callable[[], object]:
        requests = [comm.Irecv(room, peer) for peer, room in enumerate(rooms) if peer != run.rank]
        requests += [comm.Isend(block, peer) for peer, block in enumerate(blocks) if peer != run.rank]
        dst[run.rank] = values[run.rank]  # MPI would send it through the host
        return functools.partial(MPI.Request.Waitall, requests)

    return run.writes(start, dst, expected)


def _runtime_copy(run: Run, values: Array, priority: str) -> Contender:
    """How MPI moves data within one GPU, on a stream of ordinary priority; and the same on a high one."""
    dst, stream = run.xp.empty_like(values), run.device.high if priority == "high" else run.device.stream()
    runtime = run.xp.cuda.runtime

    def start() -> Callable[[], object]:
        runtime.memcpyAsync(dst.data.ptr, values.data.ptr, values.nbytes, runtime.memcpyDeviceToDevice, stream.ptr)
        return stream.synchronize

    return run.writes(start, dst, values)


def _measure(run: Run, case: str, nbytes: int, name: str, transfer: Contender) -> list[Row]:
    """The call of `transfer` begins it, and returns the wait for it."""
    step, output, answer = _work(run)
    start: Any = transfer.call
    finish = run.device.low.synchronize

    def contender(transfers: bool, steps: int) -> Contender:
        def call() -> None:
            wait = start() if transfers else None
            for _ in itertools.repeat(None, steps):
                step()
            if wait:
                wait()
            finish()

        def poison() -> None:
            transfer.poison()
            output.fill(np.nan)

        def count_wrong() -> int:
            wrong = transfer.count_wrong() if transfers else 0
            return wrong + (data.count_wrong(run.xp, output, answer, 1e-5) if steps else 0)

        return Contender(call, poison, count_wrong, transfer.device)

    pilot = contender(True, 0), contender(False, 8)
    timing.measure(run.world, pilot, run.budget / 5, 3)
    steps = max(round(8 * min(pilot[0].samples) / min(pilot[1].samples)), 1)
    entries = [
        Entry(f"{name} beside compute", lambda: contender(True, steps)),
        Entry(f"{name} alone", lambda: contender(True, 0)),
        Entry("compute alone", lambda: contender(False, steps)),
    ]
    rows = list(run.measure("overlap", case, nbytes, entries))
    both, alone, compute = (row.seconds or 0 for row in rows)
    rows[0].figures["hidden_fraction"] = (alone + compute - both) / alone
    rows[2].nbytes = 0
    return rows


def _compare(run: Run, nbytes: int) -> None:
    blocks, wanted = alltoall(run, nbytes // 4), run.options.contenders

    def compare(title: str, name: str, make: Callable[..., Contender], *arguments: object) -> None:
        case = f"{bytes_text(nbytes)} per peer, {title}"
        try:
            rows = _measure(run, case, blocks.values.nbytes, name, make(run, *arguments))
        except Unavailable as error:
            rows = [Row("overlap", case, f"{name} beside compute", 0, skipped=str(error))]
        for row in rows:
            run.report.add(row)

    compare("default route", "ialltoall", _ours, blocks, None)
    for route in run.other_routes if "routes" in wanted else ():
        compare(f"{route} route", "ialltoall", _ours, blocks, route)
    if "mpi" in wanted and run.mpi_takes_arrays:
        compare("MPI alone", "Isend and Irecv", _bare_mpi, blocks.values, blocks.expected)
    for priority in ("ordinary", "high") if run.on_gpu and "limit" in wanted else ():
        name = f"copy at {priority} priority"
        compare(f"the runtime's copy, {priority}", name, _runtime_copy, blocks.values, priority)


def suite(run: Run) -> None:
    with run.device.low:
        for nbytes in run.options.sizes or [(64 if run.on_gpu else 4) << 20]:
            _compare(run, nbytes)
