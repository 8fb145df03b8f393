"""The scaling suite: shmem's time and memory at one size and at ten times that size."""

from __future__ import annotations

import functools
from collections.abc import Callable

from shmem.bench import alltoall, fft, transpose
from shmem.bench.options import Grid
from shmem.bench.report import Row, bytes_text
from shmem.bench.run import Entry, Run
from shmem.bench.timing import Contender

_Case = tuple[str, int, Entry]
"""Its size in words, the bytes that a rank sends, and shmem's plain call."""


def _alltoall(run: Run, nbytes: int, factor: int) -> _Case:
    nbytes *= factor
    return f"{bytes_text(nbytes)} per peer", nbytes * run.size, alltoall.entries(run, nbytes)[0]


def _on_grid(run: Run, entries: Callable[[Grid], list[Entry]], grid: Grid, factor: int) -> _Case:
    grid = grid._replace(shape=(factor * grid.shape[0], *grid.shape[1:]))
    return grid.label(run.size), transpose.local_bytes(run, grid), entries(grid)[0]


def _measure(run: Run, operation: str, size: str, nbytes: int, entry: Entry) -> Row:
    """Measure one case. Its memory is both arrays and all that shmem adds, without the expected result."""

    def make() -> Contender:
        before, contender = run.memory_used(), entry.make()
        assert contender.call
        contender.poison()
        contender.call()
        contender.figures = run.memory_since(before)
        return contender

    (row,) = run.measure("scaling", f"{operation}, {size}", nbytes, [Entry(entry.name, make)])
    return row


def suite(run: Run) -> None:
    cases: list[tuple[str, Callable[[int], _Case]]] = [
        ("alltoall", functools.partial(_alltoall, run, nbytes))
        for nbytes in run.options.sizes or [(8 if run.on_gpu else 2) << 20]
    ]
    for grid in run.shapes([Grid((256 if run.on_gpu else 128,) * 3, "complex64")]):
        cases.append(("transpose", functools.partial(_on_grid, run, functools.partial(transpose.entries, run), grid)))
        cases.append(("fft", functools.partial(_on_grid, run, lambda grid: fft.Case(run, grid).entries(), grid)))
    memory = "device_bytes" if run.on_gpu else "host_bytes"
    for operation, case in cases:
        run.release()
        run.report.add(small := _measure(run, operation, *case(1)))
        run.release()
        large = _measure(run, operation, *case(10))
        assert small.seconds and large.seconds
        large.figures["time_growth"] = large.seconds / small.seconds
        if small.figures[memory] > 0:
            large.figures["memory_growth"] = large.figures[memory] / small.figures[memory]
        run.report.add(large)
