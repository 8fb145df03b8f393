"""The Taylor-Green vortex at Reynolds number 1600: a pseudo-spectral Navier-Stokes solver.

    mpirun -n 4 python examples/taylor_green.py --points 64 --end 10 --plot vortex.png

Rotational form with pressure projection and RK4, in a periodic box of side 2π. The plan keeps n modes per axis of a
grid of 3n/2 points, so products have no aliases. A vector field has a leading axis of 3, and one call transforms it.
Each stage of RK4 is one fused call, which updates the state in place.
"""

import argparse

import numpy as np

import shmem
from shmem import Array

VISCOSITY = 1 / 1600


class Flow:
    """The velocity's spectrum, and its advance in time."""

    def __init__(self, plan: shmem.fft.Plan) -> None:
        self.plan, self.xp = plan, plan.team.device.xp
        self.stage, self.squares = plan.fuse(self._stage), plan.fuse(self._squares)

        x, y, z = (2 * np.pi / n * i for i, n in zip(plan.input.indices(), plan.input.global_shape, strict=True))
        self.spectrum, self.trial, self.change = self.xp.zeros((3, 3, *plan.output.shape), plan.output_dtype)
        self.spectrum[0] = plan.forward(np.sin(x) * np.cos(y) * np.cos(z))
        self.spectrum[1] = plan.forward(-np.cos(x) * np.sin(y) * np.cos(z))
        self.trial[...] = self.spectrum

    def wave_vectors(self) -> Array:
        return np.stack(np.broadcast_arrays(*self.plan.wavenumbers("float64")))

    def curl(self, u: Array) -> Array:
        return 1j * np.cross(self.wave_vectors(), u, axis=0)

    def slope(self, u: Array) -> Array:
        k = self.wave_vectors()
        k2 = (k * k).sum(axis=0)
        velocity, vorticity = self.plan.backward(u), self.plan.backward(self.curl(u))
        force = self.plan.forward(np.cross(velocity, vorticity, axis=0))
        pressure_gradient = k * (k * force).sum(axis=0) / np.maximum(k2, 1)
        return force - pressure_gradient - VISCOSITY * k2 * u

    def _stage(self, u: Array, trial: Array, change: Array, weight: float, ahead: float | None) -> None:
        """Add the slope at `trial` to the step's change. Then move `trial` ahead of `u`, or end the step."""
        slope = self.slope(trial)
        change += weight * slope
        if ahead is None:
            u += change
            trial[...], change[...] = u, 0
        else:
            trial[...] = u + ahead * slope

    def advance(self, dt: float) -> None:
        for weight, ahead in (dt / 6, dt / 2), (dt / 3, dt / 2), (dt / 3, dt), (dt / 6, None):
            self.stage(self.spectrum, self.trial, self.change, weight, ahead)

    def _squares(self, u: Array) -> tuple[Array, Array]:
        """This rank's share of the mean squares of the velocity and the vorticity, by Parseval's theorem."""
        weights = self.plan.weights()
        return (weights * abs(u) ** 2).sum(), (weights * abs(self.curl(u)) ** 2).sum()

    def energy_and_enstrophy(self) -> Array:
        sums = self.xp.stack(self.squares(self.spectrum))
        self.plan.team.allreduce(sums, sums)
        return self.plan.team.device.to_host(sums) / 2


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
    parser.add_argument("--points", type=int, default=32, help="modes per axis (default: %(default)s)")
    parser.add_argument("--end", type=float, default=4.0, help="the last time (default: %(default)s)")
    parser.add_argument("--dt", type=float, default=0.01, help="the time step (default: %(default)s)")
    parser.add_argument("--plot", metavar="FILE", help="draw the energy and a vorticity slice; needs matplotlib")
    options = parser.parse_args()
    if options.points < 4 or not 0 < options.dt <= options.end:
        parser.error("--points must be at least 4, and --dt positive and at most --end")
    n, dt, steps = options.points, options.dt, round(options.end / options.dt)
    grid = ((3 * n + 1) // 2,) * 3

    with shmem.init() as world, shmem.fft.Plan(world, grid, "float64", modes=(n, n, n), norm="forward") as plan:
        flow = Flow(plan)
        history = [flow.energy_and_enstrophy()]
        for _ in shmem.system.progress_bar(world, range(steps), unit="step"):
            flow.advance(dt)
            history.append(flow.energy_and_enstrophy())
        vorticity = plan.input.gather(plan.backward(flow.curl(flow.spectrum)), root=0) if options.plot else None

    if world.rank == 0:
        energy, enstrophy = np.transpose(history)
        print(f"t = {steps * dt:g}: energy {energy[-1]:.13f}, enstrophy {enstrophy[-1]:.13f}")
        if options.plot:
            plot(options.plot, dt * np.arange(steps + 1), energy, vorticity)


if __name__ == "__main__":
    main()
