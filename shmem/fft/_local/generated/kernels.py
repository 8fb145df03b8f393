"""The kernel for one or two transforms: its phases and their tiles. Pure arithmetic, so it needs no GPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from shmem.fft._local.generated import tiling
from shmem.fft._local.generated.lines import Line, Target
from shmem.fft._local.generated.tiling import Tiling
from shmem.fft._planning.problem import Transform, complex_dtype

Kind = Literal["one_axis", "two_axes", "split"]
"""The templates in kernels.h."""


class Kernel(NamedTuple):
    kind: Kind
    lines: tuple[Line, ...]
    tilings: tuple[Tiling, ...]
    vendor: str
    resident: int
    """The blocks that a multiprocessor should hold."""
    pieces: tuple[int, int] = (0, 0)
    """Into how many its source's and its result's lines are cut, if they are routed."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return complex_dtype(self.lines[0].dtype)

    @property
    def threads(self) -> int:
        return max(tile.threads * tile.lines for tile in self.tilings)

    @property
    def shared_bytes(self) -> int:
        return max(tile.shared_bytes(self.dtype.itemsize) for tile in self.tilings)

    @property
    def transforms(self) -> tuple[Transform, ...]:
        return tuple(dict.fromkeys(line.transform for line in self.lines))

    def tiles(self, width: int) -> list[int]:
        """For each phase of a split axis, those in a slice of so many lines."""
        pairs = zip(self.lines, self.tilings, strict=True)
        tiles = [-(-width * (line.whole // line.length) // tile.lines) for line, tile in pairs]
        return tiles + tiles[1:] * self.lines[1].combines

    def __str__(self) -> str:
        names = (f"{'i' * t.inverse}{t.kind} of {t.length}" for t in self.transforms)
        return f"{' and '.join(names)} in {self.lines[0].dtype}"


def usual_values(vendor: str, dtype: np.dtype[Any]) -> int:
    """As many as fill 64 registers. AMD's shared memory holds fewer tiles, so each needs more threads."""
    return (256 if vendor == "cuda" else 128) // complex_dtype(dtype).itemsize


def kernel_of(kind: Kind, lines: Sequence[Line], tilings: Sequence[Tiling], target: Target) -> Kernel:
    kernel = Kernel(kind, tuple(lines), tuple(tilings), target.vendor, 0)
    registers = tiling.registers(max(each.values for each in tilings), kernel.dtype.itemsize)
    return kernel._replace(
        resident=tiling.resident_blocks(kernel.threads, registers, kernel.shared_bytes, target.shared_bytes)
    )


@functools.lru_cache(maxsize=256)
def design(kind: Kind, lines: tuple[Line, ...], target: Target) -> Kernel | None:
    """None if the generator has no kernel for these transforms."""
    if not all(line.is_supported for line in lines):
        return None
    values = target.values or usual_values(target.vendor, lines[0].dtype)
    if kind == "split":
        n = lines[0].whole
        first = min((d for d in range(2, n) if n % d == 0 and d * d >= n), default=0)
        if not first:
            return None
        lines = lines[0].split(first)

    def choose(line: Line, threads: int = 0) -> Tiling | None:
        own = min(values, line.length // 2) if line.turns else values
        found = tiling.choose(
            line.length,
            line.itemsize,
            own,
            target.shared_bytes,
            across=line.across,
            can_halve=not line.combines,
            threads=threads,
        )
        return found and found._replace(turns=line.turns)

    leader = max(lines, key=lambda line: line.across)
    if (first_tile := choose(leader)) is None:
        return None
    threads = first_tile.threads * first_tile.lines
    tilings = tuple(filter(None, (first_tile if line is leader else choose(line, threads) for line in lines)))
    return kernel_of(kind, lines, tilings, target) if len(tilings) == len(lines) else None
