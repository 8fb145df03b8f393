"""Which arrays of a tuple share one exchange through a buffer, and which have an exchange each."""

from __future__ import annotations

from collections.abc import Sequence

from shmem._engine.state import TeamState
from shmem._protocol.signature import Op

HOST_BYTES, GPU_BYTES = 8 << 10, 256 << 10
"""Of one array's ghosts: beyond that, its two further copies cost more than a direct exchange of its own."""

FEWEST_IN_A_KERNEL_UPDATE = 4
"""Packed arrays take three launches together, where each could have taken one."""


def choose_packed(state: TeamState, op: Op, ghost_bytes: Sequence[int]) -> list[int]:
    """The indices of the arrays to pack. All ranks get the same from the same sizes."""
    everything = list(range(len(ghost_bytes)))
    if state.kernel and op == Op.ACCUMULATE:  # the exchange kernel takes boxes through its scratch slots one by one
        return everything
    if state.distant or (state.backend.cupy and not state.kernel):  # each exchange waits for MPI, or for a time slice
        return everything if len(everything) > 1 else []
    most = GPU_BYTES if state.backend.cupy else HOST_BYTES
    small = [i for i, nbytes in enumerate(ghost_bytes) if nbytes <= most]
    fewest = FEWEST_IN_A_KERNEL_UPDATE if state.kernel else 2
    return small if len(small) >= fewest else []
