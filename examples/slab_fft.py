"""A 3-D FFT written with `alltoall` alone, and checked against NumPy's.

    mpirun -n 4 python examples/slab_fft.py

`shmem.fft.Plan` does the same for any sizes and grids.
"""

import numpy as np

import shmem

with shmem.init() as world:
    xp, ranks = world.device.xp, world.size
    nx, ny, nz = 8 * ranks, 6 * ranks, 20
    rng = np.random.default_rng(0)  # the same field on every rank, for the check
    whole = rng.random((nx, ny, nz)) + 1j * rng.random((nx, ny, nz))

    slab = xp.asarray(np.split(whole, ranks, axis=0)[world.rank])
    columns = world.empty((nx, ny // ranks, nz), "complex128")

    planes = xp.fft.fft2(slab, axes=(1, 2))
    # Block j of this view is rank j's part of y. alltoall reads it through its strides, so nothing is packed.
    world.alltoall(columns, planes.reshape(nx // ranks, ranks, ny // ranks, nz).swapaxes(0, 1))
    spectrum = xp.fft.fft(columns, axis=0)

    expected = np.split(np.fft.fftn(whole), ranks, axis=1)[world.rank]
    error = np.array([np.abs(world.device.to_host(spectrum) - expected).max()])
    world.allreduce(error, error, "max")
    if world.rank == 0:
        print(f"largest difference from numpy.fft.fftn {error[0]:.2e}")
