"""The Taylor-Green vortex at Reynolds number 1600: a pseudo-spectral Navier-Stokes solver.

    mpirun -n 4 python examples/taylor_green.py --points 64 --end 10 --plot vortex.png

Rotational form with pressure projection, 2/3 dealiasing and RK4, in a periodic box of side 2π.
A vector field is one array of shape (3, n, n, n), so one call transforms its three components.
"""

import argparse
import sys
from typing import Any

import numpy as np

import shmem

Array = Any  # NumPy's or CuPy's
VISCOSITY = 1 / 1600


class Flow:
    """The velocity's spectrum, and its advance in time."""

    def __init__(self, plan: shmem.fft.Plan) -> None:
        self.plan, self.xp = plan, plan.team.device.xp
        self.points = plan.input.global_shape[-1]
        xp = self.xp
        self.k = xp.concatenate(xp.broadcast_arrays(*plan.wavenumbers())).astype(float)
        self.k2 = xp.sum(self.k**2, axis=0)
        self.k_over_k2 = self.k / xp.maximum(self.k2, 1)
        self.unaliased = xp.all(3 * xp.abs(self.k) < self.points, axis=0)

        line = xp.arange(self.points) * (2 * np.pi / self.points)
        x, y, z = xp.meshgrid(*(line[mine] for mine in plan.input.slices[1:]), indexing="ij", sparse=True)
        u = xp.zeros(plan.input.shape)
        u[0] = xp.sin(x) * xp.cos(y) * xp.cos(z)
        u[1] = -xp.cos(x) * xp.sin(y) * xp.cos(z)
        self.spectrum = plan.forward(u)

    def cross(self, a: Array, b: Array) -> Array:
        return self.xp.stack([a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]])

    def vorticity(self, spectrum: Array) -> Array:
        return self.plan.backward(1j * self.cross(self.k, spectrum))

    def slope(self, spectrum: Array) -> Array:
        force = self.plan.forward(self.cross(self.plan.backward(spectrum), self.vorticity(spectrum))) * self.unaliased
        pressure_gradient = self.k_over_k2 * self.xp.sum(self.k * force, axis=0)
        return force - pressure_gradient - VISCOSITY * self.k2 * spectrum

    def advance(self, dt: float) -> None:
        a = self.slope(self.spectrum)
        b = self.slope(self.spectrum + dt / 2 * a)
        c = self.slope(self.spectrum + dt / 2 * b)
        d = self.slope(self.spectrum + dt * c)
        self.spectrum += dt / 6 * (a + 2 * b + 2 * c + d)

    def energy_and_enstrophy(self) -> Array:
        fields = self.plan.backward(self.spectrum), self.vorticity(self.spectrum)
        sums = self.xp.stack([self.xp.sum(field**2) for field in fields])
        self.plan.team.allreduce(sums, sums)
        return self.plan.team.device.to_host(sums) / (2 * self.points**3)


def show_progress(step: int, steps: int, dt: float, energy: float) -> None:
    """mpirun hides whether the output is a terminal, so the bar is redrawn at most 100 times."""
    if 100 * step // steps > 100 * (step - 1) // steps:
        line = f"\r[{'#' * (40 * step // steps):.<40}] t = {step * dt:.2f}, energy {energy:.6f}"
        print(line, end="\n" if step == steps else "", file=sys.stderr, flush=True)


def plot(path: str, times: Array, energy: Array, vorticity: Array) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(times, energy)
    left.set(title="Kinetic energy", xlabel="t", ylabel="mean |u|² / 2")
    magnitude = np.linalg.norm(vorticity[:, 0], axis=0)
    image = right.imshow(magnitude.T, origin="lower", extent=(0, 2 * np.pi) * 2, cmap="magma", interpolation="bicubic")
    right.set(title=f"Vorticity on x = 0 at t = {times[-1]:g}", xlabel="y", ylabel="z")
    figure.colorbar(image, label="|curl u|")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description="The Taylor-Green vortex at Reynolds number 1600.")
    parser.add_argument("--points", type=int, default=32, help="per axis (default: %(default)s)")
    parser.add_argument("--end", type=float, default=4.0, help="the last time (default: %(default)s)")
    parser.add_argument("--dt", type=float, default=0.01, help="the time step (default: %(default)s)")
    parser.add_argument("--plot", metavar="FILE", help="draw the energy and a vorticity slice; needs matplotlib")
    options = parser.parse_args()
    if options.points < 4 or not 0 < options.dt <= options.end:
        parser.error("--points must be at least 4, and --dt positive and at most --end")
    n, dt, steps = options.points, options.dt, round(options.end / options.dt)

    with shmem.init() as world, shmem.fft.Plan(world, (3, n, n, n), "float64", axes=(1, 2, 3)) as plan:
        flow = Flow(plan)
        history = [flow.energy_and_enstrophy()]
        for step in range(1, steps + 1):
            flow.advance(dt)
            history.append(flow.energy_and_enstrophy())
            if world.rank == 0:
                show_progress(step, steps, dt, history[-1][0])
        vorticity = plan.input.gather(flow.vorticity(flow.spectrum), root=0) if options.plot else None

    if world.rank == 0:
        energy, enstrophy = np.transpose(history)
        print(f"t = {steps * dt:g}: energy {energy[-1]:.13f}, enstrophy {enstrophy[-1]:.13f}")
        if options.plot:
            plot(options.plot, dt * np.arange(steps + 1), energy, vorticity)


if __name__ == "__main__":
    main()
