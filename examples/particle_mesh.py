"""A plane wave collapses under its own gravity in an expanding universe: a particle-mesh code.

    mpirun -n 4 python examples/particle_mesh.py --steps 10 --save run.npy
    mpirun -n 3 python examples/particle_mesh.py --restart run.npy

Lengths are in cells, and time is the scale factor a of an Einstein-de Sitter universe. Until their paths cross at
a = 1, the particles follow Zel'dovich's exact solution, x = q + a ψ(q), with momenta p = a^1.5 ψ(q).
"""

import argparse
import itertools
from typing import Any

import numpy as np

import shmem
from shmem import Array

TIMES = np.linspace(0.1, 0.6, 21)


def power_spectrum(plan: shmem.fft.Plan, density: Array) -> Array:
    """The variance of the density in each shell of wavenumbers, from 1 to the Nyquist's."""
    xp, n = plan.team.device.xp, plan.shape[0]
    shell, shells = xp.rint(xp.sqrt(sum(k**2 for k in plan.wavenumbers()))).astype("int64"), xp.zeros(n)
    xp.add.at(shells, shell, plan.weights() * abs(plan.forward(density)) ** 2)
    plan.team.allreduce(shells, shells)
    return shells[1 : n // 2 + 1]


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

    with shmem.init() as world, shmem.fft.Plan(world, (n, n, n), "float64", norm="forward") as plan:
        xp, halo = world.device.xp, shmem.Halo(plan.input, 1, "float64")
        density, forces = halo.zeros(), halo.empty(batch=3)
        k = 2 * np.pi / n * xp.stack(xp.broadcast_arrays(*plan.wavenumbers("float64")))
        green = 1j * xp.sin(k) / xp.maximum((k**2).sum(axis=0), 1e-30)  # central differences of the potential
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
            ids, x, p = world.migrate(plan.input.locate(x), ids, x, p)
            halo.deposit(density, x)
            plan.convolve(density[halo.interior], green, forces[halo.interior])
            density.fill(0)
            p = p + (after**1.5 - before**1.5) / ((before + after) / 2) * halo.interpolate(forces, x)
            x, step = x + (after - before) / 2 * p / after**1.5, step + 1

        if options.save:
            first = sum(world.comm.allgather(len(ids))[: world.rank])
            mine = shmem.Layout.from_slices(world, table.global_shape, (slice(first, first + len(ids)), slice(None)))
            mine.save(options.save, xp.concatenate([xp.full((len(ids), 1), step), ids[:, None], x, p], axis=1))

        q, psi = zeldovich(xp, ids, n)
        sums = xp.stack([((x - q - TIMES[step] * psi) ** 2).sum(), ((TIMES[step] * psi) ** 2).sum()])
        world.allreduce(sums, sums)
        halo.deposit(density, *world.migrate(plan.input.locate(x), x))
        power = power_spectrum(plan, density[halo.interior]).tolist()
        if world.rank == 0:
            print(f"step {step}, a = {TIMES[step]:g}: relative error {float(sums[0] / sums[1]) ** 0.5:.9f}")
            print("\n".join(f"k = {shell}: power {value:.3e}" for shell, value in enumerate(power, 1)))


if __name__ == "__main__":
    main()
