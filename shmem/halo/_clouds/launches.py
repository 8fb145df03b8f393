"""The sweeps on a GPU: which kernel runs, and on what grid."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shmem._device import kernels
from shmem._device.arrays import span
from shmem._waiting.progress import Steps
from shmem.halo._clouds.sweeps import Sweeps

_NARROW = 1 << 29  # cells and offsets below this take 32-bit arithmetic
_MANY_ROWS = 1 << 19  # for so many, a kernel is compiled for the arrays' strides
_SHORT_STRIDE = 64  # a longer one of the positions or values may be their number, which changes in every step
_RUN_ROWS = 512 * 32  # as in threads.h
_CHECKED_ROWS = 4  # by a thread
_SECTOR_BYTES = 32
_SLOTS, _FEWER_SLOTS = 2048, 1536  # three blocks share an H100's multiprocessor; one fits 64 KiB
_HELD_ROWS = 4096  # in a table, before it is flushed
_GOLDEN = (3 - 5**0.5) / 2
TUNE: dict[str, Any] = {}


class Kernel(NamedTuple):
    text: str
    name: str
    threads: int
    shared_bytes: int = 0


class Kind(NamedTuple):
    """All that the text of a kernel depends on."""

    real_bytes: int
    position_bytes: int
    index_bytes: int
    ndim: int
    order: int
    known: str = ""

    def _kernel(self, name: str, threads: int, shared_bytes: int = 0, **macros: int) -> Kernel:
        floats, index = {4: "float", 8: "double"}, kernels.integer(np.dtype(f"i{self.index_bytes}"))
        types = {"REAL": floats[self.real_bytes], "POSITION": floats[self.position_bytes], "INDEX": index}
        common = {"DIMS": self.ndim, "ORDER": self.order, "THREADS": threads, "KNOWN": self.known}
        common |= {k: TUNE.get(k, v) for k, v in dict(SORTS=1, PROBES=2, MIRRORS=1, SCATTERS=1).items()}
        text = kernels.source(f"halo/_clouds/{name}.hip", **types, **common, **macros)
        return Kernel(text, f"{name}_clouds", threads, shared_bytes)

    @property
    def _is_light(self) -> bool:
        """Whether a thread needs few registers."""
        return self.order <= 2 and self.real_bytes == self.index_bytes == 4

    def check(self) -> Kernel:
        return self._kernel("check", 512, ROWS=TUNE.get("rows", _CHECKED_ROWS))

    def deposit(self, slots: int) -> Kernel:
        shared_bytes = slots * (_SECTOR_BYTES + self.index_bytes)
        return self._kernel("deposit", TUNE.get("dthreads", 512), shared_bytes, SLOTS=slots, BLOCKS=TUNE.get("dblocks", 3 if self._is_light else 2))

    def interpolate(self, components: int, *, gradient: bool) -> Kernel:
        groups = (3, 2) if self.order <= 2 and not gradient else ()
        group = TUNE.get("group", next((group for group in groups if components % group == 0), 1))
        threads = TUNE.get("ithreads", 1024 if self._is_light else 512)
        return self._kernel("interpolate", threads, GRADIENT=int(gradient), GROUP=group, BLOCKS=TUNE.get("iblocks", 1))


def hash_multiplier(strides: Sequence[int], sector: int, slots: int) -> int:
    """Adjacent sectors get adjacent slots, so that a flush stores whole cache lines and no two of a line collide.

    Planes that are longer than the table begin a golden section of it apart, where their parts overlap least.
    """
    plane = max(map(abs, strides)) / sector
    turns = plane / slots
    return round(2**32 * (math.ceil(turns - _GOLDEN) + _GOLDEN) / plane) if turns > 2 else -(-(2**32) // slots)


class DeviceSweeps(Sweeps):
    @functools.cached_property
    def _kind(self) -> Kind:
        numbers, known = self._numbers, []
        if numbers["rows"] >= TUNE.get("many", _MANY_ROWS):
            names = [name for name in numbers if name.startswith("field") or abs(numbers[name]) <= _SHORT_STRIDE]
            known = [f"sweep.{name} = {numbers[name]}" for name in names if name != "rows"]
            for i, (reach, stride) in enumerate(zip(self._reaches, self._strides, strict=True)):
                known += [f"sweep.axes[{i}].stride = {stride}", f"sweep.axes[{i}].period = {reach.period}"]
        lengths = [reach.stop - reach.start for reach in self._reaches]
        largest = max(span(lengths, self._strides, 1)[1], *(abs(cell) for reach in self._reaches for cell in reach))
        sizes = self._real.itemsize, self._x.dtype.itemsize, 4 if largest < _NARROW else 8
        return Kind(*sizes, len(self._reaches), self._order, ", ".join(known))

    def _load(self, kernel: Kernel) -> Any:
        return kernels.load(self._call.backend, kernel.text, kernel.name, kernel.shared_bytes)

    def _turns(self, kernel: Kernel, copies: int = 1) -> tuple[int, int]:
        """The rows of a thread, and the number of runs. Long runs reuse most, but each multiprocessor needs several."""
        rows, wanted = self._numbers["rows"], 8 * self._call.backend.properties.multiprocessors
        turns = min(max(rows * copies // (wanted * kernel.threads), 1), TUNE.get("run", _RUN_ROWS) // kernel.threads)
        return turns, -(-rows // (turns * kernel.threads))

    def prepare(self, *, deposits: bool) -> None:
        backend, kind = self._call.backend, self._kind
        with backend.current(), self._call.stream:
            self._report = backend.xp.zeros(1, np.uint64)
        self._call.keep(self._report)
        if deposits:
            self._slots = TUNE.get("slots", _SLOTS if kernels.most_shared_bytes(backend) >= 96 << 10 else _FEWER_SLOTS)
            self._kernel = kind.deposit(self._slots)
        else:
            self._kernel = kind.interpolate(self._numbers["components"], gradient=self._gradient)
        self._function = self._load(self._kernel)

    def _misfit(self) -> Steps[int | None]:
        call = self._call
        yield from call.state.settle(call.stream)  # CuPy's own wait would neither poll MPI nor let Ctrl-C through
        with call.backend.current(), call.stream:
            report = int(self._report.get()[0])
        return self._numbers["rows"] - report if report else None

    def check(self) -> Steps[int | None]:
        kernel = self._kind.check()
        function, blocks = self._load(kernel), -(-self._numbers["rows"] // (kernel.threads * TUNE.get("rows", _CHECKED_ROWS)))
        with self._call.backend.current(), self._call.stream:
            function((blocks,), (kernel.threads,), (self._sweep, np.uint64(self._x.address), self._report))
        return self._misfit()

    def deposit(self) -> None:
        kernel, components = self._kernel, self._numbers["components"]
        turns, runs = self._turns(kernel, components)
        multiplier = hash_multiplier(self._strides, _SECTOR_BYTES // self._real.itemsize, self._slots)
        numbers = np.int32(turns), np.int32(TUNE.get("held", _HELD_ROWS) // kernel.threads), np.uint32(multiplier)
        for field, weights in self._addresses():
            arguments = self._sweep, *map(np.uint64, (field, self._x.address, weights)), *numbers
            self._function((runs * components,), (kernel.threads,), arguments, shared_mem=kernel.shared_bytes)

    def interpolate(self) -> Steps[int | None]:
        turns, runs = self._turns(self._kernel)
        with self._call.backend.current(), self._call.stream:
            for field, values in self._addresses():
                arguments = self._sweep, *map(np.uint64, (field, self._x.address, values)), np.int32(turns)
                self._function((runs,), (self._kernel.threads,), (*arguments, self._report))
        return self._misfit()
