"""How contenders are timed: alternately, many calls back to back, on the slowest rank."""

from __future__ import annotations

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import shmem
from shmem import system

_FEWEST_SAMPLES = 3


@dataclass
class Contender:
    """One way to do a case's work: the call that is timed, how to poison its result, and how to check it."""

    call: Callable[[], object] | None
    """None on a rank that idles. A `functools.partial` where possible, so that no contender pays for a frame."""
    poison: Callable[[], object]
    count_wrong: Callable[[], int]
    device: shmem.Device | None = None
    """The one to wait for, if not the world's."""
    finish: Callable[[], object] | None = None
    """Completes a sample's calls, within its time."""
    close: Callable[[], object] | None = None
    keeps: object = None
    """What the call knows only by its address."""
    most_calls: int | None = None
    """That its data can stand. After so many, the clock stops and `poison` restores the data."""
    note: str = ""
    figures: dict[str, float] = field(default_factory=dict)
    calls_made: int = 0
    """Since the last poisoning."""
    calls: int = 0
    """In each sample. `measure` sets this, `wrong` and `samples`."""
    wrong: int = 0
    """Elements, on all ranks."""
    samples: list[float] = field(default_factory=list)
    """Seconds per call."""

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)


def sample(world: shmem.Team, contender: Contender, calls: int) -> float:
    """Return the seconds per call on the slowest rank."""
    most = contender.most_calls or calls
    return sum(_time_calls(world, contender, min(most, calls - done)) for done in range(0, calls, most)) / calls


def _time_calls(world: shmem.Team, contender: Contender, calls: int) -> float:
    """Poison, and return the seconds of `calls` calls back to back on the slowest rank.

    Ranks meet in MPI, since shmem's barrier is a kernel, and would share the GPU with a contender that runs alone.
    """
    call, finish, wait = contender.call, contender.finish, (contender.device or world.device).synchronize
    contender.poison()
    contender.calls_made = calls
    wait()
    world.comm.Barrier()
    start = time.perf_counter()
    if call:
        for _ in itertools.repeat(None, calls):
            call()
    if finish:
        finish()
    wait()
    return float(world.comm.allreduce(time.perf_counter() - start, system.MPI.MAX))


def _calibrate(world: shmem.Team, contender: Contender, seconds: float) -> tuple[int, float]:
    """Return how many calls fill a sample of `seconds`, and the seconds of each."""
    calls = 1
    while True:
        each = sample(world, contender, calls)
        if each * calls >= seconds / 4:  # once more, or a hiccup would leave all samples too short
            each = min(each, sample(world, contender, calls))
        if each * calls >= seconds / 4:
            return max(round(seconds / each), 1), each
        calls *= 4


def estimate(world: shmem.Team, contenders: Sequence[Contender], budget: float) -> list[float]:
    """Return each contender's seconds per call, from the best of a few alternating samples. Nothing is checked."""
    seconds = budget / len(contenders) / _FEWEST_SAMPLES
    calls, best = map(list, zip(*(_calibrate(world, contender, seconds) for contender in contenders), strict=True))
    for _ in range(_FEWEST_SAMPLES - 1):
        for i, contender in enumerate(contenders):
            best[i] = min(best[i], sample(world, contender, calls[i]))
    return best


def measure(
    world: shmem.Team,
    contenders: Sequence[Contender],
    budget: float,
    samples: int,
    advance: Callable[[], object] = lambda: None,
) -> None:
    """Time the contenders alternately, in about `budget` seconds. A slow one gets fewer samples.

    The result is checked after a first call, which also warms up, and after the last sample. `advance` is called
    outside the timed parts, `1 + samples` times for each contender.
    """
    share = budget / len(contenders)
    rounds = []
    for contender in contenders:
        sample(world, contender, 1)
        contender.wrong = world.comm.allreduce(contender.count_wrong())
        contender.calls, each = _calibrate(world, contender, share / samples)
        rounds.append(samples if contender.calls > 1 else min(samples, max(int(share / each), _FEWEST_SAMPLES)))
        advance()
    gc.disable()
    try:
        for round_number in range(samples):
            for contender, count in zip(contenders, rounds, strict=True):
                if round_number < count:
                    contender.samples.append(sample(world, contender, contender.calls))
                if round_number == count - 1:
                    contender.wrong = max(contender.wrong, world.comm.allreduce(contender.count_wrong()))
                advance()
    finally:
        gc.enable()
