"""Which arrays of a tuple share one exchange through a buffer, and which have an exchange each."""

from __future__ import annotations

from collections.abc import Sequence

from shmem._engine.state import TeamState
from shmem._protocol.signature import Op

PACKED_BYTES = {"host direct": 8 << 10, "host mpi": 8 << 10, "gpu kernel": 256 << 10, "gpu waiting": 256 << 10}
"""Of one array's ghosts: beyond that, its two further copies cost more than an exchange of its own.

"gpu waiting" is for teams whose hosts wait in each exchange: those that use MPI, or time-slice a GPU.
"""

FEWEST_IN_A_KERNEL_UPDATE = 4
"""Packed arrays take three launches together, where each could have taken one."""


def choose_packed(state: TeamState, op: Op, ghost_bytes: Sequence[int]) -> list[int]:
    """The indices of the arrays to pack. All ranks get the same from the same sizes."""
    if state.backend.cupy:
        kind = "gpu kernel" if state.kernel else "gpu waiting"
    else:
        kind = "host mpi" if state.distant else "host direct"
    small = [i for i, nbytes in enumerate(ghost_bytes) if nbytes <= PACKED_BYTES[kind]]
    fewest = FEWEST_IN_A_KERNEL_UPDATE if state.kernel and op == Op.UPDATE else 2
    return small if len(small) >= fewest else []
