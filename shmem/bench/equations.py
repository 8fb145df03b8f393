"""The equations of the solver suite: each as a user writes it for `plan.fuse`, and with its exact answer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmem import Array
from shmem.bench import data
from shmem.bench.separable import Box, Separable, Slices, cross, curl, pieces
from shmem.fft import Plan

VISCOSITY, RESISTIVITY = 0.01, 0.02


def _wave_vectors(plan: Plan) -> tuple[Array, Array]:
    k = np.stack(np.broadcast_arrays(*plan.wavenumbers(np.finfo(plan.input_dtype).dtype)))
    return k, (k * k).sum(axis=0)


def _project(force: Array, k: Array, k2: Array) -> Array:
    return force - k * (k * force).sum(axis=0) / np.maximum(k2, 1)


def _navier_stokes(plan: Plan, u: Array) -> tuple[Array, Array]:
    """Return the right-hand side, and the velocity on the grid."""
    k, k2 = _wave_vectors(plan)
    velocity, vorticity = plan.backward(u), plan.backward(1j * np.cross(k, u, axis=0))
    force = plan.forward(np.cross(velocity, vorticity, axis=0))
    return _project(force, k, k2) - VISCOSITY * k2 * u, velocity


def runge_kutta_stage(plan: Plan) -> Callable[[Array, Array, float, float, float], Array]:
    """Return one stage of low-storage Runge-Kutta for Navier-Stokes, which gives this rank's largest velocity."""

    def stage(u: Array, q: Array, a: float, b: float, dt: float) -> Array:
        slope, velocity = _navier_stokes(plan, u)
        q[...] = a * q + dt * slope
        u += b * q
        return abs(velocity).max(initial=0)

    return stage


def split_step(plan: Plan) -> Callable[[Array], None]:
    """Return a Strang step of the Gross-Pitaevskii equation in a harmonic trap. Each phase is about a radian."""
    shape, real = plan.input.global_shape, np.finfo(plan.input_dtype).dtype
    dt = 4 / max(shape) ** 2
    trap, coupling = 2 / dt, 3 / dt

    def step(psi: Array) -> None:
        x, y, z = (index.astype(real) * (1 / n) - 0.5 for index, n in zip(plan.input.indices(), shape, strict=True))
        kx, ky, kz = plan.wavenumbers(real)
        potential = trap * (x * x + y * y + z * z)

        def half_step(psi: Array) -> Array:
            return psi * np.exp(-0.5j * dt * (potential + coupling * (psi.real**2 + psi.imag**2)))

        kinetic = np.exp(-0.5j * dt * (kx * kx + ky * ky + kz * kz))
        psi[...] = half_step(plan.backward(kinetic * plan.forward(half_step(psi))))

    return step


class Equation:
    """A right-hand side, with a random state for which any rank can work out any block of it without a transform."""

    transforms: tuple[int, int]
    """How many fields go to the grid, and how many return."""
    has_pressure = True
    """Whether the first three components are projected."""

    def __init__(self, box: Box, state: Sequence[Separable], slope: Sequence[Separable]) -> None:
        self.box, self.fields = box, state
        self.state = [field.spectrum() for field in state]
        self._slope = [field.spectrum() for field in slope]
        self.tolerance = box.rounding * max(spectrum.bound for spectrum in self._slope)

    @staticmethod
    def right_hand_side(plan: Plan, state: Array, out: Array) -> None:
        raise NotImplementedError

    def write_state(self, xp: Any, out: Array, slices: Slices) -> None:
        for spectrum, component in zip(self.state, out, strict=True):
            spectrum.write(xp, component, slices)

    def exact(self, xp: Any, slices: Slices) -> Array:
        """Compute a part of the right-hand side."""
        slope = xp.stack([spectrum.block(xp, slices) for spectrum in self._slope])
        if self.has_pressure:
            k = self.box.wavenumbers(xp, slices)
            normal = k / xp.sqrt(xp.maximum((k * k).sum(axis=0), 1))
            slope[:3] -= normal * (normal * slope[:3]).sum(axis=0)
        return slope

    def count_wrong(self, xp: Any, found: Array, slices: Slices) -> int:
        return sum(
            data.count_wrong(xp, found[:, rows], self.exact(xp, piece), self.tolerance)
            for rows, piece in pieces(slices)
        )


def _solenoidal(box: Box, seed: int) -> list[Separable]:
    """Make a random vector field of about unit size. It has no divergence, so projection keeps its viscous term."""
    return curl([Separable.random(box, seed + i).scaled(2 / max(box.modes)) for i in range(3)])


def _diffused(slope: Sequence[Separable], state: Sequence[Separable], diffusivity: float) -> list[Separable]:
    return [a + b.laplacian().scaled(diffusivity) for a, b in zip(slope, state, strict=True)]


class NavierStokes(Equation):
    """Incompressible flow, in rotational form."""

    transforms = 6, 3

    def __init__(self, box: Box) -> None:
        u = _solenoidal(box, 0)
        super().__init__(box, u, _diffused(cross(u, curl(u)), u, VISCOSITY))

    @staticmethod
    def right_hand_side(plan: Plan, state: Array, out: Array) -> None:
        out[...] = _navier_stokes(plan, state)[0]


class Magnetohydrodynamics(Equation):
    """Incompressible flow that carries a magnetic field. The state is the velocity, and then that field."""

    transforms = 12, 6

    def __init__(self, box: Box) -> None:
        u, b = _solenoidal(box, 0), _solenoidal(box, 3)
        force = [inertia + lorentz for inertia, lorentz in zip(cross(u, curl(u)), cross(curl(b), b), strict=True)]
        induction = curl(cross(u, b))
        super().__init__(box, u + b, _diffused(force, u, VISCOSITY) + _diffused(induction, b, RESISTIVITY))

    @staticmethod
    def right_hand_side(plan: Plan, state: Array, out: Array) -> None:
        k, k2 = _wave_vectors(plan)
        u, b = state[:3], state[3:]
        velocity, vorticity = plan.backward(u), plan.backward(1j * np.cross(k, u, axis=0))
        field, current = plan.backward(b), plan.backward(1j * np.cross(k, b, axis=0))
        force = plan.forward(np.cross(velocity, vorticity, axis=0) + np.cross(current, field, axis=0))
        electromotive = plan.forward(np.cross(velocity, field, axis=0))
        out[:3] = _project(force, k, k2) - VISCOSITY * k2 * u
        out[3:] = 1j * np.cross(k, electromotive, axis=0) - RESISTIVITY * k2 * b


class Vorticity(Equation):
    """Incompressible flow in two dimensions."""

    transforms = 4, 1
    has_pressure = False

    def __init__(self, box: Box) -> None:
        stream = Separable.random(box, 0).scaled(2 / max(box.modes))
        w = stream.laplacian().scaled(-1)
        advection = stream.derivative(0) * w.derivative(1) - stream.derivative(1) * w.derivative(0)
        super().__init__(box, [w], _diffused([advection], [w], VISCOSITY))

    @staticmethod
    def right_hand_side(plan: Plan, state: Array, out: Array) -> None:
        kx, ky = plan.wavenumbers(np.finfo(plan.input_dtype).dtype)
        w, k2 = state[0], kx * kx + ky * ky
        stream = w / np.maximum(k2, 1)
        u, v, wx, wy = plan.backward(1j * np.stack([ky * stream, -kx * stream, kx * w, ky * w]))
        out[0] = -plan.forward(u * wx + v * wy) - VISCOSITY * k2 * w
