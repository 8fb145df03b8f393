"""The migrate suite: particles of which 5% leave for the two adjacent ranks, and tokens that go anywhere and back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

import shmem
from shmem import Array, system
from shmem.bench import data
from shmem.bench.run import Entry, Run, Unavailable
from shmem.bench.timing import Contender

_GPU_PARTICLES, _HOST_PARTICLES = 4_000_000, 500_000
_LEAVING = 0.05
_GPU_TOKENS, _HOST_TOKENS = (8192, 4096), (2048, 1024)  # rows, and 2-byte values in each


def _destinations(run: Run, rank: int, count: int) -> Array:
    chance = data.noise(run.xp, (count,), "float32", rank) + 0.5
    steps = (chance < _LEAVING / 2).astype(np.int64) - (chance > 1 - _LEAVING / 2)
    return (rank + steps) % run.size


def _particles(run: Run, ids: Array) -> list[Array]:
    """Every number follows from the particle's id."""
    position = ids[:, None] + run.xp.arange(3) / 4
    return [position, -position, ids]


class _Sorted:
    """The peers' migration: all rows sorted by rank, and the counts."""

    def __init__(self, run: Run, ranks: Array) -> None:
        self._run, xp = run, run.xp
        keys = ranks.astype(np.min_scalar_type(run.size))  # the narrowest make for the fastest radix sort
        self._order = xp.argsort(keys, kind="stable")
        bounds = xp.searchsorted(keys.take(self._order), xp.arange(run.size + 1, dtype=keys.dtype))
        self._sent = np.diff(bounds.get() if run.on_gpu else bounds)
        self._received = np.empty_like(self._sent)
        run.comm.Alltoall(self._sent, self._received)

    def forward(self, *arrays: Array) -> list[Array]:
        return self._exchange([array.take(self._order, 0) for array in arrays], self._sent, self._received)

    def backward(self, *arrays: Array) -> list[Array]:
        results = [self._run.xp.empty((len(self._order), *array.shape[1:]), array.dtype) for array in arrays]
        for result, returned in zip(results, self._exchange(arrays, self._received, self._sent), strict=True):
            result[self._order] = returned
        return results

    def _exchange(self, arrays: Sequence[Array], sent: Array, received: Array) -> list[Array]:
        run, MPI = self._run, system.MPI
        results = [run.xp.empty((int(received.sum()), *array.shape[1:]), array.dtype) for array in arrays]
        if run.on_gpu:
            run.xp.cuda.get_current_stream().synchronize()
        for source, result in zip(arrays, results, strict=True):
            kind, width = MPI.Datatype.fromcode(source.dtype.char), int(np.prod(source.shape[1:]))
            out, back = (MPI.buffer.fromaddress(data.address(a), a.nbytes) for a in (source, result))
            run.comm.Alltoallv([out, sent * width, kind], [back, received * width, kind])
        return results


def _contender(
    run: Run, migrate: Callable[[], Sequence[Array]], expected: Sequence[Array], team: shmem.Team | None = None
) -> Contender:
    """Without a team it is a peer."""
    if team is None and not run.mpi_takes_arrays:
        raise Unavailable("this MPI is not GPU-aware")
    results: list[Array] = []

    def call() -> None:
        results[:] = migrate()

    def poison() -> None:  # since the next results may take the same memory
        for array in results:
            array.fill(-1)

    def count_wrong() -> int:
        return sum(data.count_wrong(run.xp, *pair) for pair in zip(results, expected, strict=True))

    return Contender(call, poison, count_wrong, team.device if team else None)


def _one_way(run: Run) -> None:
    xp, count = run.xp, run.options.particles or (_GPU_PARTICLES if run.on_gpu else _HOST_PARTICLES)
    ranks, arrays = _destinations(run, run.rank, count), _particles(run, run.rank * count + xp.arange(count))
    sources = sorted({(run.rank + step) % run.size for step in (-1, 0, 1)})
    arriving = [rank * count + xp.flatnonzero(_destinations(run, rank, count) == run.rank) for rank in sources]
    expected = _particles(run, xp.concatenate(arriving))

    def ours(team: shmem.Team) -> Contender:
        return _contender(run, functools.partial(team.migrate, ranks, *arrays), expected, team)

    def peer() -> Contender:
        return _contender(run, lambda: _Sorted(run, ranks).forward(*arrays), expected)

    row_bytes = sum(array.nbytes for array in arrays) // count
    entries = [*run.on_each_route(ours), Entry("argsort, Alltoallv for each array", peer, "mpi")]
    case = f"{count} particles a rank, of {row_bytes} B in 3 arrays, {_LEAVING:.0%} leaving"
    run.compare("migrate", case, int(count * _LEAVING) * row_bytes, entries)


def _round_trip(run: Run, *, repeated: bool) -> None:
    """A mixture of experts' dispatch and combine. Both ends are checked, since rows that never left come back too."""
    xp, (count, width) = run.xp, _GPU_TOKENS if run.on_gpu else _HOST_TOKENS
    count = min(count, run.options.particles or count)

    def experts(rank: int) -> Array:
        return np.random.default_rng(rank).integers(run.size, size=count)

    def tokens(ids: Array) -> Array:
        return ((xp.asarray(ids)[:, None] * 7 + xp.arange(width)) % 32749).astype(np.int16)

    ranks, own = xp.asarray(experts(run.rank)), tokens(run.rank * count + np.arange(count))
    arriving = np.flatnonzero(np.concatenate([experts(rank) == run.rank for rank in range(run.size)]))
    expected = [tokens(arriving), own]

    def contender(make: Callable[[], shmem.Migration | _Sorted], team: shmem.Team | None = None) -> Contender:
        migration = functools.cache(make) if repeated else make

        def there_and_back() -> list[Array]:
            trip = migration()
            arrived = trip.forward(own)
            return [*arrived, *trip.backward(*arrived)]

        return _contender(run, there_and_back, expected, team)

    ours = run.on_each_route(lambda team: contender(lambda: shmem.Migration(team, ranks), team))
    peer = Entry("take, Alltoallv twice, scatter", lambda: contender(lambda: _Sorted(run, ranks)), "mpi")
    case = f"{count} rows of {2 * width} B to any rank and back, {'the same trip' if repeated else 'a new trip'}"
    run.compare("migrate", case, 2 * own.nbytes * (run.size - 1) // run.size, [*ours, peer])


def suite(run: Run) -> None:
    _one_way(run)
    _round_trip(run, repeated=True)
    _round_trip(run, repeated=False)
