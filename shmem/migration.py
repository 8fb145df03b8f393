"""A trip of rows between ranks that can be repeated and reversed."""

from __future__ import annotations

from typing import Any

from shmem._device.arrays import Array
from shmem._device.handles import Handle
from shmem._engine import entry
from shmem._engine.entry import Call
from shmem._protocol.signature import Op
from shmem._waiting.progress import Steps
from shmem.errors import ClosedError
from shmem.particles import _operations
from shmem.particles._trip import Trip
from shmem.team import Team, _state_of


class Migration(Handle):
    """Sends row i of any arrays to `ranks[i]`, and brings rows back. Making one and its two calls are collective.

    It takes particles to their owners and their forces home, or tokens to their experts and the answers back. Making
    it counts and sorts the rows, and the host waits for that. Its calls only move them. It holds up to 16 bytes
    for each row that leaves, until it is closed or dropped, and is a context manager.

    Parameters
    ----------
    team : Team
    ranks : array or sequence of int
        One for each row. Ranks may have different numbers of rows, or none. It may be overwritten afterwards.
    stream : Stream, optional
        `ranks` is read on it. By default the current stream. The calls may use any other.

    Attributes
    ----------
    team : Team
    count : int
        The number of rows that arrive on this rank, with those that stay here.

    Raises
    ------
    TypeError, ValueError
        On the rank whose argument is bad, as when it names a rank outside the team.
    MismatchError
        On the other ranks then. The team stays usable.
    OutOfMemoryError
        On every rank, if one has no room to sort its rows.

    Examples
    --------
    >>> ranks = np.arange(2 * world.size) % world.size  # two rows for every rank
    >>> with shmem.Migration(world, ranks) as migration:
    ...     (arrived,) = migration.forward(np.ones((len(ranks), 3)))
    ...     (answers,) = migration.backward(world.rank * arrived[:, 0])
    >>> migration.count == 2 * world.size, answers.tolist() == ranks.tolist()
    (True, True)
    """

    def __init__(self, team: Team, ranks: Array, stream: Any = None) -> None:
        state = self._state = _state_of(team)
        trip = entry.run(state, Op.MAKE_MIGRATION, stream, lambda call: _operations.make_trip(call, ranks))
        state.migrations += 1
        self.team, self.count = team, trip.count
        self._trip: Trip | None = trip
        self._number, self._size, self._owner = state.migrations, trip.departures.size, state.new_owner(self)
        state.dependents.add(self)

    def __repr__(self) -> str:
        return f"Migration(number {self._number} of its team, {self._size} rows start here and {self.count} arrive)"

    def forward(self, *arrays: Array, stream: Any = None) -> tuple[Array, ...]:
        """Send the rows, as `team.migrate(ranks, *arrays)` would. Collective, and on a GPU ordered on the stream.

        Where `team.kernels_can_wait` it only queues work, so another rank's fault is raised by a later call.

        Parameters
        ----------
        *arrays : array
            Each with `len(ranks)` rows, and any strides. They may differ from each other, and from call to call, in
            dtype and trailing shape, which must be the same on every rank. They are left as they are.
        stream : Stream, optional
            By default the current one.

        Returns
        -------
        tuple of array
            A new `xp` array of `count` rows for each of `arrays`: by source rank, and then in their old order.

        Raises
        ------
        TypeError, ValueError
            On the rank whose argument is bad, as when it has another number of rows.
        MismatchError
            On the other ranks then, and on all if they differ in their arrays, their direction or their migration.
        OutOfMemoryError
            On every rank, if one has no room for its rows.
        ClosedError
            If the migration or its team has been closed.

        Examples
        --------
        >>> migration = shmem.Migration(world, range(world.size))
        >>> x, ids = migration.forward(np.ones((world.size, 3)), np.full(world.size, world.rank))
        >>> x.shape == (world.size, 3), ids.tolist() == list(range(world.size))
        (True, True)
        """
        return entry.run(self._state, Op.MIGRATE_FORWARD, stream, lambda call: self._prepare(call, arrays))

    def backward(self, *arrays: Array, stream: Any = None) -> tuple[Array, ...]:
        """Return rows to where they came from. Collective, and the inverse of `forward`, which also lists the errors.

        Parameters
        ----------
        *arrays : array
            Each with `count` rows, in the order of arrival. Otherwise as for `forward`, which need not come first.
        stream : Stream, optional
            By default the current one.

        Returns
        -------
        tuple of array
            A new `xp` array of `len(ranks)` rows for each of `arrays`. Its row i comes from `ranks[i]`.

        Examples
        --------
        >>> migration = shmem.Migration(world, [0, world.size - 1, 0])
        >>> (owners,) = migration.backward(np.full(migration.count, world.rank))
        >>> owners.tolist() == [0, world.size - 1, 0]
        True
        """
        return entry.run(self._state, Op.MIGRATE_BACKWARD, stream, lambda call: self._prepare(call, arrays))

    def _prepare(self, call: Call, arrays: tuple[object, ...]) -> Steps[tuple[Array, ...]]:
        if self._trip is None:
            raise ClosedError("the migration has been closed")
        return _operations.travel(call, self._trip, self._number, self._owner, arrays)

    def close(self) -> None:
        """Release the migration. It waits for no other rank, queued calls finish, and closing twice is harmless."""
        self._trip = None
        self._state.cache.forget(self._owner)

    _discard = close

    def __enter__(self) -> Migration:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
