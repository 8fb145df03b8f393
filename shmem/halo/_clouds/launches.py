"""The passes over a rank's particles on a GPU: which kernel runs, and on what grid."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmem._device import kernels
from shmem._device.arrays import Array, Buffer
from shmem._device.backends import GpuBackend
from shmem._engine.call import Call
from shmem._waiting.progress import Steps
from shmem.halo._clouds.sweeps import Kind, Sweep, Sweeper

_DEPOSITED_ROWS, _INTERPOLATED_ROWS = 4096, 512 * 32  # by a block: as many as fill its table, and as it can sort
_RUNS = 4  # for each multiprocessor, unless they would be too long
_CHECKED_ROWS = 4  # by a thread
_SECTOR_BYTES = 32
_FEWEST_SLOTS = 1536  # which fit 64 KiB
_SPARE_SLOTS, _RECENT = 32, 256
_GOLDEN = (3 - 5**0.5) / 2


class Kernel(NamedTuple):
    text: str
    name: str
    threads: int
    shared_bytes: int = 0
    slots: int = 0
    """Of a deposit's table, without the spare ones."""


def _kernel(name: str, kind: Kind, threads: int, **macros: int) -> Kernel:
    dtypes = {"REAL": f"f{kind.real_bytes}", "POSITION": f"f{kind.position_bytes}", "INDEX": f"i{kind.index_bytes}"}
    types = {macro: kernels.c_type(np.dtype(name)) for macro, name in dtypes.items()}
    macros |= {"DIMS": kind.ndim, "ORDER": kind.order, "DERIVED": int(kind.derived), "THREADS": threads}
    return Kernel(kernels.source(f"halo/_clouds/{name}.hip", **types, **macros), f"{name}_clouds", threads)


def _is_light(kind: Kind) -> bool:
    """Whether a thread needs few registers."""
    return kind.order <= 2 and not kind.derived and kind.real_bytes == kind.index_bytes == 4


@functools.cache
def checking(kind: Kind) -> Kernel:
    return _kernel("check", kind, 512, ROWS=_CHECKED_ROWS)


@functools.cache
def depositing(kind: Kind, shared_bytes: int) -> Kernel:
    """Its blocks divide a multiprocessor's shared memory among their tables."""
    blocks, slot_bytes = 3 if _is_light(kind) else 2, _SECTOR_BYTES + kind.index_bytes
    spare_bytes = _SPARE_SLOTS * slot_bytes + 4 * _RECENT
    slots = max((shared_bytes // blocks - spare_bytes) // (slot_bytes * 512) * 512, _FEWEST_SLOTS)
    kernel = _kernel("deposit", kind, 512, SLOTS=slots, SPARE_SLOTS=_SPARE_SLOTS, RECENT=_RECENT, BLOCKS=blocks)
    return kernel._replace(shared_bytes=slots * slot_bytes + spare_bytes, slots=slots)


@functools.cache
def interpolating(kind: Kind, components: int, gradient: bool) -> Kernel:
    groups = (3, 2) if kind.order <= 2 and not (gradient or kind.derived) else ()
    group = next((group for group in groups if components % group == 0), 1)
    return _kernel("interpolate", kind, 1024 if _is_light(kind) else 512, GRADIENT=int(gradient), GROUP=group)


def _hash_multiplier(strides: Sequence[int], real_bytes: int, slots: int) -> int:
    """Adjacent sectors get adjacent slots, so that a flush stores whole cache lines and no two of a line collide.

    Planes that are longer than the table begin a golden section of it apart, where their parts overlap least.
    """
    plane = max(map(abs, strides)) * real_bytes / _SECTOR_BYTES
    turns = plane / slots
    return round(2**32 * (math.ceil(turns - _GOLDEN) + _GOLDEN) / plane) if turns > 2 else -(-(2**32) // slots)


class DeviceSweeper(Sweeper):
    """Making one takes its memory and loads its kernel, so that neither can fail after the verdict."""

    def __init__(self, sweep: Sweep, field: Buffer, x: Buffer, values: Buffer, work: str, call: Call) -> None:
        super().__init__(sweep, field, x, values)
        self._call, backend = call, call.backend
        assert isinstance(backend, GpuBackend)
        self._flag = Buffer(backend.pinned_temporary((1,), np.dtype("i4")))
        call.keep(self._flag)
        if work == "deposit":
            self._kernel = depositing(sweep.kind, kernels.most_shared_bytes(backend))
        else:
            self._kernel = interpolating(sweep.kind, sweep.components, work == "gradient")
        self._function, self._check = self._load(self._kernel), self._load(checking(sweep.kind._replace(derived=False)))

    def _load(self, kernel: Kernel) -> Any:
        return kernels.load(self._call.backend, kernel.text, kernel.name, kernel.shared_bytes)

    def _struct(self, rows: int) -> Array:
        packed = self._sweep.packed(rows)
        return np.frombuffer(packed, f"V{len(packed)}")

    def _runs(self, longest: int, blocks_per_run: int = 1) -> tuple[int, int]:
        """Their number, and the rows that a thread has in each. Long ones reuse most of what the caches hold."""
        threads, wanted = self._kernel.threads, _RUNS * self._call.backend.properties.multiprocessors
        turns = min(max(self._rows * blocks_per_run // (wanted * threads), 1), longest // threads)
        return -(-self._rows // (turns * threads)), turns

    def _finds_misfit(self, launch: Callable[[np.uint64], None]) -> Steps[bool]:
        """For kernels that are given the address of a flag."""
        call, self._flag.array[0] = self._call, 0
        with call.backend.current(), call.stream:
            launch(np.uint64(self._flag.address))
        yield from call.state.settle(call.stream)
        return bool(self._flag.array[0])

    def _has_misfit(self, rows: int) -> Steps[bool]:
        """Among the first so many."""
        threads, arguments = checking(self._sweep.kind).threads, (self._struct(rows), np.uint64(self._x.address))
        blocks = -(-rows // (threads * _CHECKED_ROWS))
        return self._finds_misfit(lambda misfit: self._check((blocks,), (threads,), (*arguments, misfit)))

    def _first_misfit(self) -> Steps[int]:
        """By bisection, since not every GPU has an atomic minimum in host memory."""
        fitting, failing = 0, self._rows
        while failing - fitting > 1:
            middle = (fitting + failing) // 2
            fitting, failing = (fitting, middle) if (yield from self._has_misfit(middle)) else (middle, failing)
        return fitting

    def check(self) -> Steps[int | None]:
        return (yield from self._first_misfit()) if (yield from self._has_misfit(self._rows)) else None

    def _launch(self, blocks: int, *further: np.generic) -> None:
        kernel, struct = self._kernel, self._struct(self._rows)
        for field, values in self._addresses():
            arguments = struct, *map(np.uint64, (field, self._x.address, values)), *further
            self._function((blocks,), (kernel.threads,), arguments, shared_mem=kernel.shared_bytes)

    def deposit(self) -> None:
        sweep = self._sweep
        runs, turns = self._runs(_DEPOSITED_ROWS, sweep.components)
        multiplier = _hash_multiplier(sweep.strides, sweep.kind.real_bytes, self._kernel.slots)
        self._launch(runs * sweep.components, np.int32(turns), np.uint32(multiplier))

    def interpolate(self) -> Steps[int | None]:
        runs, turns = self._runs(_INTERPOLATED_ROWS)
        has_misfit = yield from self._finds_misfit(functools.partial(self._launch, runs, np.int32(turns)))
        return (yield from self._first_misfit()) if has_misfit else None
