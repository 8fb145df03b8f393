"""An estimate of a kernel's time, by which tiles and rings are chosen.

A kernel is bound by its bytes, by its instructions, or by how long a block takes while few others cover for it. The
estimate is the Euclidean norm of the three. Its unit is the time to copy one complex number. The device's registers,
shared memory and cache are in `Target`; the weights here were fitted to the times of 2,000 kernels on an H100.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shmem.fft._local.generated.lines import Line, Target
from shmem.fft._local.generated.tiling import LINE_BYTES, Tiling

# The work of a thread for each value that it holds
_PRIME_WORK = {2: 0.62, 3: 1.26, 5: 1.9, 7: 2.44, 11: 3.44, 13: 3.93}
_EXCHANGE_WORK, _IN_HALVES = 4.0, 1.4
_MAPPING_WORK = {"kPlain": 0, "kBetween": 0, "kHermitian": 8, "kHalf": 11, "kTable": 16}
_WORK_PER_COPY = 100  # that a multiprocessor does meanwhile
_CROWDED_WORK = 0.44  # more, if the values took all registers
_FEW_BLOCKS = 2.0  # resident, at which half of their work is not hidden behind memory

# The time for which a block waits, as a number of bytes that could be copied meanwhile
_STAGE_WAIT, _TICKET_WAIT, _WORK_WAIT = 2_000, 21_600, 43

# Bytes cost more
_STRIDED = 0.11  # in pieces of one cache line, and half as much in longer ones
_SHORT_ROW = 0.17  # for each further access that a cache line takes
_IN_RING = 0.31  # than none, if they pass through the cache
_CACHED_SHARE = 0.36  # of the cache, beyond which a ring begins to miss it

# Beside its values, a thread needs registers for each phase. It is faster with some more, and more for many values.
_LEAST_REGISTERS, _SPILLED = 16, 1.5
_MORE_REGISTERS, _MORE_PER_HELD, _TIGHT = 16, 0.25, 0.25
_RING_PER_HELD = 0.001  # a ring's waits are best covered by many light threads
_AMD_REGISTERS = 48


class Load(NamedTuple):
    """What a phase asks of a multiprocessor. The members are arrays, with one number for each choice of tile."""

    traffic: Any
    """The share by which its bytes cost more than a copy's."""
    work: Any
    """Of one thread."""
    waits: Any
    """Of a block, but for its work."""
    tiles: Any
    threads: Any
    shared_bytes: Any
    held: Any
    """The registers that a thread's values take."""


@functools.cache
def _prime_work(radix: int) -> float:
    return next((work + _prime_work(radix // p) for p, work in _PRIME_WORK.items() if radix % p == 0), 0.0)


@functools.lru_cache(maxsize=1024)
def _stage_work(radices: tuple[int, ...], threads: int) -> tuple[float, int, int]:
    """A thread's work in butterflies, the values that it exchanges, and the most that it holds."""
    held = [math.ceil(math.prod(radices) / radix / threads) * radix for radix in radices]
    return sum(count * _prime_work(radix) for count, radix in zip(held, radices, strict=True)), sum(held[1:]), max(held)


def load_of(line: Line, tiles: Sequence[Tiling], count: int, target: Target) -> Load:
    """That of so many lines, for each of the tiles."""
    itemsize = line.itemsize
    rows = [
        (*_stage_work(t.radices, t.threads), len(t.radices), t.threads, t.lines, t.in_halves, t.shared_bytes(itemsize))
        for t in tiles
    ]
    work, exchanged, held, stages, threads, lines, in_halves, shared_bytes = np.array(rows).T
    work += exchanged * _EXCHANGE_WORK * np.where(in_halves, _IN_HALVES, 1)
    work += sum(map(_MAPPING_WORK.__getitem__, line.mappings)) * line.length / threads
    if line.across:
        traffic = _STRIDED / (1 + (lines > line.width))
    else:
        traffic = _SHORT_ROW * np.maximum(LINE_BYTES / (threads * itemsize) - 1, 0)
    block = -(-threads * lines // target.wavefront) * target.wavefront
    return Load(traffic, work, _STAGE_WAIT * stages, -(-count // lines), block, shared_bytes, held * itemsize // 4)


def time_of(phases: Sequence[Load], resident: Any, moved: float, cached: float, itemsize: int, target: Target) -> Any:
    """With so many blocks on a multiprocessor. It is infinite if they do not fit.

    `moved` counts the complex numbers that are read from memory and written to it, and `cached` those that pass from
    one phase to the next. Several phases share their blocks' size and registers.
    """
    held = functools.reduce(np.maximum, (phase.held for phase in phases))
    registers = functools.reduce(np.minimum, (np.maximum(target.registers_for(p.threads, resident), 1) for p in phases))
    fits = functools.reduce(np.logical_and, (target.holds(p.threads, p.shared_bytes, resident) for p in phases))
    if target.vendor == "cuda":
        spilled = np.maximum(held + _LEAST_REGISTERS * len(phases) - registers, 0) * _SPILLED
        wanted = held * (1 + _MORE_PER_HELD) + _MORE_REGISTERS + 8 * len(phases)
        slowing = (spilled + np.maximum(wanted - registers, 0) * _TIGHT * len(phases)) / held
        slowing, fits = slowing + _RING_PER_HELD * held * (len(phases) - 1), fits & (held < registers - 4)
    else:  # its compiler takes what it needs, and a routed line also holds an address for each value
        slowing, fits = 0, fits & (held * (1 + 8 / itemsize) + _AMD_REGISTERS <= registers)

    crowding, ticket = 1 + _CROWDED_WORK * held / registers, _TICKET_WAIT * (len(phases) > 1)
    memory = moved / 2 * (1 + sum(phase.traffic for phase in phases) / len(phases)) + cached * _IN_RING
    work = sum(phase.work * phase.threads * phase.tiles for phase in phases) * crowding / _WORK_PER_COPY
    waits = sum((p.waits + ticket + _WORK_WAIT * p.work * crowding) * p.tiles for p in phases) / itemsize
    time = np.sqrt(memory**2 + (work * (1 + _FEW_BLOCKS / resident)) ** 2 + (waits / resident) ** 2)
    return np.where(fits, time * (1 + slowing), np.inf)


def lag_of(resident: int, tiles: Sequence[int], slice_bytes: int, target: Target) -> tuple[int, float]:
    """How many slices each phase of a ring runs behind the one before it, and the factor by which that slows it.

    It should lag by the slices that run at once, but the ring must stay in the cache. The lag is 0 if it cannot.
    """
    share = len(tiles) * slice_bytes / target.cache_bytes
    wanted = math.ceil(target.multiprocessors * resident / sum(tiles) + 0.5)
    lag = min(max(wanted, int(0.25 / share)), max(int(0.5 / share), int(share <= 1)))
    if not lag:
        return 0, math.inf
    return lag, math.sqrt(max(wanted / lag, 1)) * (1 + 0.75 * max(lag * share - _CACHED_SHARE, 0))
