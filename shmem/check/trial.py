"""What a check is given: a world, data that any rank can work out, and a place for its findings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import shmem
from shmem import Array


class Skipped(Exception):
    """The check does not apply to this job. Every rank raises it."""


@dataclass(frozen=True)
class Limits:
    """How much the checks do, and how long they wait."""

    wait: float
    """Seconds that a wait for another rank may last."""
    rounds: int
    """The most rounds in each check of coherence."""
    folder: str | None
    """A folder that all ranks see, in which files are tried."""


def values(shape: tuple[int, ...], *origin: int) -> Array:
    """Return int64 values below 2**31 that depend on `origin`."""
    return np.random.default_rng([1, *origin]).integers(1 << 31, size=shape)


def field_of(shape: tuple[int, ...], dtype: Any, *origin: int) -> Array:
    """Return real or complex values of order 1 that depend on `origin`."""
    real, imaginary = values((2, *shape), *origin) / (1 << 30) - 1
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def labels(sender: Any, receiver: Any, count: int, step: Any = 0) -> Array:
    """Return blocks of `count` int64 that differ by sender, receiver, step and position. The arguments broadcast."""
    origin = (np.asarray(step, np.int64) * 1_000_003 + sender) * 1_000_003 + receiver
    return origin[..., None] * 1_000_003 + np.arange(count)


@dataclass
class Trial:
    """One check on one rank."""

    world: shmem.Team
    limits: Limits
    problems: list[str] = field(default_factory=list)
    note: str = ""
    """What the page says of a check that passes."""
    times: list[dict[str, Any]] = field(default_factory=list)

    def upload(self, array: Array) -> Array:
        """Return a local array of the backend with these values."""
        return self.world.device.xp.array(array)

    def poison(self, array: Array) -> Array:
        """Set every byte to 0xFF, which no check sends, and return the array."""
        self.world.device.memset(array, 0xFF)
        return array

    def target(self, shape: tuple[int, ...], dtype: Any = np.int64, *, symmetric: bool = True) -> Array:
        """Return a poisoned destination. Collective if it is symmetric."""
        world = self.world
        return self.poison(world.empty(shape, dtype, ragged=True) if symmetric else world.device.xp.empty(shape, dtype))

    def expect(self, what: str, found: Any, expected: Any, tolerance: float = 0) -> None:
        """Record a problem unless `found`, an array or a number, is within `tolerance` of `expected`."""
        found = self.world.device.to_host(found) if hasattr(found, "__dlpack__") else np.asarray(found)
        expected = np.asarray(expected)
        if found.shape != expected.shape:
            self.problems.append(f"{what}: the shape is {found.shape}, not {expected.shape}")
            return
        wrong = ~(abs(found - expected) <= tolerance) if tolerance else found != expected
        if wrong.any():
            first = tuple(map(int, np.argwhere(wrong)[0]))
            self.problems.append(
                f"{what}: {np.count_nonzero(wrong)} of {found.size} values are wrong; "
                f"at {list(first)} is {found[first]}, not {expected[first]}"
            )


Check = Callable[[Trial], None]
"""Collective. It goes on after wrong data, so that the ranks stay in step."""
