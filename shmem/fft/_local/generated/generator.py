"""Which transforms get a generated kernel, and the device memory and modules that those share."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shmem._device.arrays import Buffer
from shmem.fft._local.generated import kernels, source
from shmem.fft._local.generated.kernels import Kernel
from shmem.fft._local.generated.launches import GeneratedPass
from shmem.fft._local.generated.lines import Target, lines_of
from shmem.fft._local.runtime import Runtime
from shmem.fft._planning.problem import Transform, Wired


class Choices(NamedTuple):
    """The same on all ranks."""

    target: Target
    library_axes: tuple[int, ...] = ()
    """Negative. These are left to the FFT library."""

    def __str__(self) -> str:
        text = "generated kernels" + f" of up to {self.target.values} values a thread" * bool(self.target.values)
        text += {None: "", True: ", with rings", False: ", without rings"}[self.target.rings]
        return text + f", except for axes {self.library_axes}" * bool(self.library_axes)


class Generator:
    """Makes generated passes, and holds what they share. `PEER_TABLE` begins with the rank `first_peer`."""

    def __init__(self, runtime: Runtime, norm: str, choices: Choices, first_peer: int) -> None:
        self._runtime, self._norm, self._library_axes = runtime, norm, choices.library_axes
        self.target, self.first_peer, self.upload = choices.target, first_peer, runtime.upload
        self._loaded: dict[Kernel, tuple[Any, Buffer]] = {}
        self._slots: list[Buffer] = []

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._slots)

    def take(
        self, transforms: Sequence[Transform], dtype: np.dtype[Any], wired: Wired, block_bytes: float
    ) -> GeneratedPass | None:
        """A pass for the first of these transforms, or the first two. `wired` is about the ends of all."""
        lines = lines_of(transforms, dtype, self._norm, wired)[:2]
        lines = list(itertools.takewhile(lambda line: line.transform.axis not in self._library_axes, lines))
        wants_ring = self.target.rings or block_bytes > self.target.cache_bytes  # or it stays in the cache anyway
        choice = kernels.for_plane(*lines, self.target) if lines[1:] and wants_ring else None
        choice = choice or (kernels.for_axis(lines[0], self.target) if lines else None)
        return choice and GeneratedPass(self, kernels.with_fewest_conflicts(choice.kernel, self.target), choice.pace)

    def loaded(self, kernel: Kernel) -> tuple[Any, Buffer]:
        """The kernel on the device, and its constants."""
        if kernel not in self._loaded:
            text, constants = _generate(kernel)
            function = self._runtime.load(text, source.ENTRY, kernel.shared_bytes)
            self._loaded[kernel] = function, self.upload(constants)
        return self._loaded[kernel]

    def slots(self, nbytes: int) -> Buffer:
        """Launches run one after another, so they can share this memory.

        What is outgrown stays with its users. So sizes at least double, which bounds their sum.
        """
        if (largest := self._slots[-1].nbytes if self._slots else 0) < nbytes:
            self._slots.append(self._runtime.allocate(max(nbytes, 2 * largest)))
        return self._slots[-1]


_generate = functools.lru_cache(maxsize=32)(source.generate)
