"""A soliton of the Gross-Pitaevskii equation, by split steps: mpirun -n 4 python examples/gross_pitaevskii.py

The focusing equation i ∂ψ/∂t = -∇²ψ / 2 - |ψ|² ψ has a bright line soliton as an exact solution. Here one moves across
a periodic box that is too narrow for it to break up along its length.
"""

import numpy as np

import shmem
from shmem import Array

SHAPE, SIDES = (256, 8), (16 * np.pi, np.pi / 2)
VELOCITY = (1, 4)  # a whole number of waves fits along each side
DT, STEPS = 0.005, 200

with shmem.init() as world, shmem.fft.Plan(world, SHAPE, "complex128") as plan:
    x, y = (side * (i / n - 0.5) for i, n, side in zip(plan.input.indices(), SHAPE, SIDES, strict=True))

    def soliton(t: float) -> Array:
        vx, vy = VELOCITY
        return np.exp(1j * (vx * x + vy * y + (1 - vx**2 - vy**2) * t / 2)) / np.cosh(x - vx * t)

    @plan.fuse
    def step(psi: Array, dt: float) -> None:
        """Strang splitting: each part of the equation only turns a phase, on the grid or in the spectrum."""
        kx, ky = (2 * np.pi / side * k for k, side in zip(plan.wavenumbers("float64"), SIDES, strict=True))
        psi *= np.exp(0.5j * dt * abs(psi) ** 2)
        psi[...] = plan.backward(np.exp(-0.5j * dt * (kx**2 + ky**2)) * plan.forward(psi))
        psi *= np.exp(0.5j * dt * abs(psi) ** 2)

    psi = soliton(0)
    for _ in range(STEPS):
        step(psi, DT)

    squares = (abs(psi - soliton(STEPS * DT)) ** 2).sum().reshape(1)
    world.allreduce(squares, squares)
    if world.rank == 0:
        print(f"t = {STEPS * DT:g}: root mean square error {np.sqrt(float(squares[0]) / np.prod(SHAPE)):.2e}")
