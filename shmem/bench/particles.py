"""The particles suite: cloud-in-cell with one particle a cell, and a whole step of a particle-mesh code."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import shmem
from shmem import Array
from shmem.bench import data
from shmem.bench.options import Grid
from shmem.bench.particle_peers import Expressions, Kernels
from shmem.bench.run import Entry, Run
from shmem.bench.timing import Contender

_GPU_SHAPES, _HOST_SHAPES = [Grid((512,) * 3, "float32"), Grid((256,) * 3, "float64")], [Grid((128,) * 3, "float64")]
_DISPLACEMENT = 8  # of clustered particles: the root mean square along each axis, in cells
_DT = 0.25


class Way(NamedTuple):
    """The three calls of shmem, or of a peer."""

    locate: Callable[[Array], Array]
    deposit: Callable[[Array, Array], None]
    interpolate: Callable[[Array, Array], Array]


def _kick_and_drift(g: Array, v: Array, x: Array) -> None:
    v += _DT * g
    x += _DT * v


class Box:
    """The mesh of one shape, and the ways to work on it."""

    def __init__(self, run: Run, grid: Grid, plan: shmem.fft.Plan, halo: shmem.Halo) -> None:
        self.run, self.plan, self.halo, self.label = run, plan, halo, grid.label(run.size)
        xp, dtype = run.xp, halo.dtype
        self.density, self.forces = halo.zeros(), halo.zeros(batch=3)
        lines = (2 * np.pi / n * k for n, k in zip(grid.shape, plan.wavenumbers(dtype), strict=True))
        k = xp.stack(xp.broadcast_arrays(*lines))
        self.k2 = xp.maximum((k * k).sum(axis=0), 1e-12)
        self.green = 1j * k / self.k2
        self.lattice = xp.stack(xp.broadcast_arrays(*plan.input.indices()), axis=-1).reshape(-1, 3).astype(dtype)
        self._kick_and_drift = _kick_and_drift
        if run.on_gpu:
            self._kick_and_drift = xp.ElementwiseKernel(
                "T g", "T v, T x", f"v += T({_DT}) * g; x += T({_DT}) * v", "kick"
            )
        expressions = Expressions(halo)
        self.ours = Way(plan.input.locate, halo.deposit, halo.interpolate)
        self.reference, self.peer = (
            Way(peer.locate, peer.deposit, peer.interpolate)
            for peer in (expressions, Kernels(halo) if run.on_gpu else expressions)
        )

    def near_lattice(self) -> Array:
        """Within 2 cells of their places."""
        return self.lattice + 4 * data.noise(self.run.xp, self.lattice.shape, self.halo.dtype, self.run.rank)

    def clustered(self) -> Array:
        """Moved as in Zel'dovich's approximation, far enough for their paths to cross in sheets and knots."""
        spectrum = self.k2**-0.4 * self.run.xp.exp(-1.5 * self.k2)
        moves = self.plan.convolve(self.plan.input.normal(1, self.halo.dtype), self.green * spectrum).reshape(3, -1).T
        variance = self.run.comm.allreduce(float((moves * moves).sum())) / (3 * math.prod(self.plan.shape))
        return self.lattice + _DISPLACEMENT / (variance**0.5 or 1) * moves

    def shuffled(self) -> Array:
        return self.near_lattice()[data.noise(self.run.xp, (len(self.lattice),), "float32", 1).argsort()]

    def deposit(self, way: Way, x: Array) -> Array:
        self.density.fill(0)
        way.deposit(self.density, x)
        return self.density[self.halo.interior]

    def interpolate(self, way: Way, x: Array) -> Array:
        return way.interpolate(self.forces, x)

    def step(self, way: Way, x: Array, v: Array) -> Array:
        x, v = self.run.world.migrate(way.locate(x), x, v)
        self.plan.convolve(self.deposit(way, x), self.green, self.forces[self.halo.interior])
        self._kick_and_drift(way.interpolate(self.forces, x), v, x)
        return v

    def compare(self, case: str, work: Callable[[Way], Array]) -> None:
        """Both contenders are checked against the array expressions."""
        run, expected = self.run, work(self.reference).copy()
        largest = max(run.comm.allgather(float(abs(expected).max()) if expected.size else 0))
        tolerance = 300 * float(np.finfo(expected.dtype).eps) * largest

        def contender(way: Way) -> Contender:
            results: list[Array] = []

            def call() -> None:
                results.clear()
                results.append(work(way))

            def poison() -> None:  # since the next result may take the same memory
                for result in results:
                    result.fill(np.nan)

            return Contender(call, poison, lambda: data.count_wrong(run.xp, results[0], expected, tolerance))

        peer = "a thread for each particle" if run.on_gpu else "NumPy's expressions"
        entries = [
            Entry("shmem", functools.partial(contender, self.ours)),
            Entry(peer, functools.partial(contender, self.peer), "by-hand", "peer"),
        ]
        run.compare("particles", f"{case}, {self.label}", 0, entries)


def _compare_all(box: Box) -> None:
    run, halo = box.run, box.halo
    box.forces[halo.interior] = halo.layout.normal(0, halo.dtype, batch=3)
    for name, make in ("lattice", box.near_lattice), ("clustered", box.clustered), ("shuffled", box.shuffled):
        if name in run.options.cases:
            x = make()
            (x,) = run.world.migrate(halo.layout.locate(x), x)
            box.compare(f"deposit, {name}", functools.partial(box.deposit, x=x))
            box.compare(f"interpolate 3, {name}", functools.partial(box.interpolate, x=x))
    if "step" in run.options.cases:
        x = box.near_lattice()
        box.compare("whole step", functools.partial(box.step, x=x, v=x - box.lattice))


def suite(run: Run) -> None:
    for grid in run.shapes(_GPU_SHAPES if run.on_gpu else _HOST_SHAPES):
        grid = grid._replace(dtype=np.finfo(grid.dtype).dtype.name)
        with (
            shmem.fft.Plan(run.world, grid.shape, grid.dtype, grid=grid.plan_grid(run.size)) as plan,
            shmem.Halo(plan.input, 1, grid.dtype) as halo,
        ):
            _compare_all(Box(run, grid, plan, halo))
        run.release()
