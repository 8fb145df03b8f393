"""What a design starts from, and the steps that it yields."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmem.fft._local.generated.generator import Choices
from shmem.fft._planning.passes import Local
from shmem.fft._planning.stages import Cut, name_cut
from shmem.fft._planning.transposes import Transposition
from shmem.fft._planning.views import Order, View


class Recipe(NamedTuple):
    """The choices that change a plan's speed and not its result."""

    grid: Cut
    chunks: int
    via: str | None = None
    """An MPI route for the transposes, in place of the team's routes."""
    landings: int = 1
    """With 2, a transpose lands beside the one before it, so that the stage between them can overlap it too."""
    pruned: bool = False
    """For slabs on a GPU: whether the last axis is truncated before the next one is transformed."""
    kernels: Choices | None = None
    """None leaves all transforms to the FFT library."""

    def __str__(self) -> str:
        text = f"{name_cut(self.grid)}, {self.chunks} chunk{'s' * (self.chunks > 1)}, {self.via or 'team'} route"
        text += ", 2 landings" * (self.landings == 2) + ", pruned" * self.pruned
        return f"{text}, {self.kernels}" if self.kernels else text


class Setting(NamedTuple):
    """What a design depends on in the team."""

    rank: int
    size: int
    uses_mpi: bool
    pushes: bool
    """All ranks are direct, on the host. A chunk can then be written to them without a handshake."""
    queues: bool
    """All ranks are direct, and an exchange is a kernel. The host then does not wait for the verdict."""
    cliques: NDArray[np.int64] | None = None
    """For each rank, a number that it shares with those it is direct with. None if no kernel may use that."""


class Transfer(NamedTuple):
    """One chunk of a transpose."""

    transposition: Transposition
    axis: int
    indices: range
    dst: View
    src: View
    manner: Literal["exchange", "begin", "push"]
    scale: float
    order: Order = ()
    """That in which a box's elements travel."""
    packed: bool = False
    """`src` holds the boxes one after another, each dense in that order."""


class Finish(NamedTuple):
    """Waits for transfers that were begun, until only so many are left."""

    left: int


class Fence(NamedTuple):
    """A handshake of the direct ranks, before or after kernels reach into each other's workspaces."""


Step = Local | Transfer | Finish | Fence
