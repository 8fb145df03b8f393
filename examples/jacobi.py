"""Jacobi sweeps for Poisson's equation on a square, with one-sided halos, checked against a serial run.

    mpirun -n 4 python examples/jacobi.py

Each rank owns a band of rows. After a sweep it writes its edge rows into its neighbours' halos and
signals the step's number. Two sets of halos take turns, so no barrier is needed: a neighbour's signal
also proves that it has finished reading the set that is written next.

GPUs that map each other's memory do all this inside the kernel of jacobi.hip. On CPUs and between
nodes, `put_signal` does it.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

import shmem
from shmem import Array

N = 301
PATIENCE = 60.0  # seconds that the kernel waits for a neighbour
ABOVE, BELOW = 0, 1

Solver = Callable[[shmem.Team, Array, int], Array]


def relax(padded: Array, f: Array) -> None:
    """One sweep over all but the border."""
    padded[1:-1, 1:-1] = (padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:] + f) / 4


def neighbours_of(team: shmem.Team) -> dict[int, int]:
    return {side: rank for side, rank in {ABOVE: team.rank - 1, BELOW: team.rank + 1}.items() if 0 <= rank < team.size}


def solve_in_kernel(team: shmem.Team, f: Array, steps: int) -> Array:
    xp, neighbours = team.device.xp, neighbours_of(team)
    source = Path(__file__).with_suffix(".hip").read_text()
    sweep = xp.RawKernel(source, "sweep", options=(f"-I{shmem.get_include()}",))
    sweep.compile()
    u, new, late = xp.zeros_like(f), xp.empty_like(f), xp.zeros(1, "int32")
    halos, arrived = team.zeros((2, 2, N)), team.zeros(2, "int32")
    tables = team.peer_table(halos), team.peer_table(arrived)
    ranks = [np.int32(rank) for rank in (team.rank, neighbours.get(ABOVE, -1), neighbours.get(BELOW, -1))]
    patience = np.float64(PATIENCE if team.kernels_can_wait else 0)

    for step in range(steps):
        if not team.kernels_can_wait:  # ranks take turns on one GPU: a waiting kernel would hold up the signal
            for side in neighbours:
                team.wait_until(arrived[side : side + 1], ">=", step)
        sweep((len(f),), (256,), (new, u, f, np.int32(N), np.int32(step), *tables, *ranks, patience, late))
        u, new = new, u
    if team.device.to_host(late)[0]:
        raise TimeoutError(f"rank {team.rank} waited {PATIENCE:g} s for a halo")
    return u


def solve_with_puts(team: shmem.Team, f: Array, steps: int) -> Array:
    neighbours = neighbours_of(team)
    padded = team.device.xp.zeros((len(f) + 2, N + 2))
    borders, edges = (padded[0, 1:-1], padded[-1, 1:-1]), (padded[1, 1:-1], padded[-2, 1:-1])
    # Pinned, so that MPI reaches them between nodes whether or not it is GPU-aware.
    halos, arrived = team.zeros((2, 2, N), kind="pinned"), team.zeros(2, "int32", kind="pinned")

    for step in range(steps):
        for side in neighbours:
            team.wait_until(arrived[side : side + 1], ">=", step)
            team.device.copy(borders[side], halos[step % 2, side])
        relax(padded, f)
        for side, rank in neighbours.items():
            facing = 1 - side
            team.put_signal(halos[(step + 1) % 2, facing], edges[side], arrived[facing : facing + 1], step + 1, rank)
    return padded[1:-1, 1:-1]


def choose_solver(team: shmem.Team) -> Solver:
    in_kernel = team.device.backend != "host" and team.split_shared().size == team.size
    return solve_in_kernel if in_kernel else solve_with_puts


def main(choose: Callable[[shmem.Team], Solver] = choose_solver, steps: int = 100) -> None:
    f = np.random.default_rng(0).random((N, N))
    with shmem.init() as world:
        if world.size > N:
            sys.exit(f"{N} rows are too few for {world.size} ranks")
        rows = shmem.Layout(world, (N, N), (world.size, 1))
        solve = choose(world)
        u = rows.gather(solve(world, world.device.xp.asarray(f[rows.slices]), steps), root=0)

    if u is not None:
        serial = np.zeros((N + 2, N + 2))
        for _ in range(steps):
            relax(serial, f)
        difference = np.abs(u - serial[1:-1, 1:-1]).max()
        print(f"{solve.__name__}: mean {u.mean():.12f}, largest difference from a serial run {difference:.2e}")
        sys.exit(0 if difference < 1e-12 else 1)


if __name__ == "__main__":
    main()
