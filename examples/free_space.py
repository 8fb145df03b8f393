"""Find the gravity of an isolated mass, and compare with the exact one: mpirun -n 4 python examples/free_space.py

This is Hockney's method: on a grid of twice the size, a periodic convolution with -1/r sees no images of the mass.
With `support`, the zeros that fill the rest of that grid are never stored, sent or transformed. Lengths are in cells.
"""

import numpy as np
from scipy.special import erf, sici

import shmem

N, SIGMA, CENTRE = 48, 2.5, (21.3, 25.6, 23.5)
DOUBLED = (2 * N,) * 3

with shmem.init() as world:
    xp = world.device.xp

    # Green's function is -1/r without its wavenumbers beyond π. It is finite at 0, and exact for a resolved density.
    with shmem.fft.Plan(world, DOUBLED, "float64") as whole:
        r = np.sqrt(sum(np.minimum(i, 2 * N - i) ** 2 for i in np.ogrid[whole.input.slices]))
        green = np.where(r > 0, -2 / np.pi * sici(np.pi * r)[0] / np.maximum(r, 1), -2)
        factor = whole.forward(xp.asarray(green)).real.copy()  # an even function's spectrum is real

    # This plan has the same output layout, so the spectrum is already where it is needed.
    with shmem.fft.Plan(world, DOUBLED, "float64", support=(N, N, N)) as plan:
        r = np.sqrt(sum((i - c) ** 2 for i, c in zip(np.ogrid[plan.input.slices], CENTRE, strict=True)))
        density = np.exp(-((r / SIGMA) ** 2) / 2) / (2 * np.pi * SIGMA**2) ** 1.5
        potential = plan.convolve(xp.asarray(density), factor)

    exact = xp.asarray(-erf(r / (np.sqrt(2) * SIGMA)) / r)
    squares = xp.sum((potential / exact - 1) ** 2).reshape(1)
    world.allreduce(squares, squares)
    if world.rank == 0:
        print(f"root mean square relative error {np.sqrt(float(squares[0]) / N**3):.2e}")
