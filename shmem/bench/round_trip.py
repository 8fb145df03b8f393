"""The round trip: a default plan forward and back, out of place, beside FFTW-MPI."""

from __future__ import annotations

from shmem.bench import peer_fftw, spectral
from shmem.bench.options import DTYPES, Grid
from shmem.bench.run import Entry, Run

_SHAPES = (
    Grid((64, 64, 64), "float64"),
    Grid((128, 128, 128), "float64"),
    *(Grid((n, n, n), dtype) for n in (256, 384) for dtype in DTYPES),
    Grid((4096, 4096), "float64"),
    Grid((512, 128, 96), "float32"),
)


def _compare(run: Run, grid: Grid) -> None:
    case = spectral.Case(run, grid)
    entries = [Entry("shmem", case.ours), *peer_fftw.entries(run, case.field, round_trip=True)]
    run.compare("round-trip", grid.label(run.size), 2 * case.field.nbytes, entries)


def suite(run: Run) -> None:
    for grid in run.shapes(_SHAPES):
        _compare(run, grid)
        run.release()
