"""The FT kernel of the NAS Parallel Benchmarks, class S: diffusion of a random field by 3-D FFTs.

    mpirun -n 4 python examples/nas_ft.py

Prints the six checksums, and fails unless they are the published ones.
"""

import sys

import numpy as np
from numpy.typing import NDArray

import shmem

N = 64
ALPHA = 1e-6
SEED, MULTIPLIER, MODULUS = 314159265, 5**13, 2**46
PUBLISHED = [
    554.6087004964 + 484.5363331978j,
    554.6385409189 + 486.5304269511j,
    554.6148406171 + 488.3910722336j,
    554.5423607415 + 490.1273169046j,
    554.4255039624 + 491.7475857993j,
    554.2683411902 + 493.2597244941j,
]


def random_field() -> NDArray[np.complex128]:
    """The benchmark's own generator. 2⁴⁶ divides 2⁶⁴, so products may wrap."""
    powers = np.cumprod(np.full(2 * N**3, MULTIPLIER, np.uint64))
    numbers = powers * np.uint64(SEED) % np.uint64(MODULUS) / MODULUS
    return numbers.view(np.complex128).reshape(N, N, N)


def checksum_weights() -> NDArray[np.float64]:
    """How often the checksum visits each point."""
    j, weights = np.arange(1, 1025), np.zeros((N, N, N))
    np.add.at(weights, (5 * j % N, 3 * j % N, j % N), 1)
    return weights


def main() -> None:
    with shmem.init() as world, shmem.fft.Plan(world, (N, N, N), "complex128") as plan:
        xp, mine = world.device.xp, plan.input.slices
        weights = xp.asarray(checksum_weights()[mine])
        kz, ky, kx = plan.wavenumbers()
        decay = xp.exp(-4 * ALPHA * np.pi**2 * (kz**2 + ky**2 + kx**2))

        spectrum = plan.forward(xp.asarray(random_field()[mine]))
        field = plan.input.empty("complex128")
        sums = xp.empty(len(PUBLISHED), "complex128")
        for step in range(len(PUBLISHED)):
            spectrum *= decay
            plan.backward(spectrum, out=field)
            sums[step] = xp.sum(weights * field)
        world.allreduce(sums, sums)
        checksums = world.device.to_host(sums)

    verified = np.allclose(checksums, PUBLISHED, rtol=1e-12, atol=0)
    if world.rank == 0:
        for step, checksum in enumerate(checksums, 1):
            print(f"step {step}  checksum {checksum.real:.12f} {checksum.imag:.12f}")
        print("verified" if verified else "WRONG: these are not the published checksums")
    sys.exit(0 if verified else 1)


if __name__ == "__main__":
    main()
