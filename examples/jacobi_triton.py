"""The sweeps of jacobi.py, with the kernel of jacobi_triton_kernel.py. Needs PyTorch and Triton.

    mpirun -n 2 python examples/jacobi_triton.py

On CPUs, Triton's interpreter runs the kernel. Ranks that cannot map each other's memory use `put_signal` instead.
"""

import os

import jacobi
import torch
from jacobi import ABOVE, BELOW, PATIENCE, N

import shmem
from shmem import Array


def solve_in_triton(team: shmem.Team, source: Array, steps: int) -> Array:
    on_host = team.device.backend == "host"
    os.environ["TRITON_INTERPRET"] = str(int(on_host))  # Triton reads it on import
    import triton
    from jacobi_triton_kernel import sweep

    if not on_host:
        torch.cuda.set_device(team.device.index)
    f, neighbours = torch.from_dlpack(source).contiguous(), jacobi.neighbours_of(team)
    u, new, late = torch.zeros_like(f), torch.empty_like(f), f.new_zeros(1, dtype=torch.int32)
    halos, arrived = team.zeros((2, 2, N)), team.zeros(2, "int32")
    tables = [torch.from_dlpack(team.peer_table(a)) for a in (halos, arrived)]
    ranks = team.rank, neighbours.get(ABOVE, -1), neighbours.get(BELOW, -1)
    can_wait = on_host or team.kernels_can_wait
    tile = 64 if on_host else 2, triton.next_power_of_2(N)  # the interpreter is slow to start a program
    grid = (triton.cdiv(len(f), tile[0]),)

    for step in range(steps):
        if not can_wait:  # ranks take turns on one GPU: a waiting kernel would hold up the signal
            for side in neighbours:
                team.wait_until(arrived[side : side + 1], ">=", step)
        sweep[grid](new, u, f, len(f), N, step, *tables, *ranks, PATIENCE, late, *tile)
        u, new = new, u
    if late.item():
        raise TimeoutError(f"rank {team.rank} waited {PATIENCE:g} s for a halo")
    return u


def choose_solver(team: shmem.Team) -> jacobi.Solver:
    all_direct = all(team.route(rank) == "direct" for rank in range(team.size) if rank != team.rank)
    return solve_in_triton if all(team.comm.allgather(all_direct)) else jacobi.solve_with_puts


if __name__ == "__main__":
    jacobi.main(choose_solver, steps=20)  # few, for the interpreter's sake
