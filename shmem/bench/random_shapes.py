"""Random arrays like those that users transform. Nothing here knows which lengths suit shmem."""

from __future__ import annotations

import functools
import math
import random

from shmem.bench.options import DTYPES, Grid

_LONGEST = 1 << 16
_FAMILIES = {"powers of two": 0.25, "2, 3 and 5": 0.3, "7, 11 or 13": 0.35, "odd": 0.1}
"""The kinds of length, and their shares of the shapes."""
_EQUAL_SIDES = 0.4  # the share of squares and cubes
_GREATEST_ASPECT = {2: 32, 3: 16}
_NEAR = 1.1  # how far a user strays from the length that they want, as a factor
_TRIES = 100


@functools.cache
def _lengths(family: str) -> list[int]:
    def products(*primes: int) -> set[int]:
        found = {1}
        for prime in primes:
            found = {n * prime**power for n in found for power in range(17) if n * prime**power <= _LONGEST}
        return found

    lengths = {
        "powers of two": products(2),
        "2, 3 and 5": products(2, 3, 5) - products(2),
        "7, 11 or 13": products(2, 3, 5, 7, 11, 13) - products(2, 3, 5),
        "odd": products(3, 5, 7, 11, 13),
    }[family]
    return sorted(n for n in lengths if n > 1 and n % 2 == (family == "odd"))


def _length(rng: random.Random, family: str, wanted: float) -> int:
    """Choose a length near `wanted`. Round ones, with more factors of two, are likelier."""
    distances = {n: abs(math.log(n / wanted)) for n in _lengths(family)}
    reach = max(math.log(_NEAR), min(distances.values()))
    near = [n for n, distance in distances.items() if distance <= reach]
    return rng.choices(near, [math.sqrt(n & -n) for n in near])[0]


def _shape(rng: random.Random, ndim: int, family: str, points: float) -> tuple[int, ...]:
    if rng.random() < _EQUAL_SIDES:
        return (_length(rng, family, points ** (1 / ndim)),) * ndim
    aspect = 2 * (_GREATEST_ASPECT[ndim] / 2) ** rng.random()
    sides = [aspect, 1, rng.choice([1, 1, 1.5, 2])][:ndim]
    rng.shuffle(sides)
    unit = (points / math.prod(sides)) ** (1 / ndim)
    # One length is of the family. The others are too, or of a plainer one.
    plainer = list(_FAMILIES)[: list(_FAMILIES).index(family) + 1]
    families = [family, *(rng.choice([family, *plainer]) for _ in range(ndim - 1))]
    rng.shuffle(families)
    return tuple(_length(rng, own, unit * side) for own, side in zip(families, sides, strict=True))


def shapes(seed: int, count: int, fewest: int = 1 << 24) -> list[Grid]:
    """Return `count` arrays of `fewest` to eight times as many points. A greater count only adds to the list.

    Two and three axes take turns, and so do the dtypes.
    """
    rng = random.Random(seed)
    grids: list[Grid] = []
    while len(grids) < count:
        ndim, dtype = 2 + len(grids) % 2, DTYPES[len(grids) // 2 % len(DTYPES)]
        (family,) = rng.choices(list(_FAMILIES), list(_FAMILIES.values()))
        for _ in range(_TRIES):  # after which the family has no new shape left
            grid = Grid(_shape(rng, ndim, family, fewest * 8 ** rng.random()), dtype)
            if fewest <= math.prod(grid.shape) <= 8 * fewest and grid not in grids:
                grids.append(grid)
                break
    return grids
