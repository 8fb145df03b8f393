"""A plane wave collapses under its own gravity in an expanding universe: a particle-mesh code.

    mpirun -n 4 python examples/particle_mesh.py --steps 10 --save run.npy
    mpirun -n 3 python examples/particle_mesh.py --restart run.npy

Lengths are in cells, and time is the scale factor a of an Einstein-de Sitter universe. Until their paths cross at
a = 1, the particles follow Zel'dovich's exact solution, x = q + a ψ(q), with momenta p = a^1.5 ψ(q).
"""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

import shmem
from shmem import Array

TIMES = np.linspace(0.1, 0.6, 21)


class Mesh:
    """Turns the positions of this rank's particles into their accelerations."""

    def __init__(self, plan: shmem.fft.Plan, halo: shmem.Halo) -> None:
        self.plan, self.halo, self.xp, self.n = plan, halo, plan.team.device.xp, plan.input.global_shape[0]
        self.density, self.potential = halo.empty(), halo.empty()
        k2 = sum((2 * np.pi / self.n * k) ** 2 for k in plan.wavenumbers("float64"))
        self.green = -1 / self.xp.where(k2 > 0, k2, np.inf)

    def clouds(self, x: Array) -> Iterator[tuple[Array, Array]]:
        """For each of the 8 points around a particle: its index in the padded block, and its cloud-in-cell weight."""
        xp = self.xp
        first = xp.array([own.start for own in self.plan.input.slices]) - xp.array(self.halo.width)
        cells = cells_of(x, self.n) - first
        for corner in map(xp.array, itertools.product((0, 1), repeat=3)):
            yield (cells + corner).T, abs(1 - corner - x % 1).prod(axis=1)

    def accelerations(self, x: Array) -> Array:
        xp, halo, clouds = self.xp, self.halo, list(self.clouds(x))
        self.density.fill(0)
        for points, weights in clouds:
            xp.add.at(self.density, tuple(points), weights)
        halo.accumulate(self.density)  # mass that fell on ghosts goes to their owners
        self.plan.convolve(self.density[halo.interior], self.green, self.potential[halo.interior])
        halo.update(self.potential)
        field = xp.stack([xp.roll(self.potential, 1, axis) - xp.roll(self.potential, -1, axis) for axis in range(3)])
        return xp.stack([field[(slice(None), *points)] * weights for points, weights in clouds]).sum(axis=0).T / 2


def cells_of(x: Array, n: int) -> Array:
    return (x // 1).astype("int64") % n


def zeldovich(xp: Any, ids: Array, n: int) -> tuple[Array, Array]:
    """Each particle's place q on a lattice, and its displacement ψ. The wave runs diagonally across the ranks."""
    q, k = xp.stack([ids // n**2, ids // n % n, ids % n], axis=1) + 0.5, 2 * np.pi / n * xp.array([1, 1, 0])
    return q, k / (k**2).sum() * xp.cos((k * q).sum(axis=1))[:, None]


def main() -> None:
    parser = argparse.ArgumentParser(description="The collapse of a Zel'dovich plane wave.")
    parser.add_argument("--points", type=int, default=32, help="cells and particles per axis (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=len(TIMES) - 1, help="stop after this step (default: %(default)s)")
    parser.add_argument("--save", metavar="FILE", help="write a checkpoint at the end")
    parser.add_argument("--restart", metavar="FILE", help="continue from a checkpoint, on any number of ranks")
    options = parser.parse_args()
    n = options.points
    if n < 4 or not 0 <= options.steps < len(TIMES):
        parser.error(f"--points must be at least 4, and --steps from 0 to {len(TIMES) - 1}")

    with (
        shmem.init() as world,
        # Pencils have fewer ghost cells than the slabs that a plan would choose.
        shmem.fft.Plan(world, (n, n, n), "float64", grid=shmem.Layout(world, (n, n, n), (0, 0, 1))) as plan,
    ):
        xp, mesh = world.device.xp, Mesh(plan, shmem.Halo(plan.input, 2, "float64"))
        table = shmem.Layout(world, (n**3, 8), (0, 1))  # a checkpoint's rows: step, id, x and p
        if options.restart:
            rows = table.load(options.restart)
            step = max(world.comm.allgather(int(rows[0, 0]) if len(rows) else 0))
            ids, x, p = rows[:, 1].astype("int64"), rows[:, 2:5], rows[:, 5:]
        else:
            step, ids = 0, table.indices()[0].ravel()
            q, psi = zeldovich(xp, ids, n)
            x, p = q + TIMES[0] * psi, TIMES[0] ** 1.5 * psi

        steps = list(itertools.pairwise(TIMES[step : options.steps + 1]))
        for before, after in shmem.system.progress_bar(world, steps, unit="step"):
            x = x + (after - before) / 2 * p / before**1.5  # drift, kick, drift
            ids, x, p = world.migrate(plan.input.owner(cells_of(x, n)), ids, x, p)
            p = p + (after**1.5 - before**1.5) / ((before + after) / 2) * mesh.accelerations(x)
            x, step = x + (after - before) / 2 * p / after**1.5, step + 1

        if options.save:
            first = sum(world.comm.allgather(len(ids))[: world.rank])
            mine = shmem.Layout.from_slices(world, table.global_shape, (slice(first, first + len(ids)), slice(None)))
            mine.save(options.save, xp.concatenate([xp.full((len(ids), 1), step), ids[:, None], x, p], axis=1))

        q, psi = zeldovich(xp, ids, n)
        sums = xp.stack([((x - q - TIMES[step] * psi) ** 2).sum(), ((TIMES[step] * psi) ** 2).sum()])
        world.allreduce(sums, sums)
        if world.rank == 0:
            print(f"step {step}, a = {TIMES[step]:g}: relative error {float(sums[0] / sums[1]) ** 0.5:.9f}")


if __name__ == "__main__":
    main()
