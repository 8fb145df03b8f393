"""The Taylor-Green vortex at Reynolds number 1600: a pseudo-spectral Navier-Stokes solver.

    mpirun -n 4 python examples/taylor_green.py --points 64 --end 4 --save vortex.npy
    mpirun -n 8 python examples/taylor_green.py --points 128 --end 10 --restart vortex.npy --plot vortex.png

Rotational form with pressure projection and RK4, in a periodic box of side 2π. The plan keeps n modes per axis of a
grid of 3n/2 points, so products have no aliases. A vector field has a leading axis of 3, and one call transforms it.
Each stage of RK4 is one fused call, which updates the state in place.

A checkpoint is the velocity's spectrum as one .npy file. The mean of a real field has no imaginary part, so the time
is kept there. A run may restart from it with any number of points and ranks.
"""

import argparse
import tokenize
from pathlib import Path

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

    def at_mean(self) -> Array:
        return (self.wave_vectors() == 0).all(axis=0)

    def save(self, path: str, time: float) -> None:
        self.plan.output.save(path, self.spectrum + 1j * time * self.at_mean())

    def restart(self, path: str, points: int, time: float) -> None:
        with shmem.fft.Plan(self.plan.team, (points,) * 3, "float64", norm="forward") as saved:
            self.plan.resample(saved.output.load(path), saved, out=self.spectrum)
        self.spectrum -= 1j * time * self.at_mean()
        self.trial[...] = self.spectrum


def points_and_time(path: str) -> tuple[int, float]:
    """Those of a checkpoint, without reading the rest of it."""
    file = np.lib.format.open_memmap(path, "r")
    n = file.shape[1] if file.ndim == 4 else 0
    if n < 4 or file.shape != (3, n, n, n // 2 + 1) or file.dtype.newbyteorder("=") != np.complex128:
        raise ValueError(f"it holds {file.dtype} of shape {file.shape}, not complex128 of shape (3, n, n, n // 2 + 1)")
    times = file[:, 0, 0, 0].imag
    if not (0 < times[0] < np.inf and np.allclose(times, times[0])):
        raise ValueError("it holds no time")
    return n, float(times[0])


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
    parser.add_argument("--save", metavar="FILE", help="write a checkpoint at the end")
    parser.add_argument("--restart", metavar="FILE", help="go on from a checkpoint, which may have other --points")
    options = parser.parse_args()
    try:
        saved_points, start = points_and_time(options.restart) if options.restart else (0, 0.0)
    except (OSError, ValueError, tokenize.TokenError) as error:
        parser.error(f"{options.restart} is not a checkpoint from --save: {error}")
    if options.points < 4 or not 0 < options.dt <= options.end:
        parser.error("--points must be at least 4, and --dt positive and at most --end")
    n, dt, steps = options.points, options.dt, round((options.end - start) / options.dt)
    if steps < 1:
        parser.error(f"--end must be at least a step beyond the checkpoint's time, {start:g}")
    if options.save and not Path(options.save).parent.is_dir():
        parser.error(f"the folder of {options.save} does not exist")
    times = start + dt * np.arange(steps + 1)
    grid = ((3 * n + 1) // 2,) * 3

    with shmem.init() as world, shmem.fft.Plan(world, grid, "float64", modes=(n, n, n), norm="forward") as plan:
        flow = Flow(plan)
        if options.restart:
            flow.restart(options.restart, saved_points, start)
        history = [flow.energy_and_enstrophy()]
        if not np.isfinite(history[0]).all():
            raise ValueError(f"{options.restart} has values that are not finite")
        for _ in shmem.system.progress_bar(world, range(steps), unit="step"):
            flow.advance(dt)
            history.append(flow.energy_and_enstrophy())
        if options.save:
            flow.save(options.save, float(times[-1]))
        vorticity = plan.input.gather(plan.backward(flow.curl(flow.spectrum)), root=0) if options.plot else None

    if world.rank == 0:
        energy, enstrophy = np.transpose(history)
        print(f"t = {times[-1]:g}: energy {energy[-1]:.13f}, enstrophy {enstrophy[-1]:.13f}")
        if options.plot:
            plot(options.plot, times, energy, vorticity)


if __name__ == "__main__":
    main()
