"""One Jacobi sweep that also delivers its own halos: jacobi.hip in Triton. jacobi_triton.py launches it."""

import triton
import triton.language as tl

from shmem.triton import GE, peer, signal_set, wait_until

ABOVE, BELOW = tl.constexpr(0), tl.constexpr(1)


# Triton would otherwise compile again for each step and rank that is 1 or a multiple of 16.
@triton.jit(do_not_specialize=["step", "rank", "above", "below"])
def sweep(
    new: tl.tensor,
    u: tl.tensor,
    f: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    step: tl.tensor,
    halos: tl.tensor,
    arrived: tl.tensor,
    rank: tl.tensor,
    above: tl.tensor,
    below: tl.tensor,
    patience: tl.tensor,
    late: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program for each `HEIGHT` rows. `u` and `new` have `n <= WIDTH` columns, without borders.

    Each rank has halos[2][2][n], by the step's parity and the side, and arrived[2], by side. A missing neighbour is -1.
    `late` reports a timeout, after which later sweeps do not wait.
    """
    program = tl.program_id(0)
    neighbours = tl.where(program == 0, above, -1), tl.where(program == tl.num_programs(0) - 1, below, -1)
    for side in tl.static_range(2):
        if neighbours[side] >= 0:
            seconds = tl.where(tl.load(late) == 0, patience, 0.0)
            in_time = wait_until(peer(arrived, rank, tl.int32) + side, GE, step, seconds)
            tl.store(late, 1, mask=not in_time)

    i, j = program * HEIGHT + tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    here, inside = i * n + j, (i < rows) & (j < n)
    centre, halo = u + here, peer(halos, rank, u) + step % 2 * 2 * n + j
    north = tl.load(tl.where(i == 0, halo + ABOVE * n, centre - n), inside)
    south = tl.load(tl.where(i == rows - 1, halo + BELOW * n, centre + n), inside)
    west = tl.load(centre - 1, inside & (j > 0), other=0.0)
    east = tl.load(centre + 1, inside & (j < n - 1), other=0.0)
    relaxed = (north + south + west + east + tl.load(f + here, inside)) / 4
    tl.store(new + here, relaxed, inside)

    for side in tl.static_range(2):
        if neighbours[side] >= 0:
            facing, edge = 1 - side, side * (rows - 1)
            theirs = peer(halos, neighbours[side], u) + ((step + 1) % 2 * 2 + facing) * n
            tl.store(theirs - edge * n + here, relaxed, inside & (i == edge))
            signal_set(peer(arrived, neighbours[side], tl.int32) + facing, step + 1)
