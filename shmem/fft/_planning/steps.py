"""What a design starts from, and the steps that it yields."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmem.fft._local.generated.generator import Choices
from shmem.fft._planning.passes import Library, Local, Where
from shmem.fft._planning.problem import Form
from shmem.fft._planning.stages import Cut, Stage, blocks_of, largest, name_cut
from shmem.fft._planning.transposes import Transposition
from shmem.fft._planning.views import OUTPUT, Order, View, dense
from shmem.layout._blocks import extents


class Recipe(NamedTuple):
    """The choices that change a plan's speed and not its result."""

    grid: Cut
    chunks: int
    via: str | None = None
    """An MPI route for the transposes, in place of the team's routes."""
    landings: int = 1
    """With 2, a transpose lands beside the one before it, so that the stage between them can overlap it too."""
    kernels: Choices | None = None
    """None leaves all transforms to the FFT library."""
    smallest_message: int = 32 << 10
    """Over MPI, the chunks are made few enough for messages of so many bytes."""

    def __str__(self) -> str:
        chunks = f"{self.chunks} chunks" if self.chunks > 1 else "1 chunk"
        options = "2 landings" if self.landings == 2 else None, self.kernels
        return ", ".join([name_cut(self.grid), chunks, f"{self.via or 'team'} route", *map(str, filter(None, options))])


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


@dataclass(frozen=True)
class Task:
    """One kind of call on one rank: all that its design depends on."""

    stages: Sequence[Stage]
    batch: tuple[int, ...]
    in_place: bool
    """The input and the output begin at one address."""
    recipe: Recipe
    library: Library
    setting: Setting

    def batched(self, form: Form) -> Form:
        return Form((*self.batch, *form.shape), form.dtype)

    def own(self, cut: Cut, form: Form) -> Form:
        """This rank's block of an array, with the leading axes."""
        return self.batched(Form(extents(blocks_of(cut, form.shape).block_of(self.setting.rank)), form.dtype))

    @functools.cached_property
    def block_bytes(self) -> int:
        """The size of the largest block that any rank has in any stage."""
        return max(self.batched(largest(s.cut, form)).nbytes for s in self.stages for form in (s.before, s.after))

    @functools.cached_property
    def output(self) -> View:
        return dense(OUTPUT, 0, self.own(self.stages[-1].cut, self.stages[-1].after))

    @property
    def everything(self) -> Where:
        return (slice(None),) * len(self.output.shape)


class TransposeChunk(NamedTuple):
    """One chunk of a transpose."""

    transposition: Transposition
    axis: int
    indices: range
    dst: View
    src: View
    manner: Literal["exchange", "begin", "push"]
    """It is waited for at once, or by a later `Finish`, or stored into the peers with no handshake."""
    order: Order
    """The order of the axes in which a box's elements travel."""
    packed: bool
    """`src` holds the boxes one after another, each dense in that order."""


class Finish(NamedTuple):
    """Waits for chunks that were begun, until only so many are left."""

    left: int


class Fence(NamedTuple):
    """A handshake of the direct ranks, before or after kernels reach into each other's workspaces."""


PlannedStep = Local | TransposeChunk | Finish | Fence
