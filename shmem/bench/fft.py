"""The forward FFT suite."""

from __future__ import annotations

import functools
import importlib
import os
import time
from typing import Any
from unittest import mock

import numpy as np

import shmem
from shmem import Array
from shmem.bench import peer_fftw
from shmem.bench.fields import Field
from shmem.bench.options import Grid
from shmem.bench.plain_mpi import Swap
from shmem.bench.run import Entry, Run, Unavailable
from shmem.bench.timing import Contender

_GPU_SHAPES = (
    Grid((512, 512, 512), "complex64"),
    Grid((512, 512, 512), "float32"),
    Grid((512, 512, 512), "complex64", pencils=True),
    Grid((500, 384, 270), "complex64"),
)
_HOST_SHAPES = (Grid((256, 256, 256), "complex128"),)


class Case:
    def __init__(self, run: Run, grid: Grid) -> None:
        self._run, self._grid, self._field = run, grid, Field(run, grid)
        self._fft = importlib.import_module("cupyx.scipy.fft" if run.on_gpu else "scipy.fft")
        self._first = self._fft.rfftn if self._field.dtype.kind == "f" else self._fft.fftn
        self.nbytes = self._field.nbytes

    def entries(self) -> list[Entry]:
        gpu = self._run.on_gpu
        return [
            Entry("shmem", self._ours),
            Entry("shmem, tuned", lambda: self._ours(tune=True), "tuned"),
            *[Entry("shmem, FFT library", self._with_library, "library")] * gpu,
            Entry(f"{'CuPy' if gpu else 'SciPy'}, pack, Alltoall", self._recipe, "mpi"),
            *[Entry("mpi4py-fft", self._mpi4py_fft, "mpi4py-fft")] * (not gpu),
            *peer_fftw.entries(self._run, self._field, round_trip=False),
            *self._field.alone(),
        ]

    def _ours(self, *, tune: bool = False) -> Contender:
        run, (shape, dtype, _) = self._run, self._grid
        start = time.perf_counter()
        plan = shmem.fft.Plan(run.world, shape, dtype, grid=self._grid.plan_grid(run.size), tune=tune)
        figures = {"planning_seconds": time.perf_counter() - start, "workspace_bytes": plan.workspace_bytes}
        u, out = self._field.block("field", plan.input.slices), run.xp.empty(plan.output.shape, plan.output_dtype)
        call, poison = functools.partial(plan.forward, u, out), functools.partial(out.fill, np.nan)
        check = functools.partial(self._field.count_wrong, out, "kept", plan.output.slices)
        return Contender(call, poison, check, close=plan.close, note=plan.report() * tune, figures=figures)

    def _with_library(self) -> Contender:
        with mock.patch.dict(os.environ, SHMEM_FFT_KERNELS="library"):
            return self._ours()

    def _recipe(self) -> Contender:
        """Local transforms with cached plans, in place where they can be, and a `Swap` between them."""
        run, fft, first = self._run, self._fft.fft, self._first
        p, q = self._grid.ranks(run.size)
        shape, dtype = self._field.spectrum_shape, self._field.complex_dtype
        if min(shape[0], shape[1]) < p or min(shape[1], shape[-1]) < q:
            raise Unavailable("a rank would be empty")
        u = self._field.block("field", shmem.Layout(run.world, self._grid.shape, (p, q, 1)[: len(shape)]).slices)
        slices = shmem.Layout(run.world, shape, (1, p, q)[: len(shape)]).slices
        row, column = run.comm.Split(run.rank // q, run.rank), run.comm.Split(run.rank % q, run.rank)
        local, inner = (*u.shape[:-1], shape[-1]), tuple(range(1, len(shape)))
        in_row = Swap(run, row, local, dtype, split=2, join=1) if q > 1 else None
        in_column = Swap(run, column, in_row.result.shape if in_row else local, dtype, split=1, join=0)
        result: list[Array] = [in_column.result]

        def call() -> None:
            result.clear()
            part = fft(in_row(first(u, axes=(2,))), axis=1, overwrite_x=True) if in_row else first(u, axes=inner)
            result.append(fft(in_column(part), axis=0, overwrite_x=True))

        def poison() -> None:
            result[0].fill(np.nan)
            for swap in filter(None, (in_row, in_column)):
                swap.poison()

        def close() -> None:
            row.Free()
            column.Free()

        return Contender(call, poison, lambda: self._field.count_wrong(result[0], "kept", slices), close=close)

    def _mpi4py_fft(self) -> Contender:
        """At its best: measured plans, fused axes, its own arrays so that nothing is copied, and no scaling."""
        run = self._run
        module: Any = importlib.import_module("mpi4py_fft")
        p, q = self._grid.ranks(run.size)
        grid = (p, q, 1) if q > 1 else (-1,)
        plan = module.PFFT(run.comm, self._grid.shape, dtype=self._grid.dtype, grid=grid, collapse=True)
        forward, values = plan.forward, self._field.block("field", plan.local_slice(False))
        check = functools.partial(self._field.count_wrong, forward.output_array, "kept", plan.local_slice(True))
        call = functools.partial(forward, normalize=False)

        def poison() -> None:
            forward.input_array[...] = values
            forward.output_array.fill(np.nan)

        return Contender(call, poison, check, close=plan.destroy)


def suite(run: Run) -> None:
    for grid in run.shapes(_GPU_SHAPES if run.on_gpu else _HOST_SHAPES):
        case = Case(run, grid)
        run.compare("fft", grid.label(run.size), case.nbytes, case.entries())
        del case
        run.release()
