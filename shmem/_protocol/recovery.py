"""How the ranks of a team get back in step after an error, which may have reached them in different calls.

A rank that raises revokes the team: its exchanges fail from then on, and so do those that wait for it. Its next call
resumes. Nothing shows where the program has caught the error, so the ranks compare what they had called by then. A rank
that resumes with a kind of call that another has made further on may be about to repeat that very call. The ranks are
then lost. Only a barrier brings them together again, or a blocking call of a kind that all had made equally often.

A rank that is lost must learn so without waiting for ranks that may be in the program's own MPI calls. So every message
here is posted without waiting, and the counts also go straight to a halo's neighbours.
"""

from __future__ import annotations

import inspect
import math
import traceback
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmem._comm import mpi, standoffs
from shmem._comm.deadlines import Deadlines, awaited
from shmem._comm.world import Members
from shmem._protocol.signature import AMONG_NEIGHBOURS, BLOCKING, REQUEST, Op, fingerprint
from shmem._waiting import clock
from shmem._waiting.progress import Steps
from shmem.errors import MismatchError, agreed

Counts = NDArray[np.int64]
"""A rank's calls, those that raised included: all of them at `TOTAL`, and each kind at its number."""

TOTAL = 0
_FURTHEST = REQUEST  # no kind has this number. Its largest value gives the site of the rank that got furthest
_SITES = 1 << 31
_COUNTS_TAG = 4
_LATE_RANKS = 30.0  # seconds for ranks that have only queued the failed call to raise
_REUNITING = BLOCKING | {Op.SYNC, Op.CLOSE, Op.CLOSE_PLAN}


def call_site() -> int:
    """Stands for the lines through which the program has called shmem, alike on ranks that took the same way."""
    frames = traceback.walk_stack(inspect.currentframe())
    own = [(f.f_code.co_name, line) for f, line in frames if not f.f_globals.get("__name__", "").startswith("shmem.")]
    return fingerprint(own) % _SITES


class _Vote(NamedTuple):
    """What a rank says as it resumes. One `Iallreduce` finds the largest of each."""

    lost: int = 1
    kind: int = 0
    negative_kind: int = 0
    total: int = 0
    negative_total: int = 0
    too_far_behind: int = 0
    """One more failed barrier would not bring this rank level with the others."""
    needs_site: int = 0
    """The rank may have raised after its failed call had returned, and resumes with a call that does not block."""
    site: int = 0
    negative_site: int = 0
    left: int = 0

    @property
    def is_lost(self) -> bool:
        """Of the result. The counts do not show which calls such a late exception has skipped."""
        return bool(self.lost or (self.needs_site and self.site != -self.negative_site))

    @property
    def resumes(self) -> bool:
        """Of the result. Ranks that raised in the same call resume at the same place, whatever they call there."""
        return not self.is_lost and (self.total == -self.negative_total or self.kind == -self.negative_kind)

    @property
    def is_repeated(self) -> bool:
        """Of the result: some ranks have only now come to the barrier in which the others raised."""
        return not (self.is_lost or self.resumes or self.too_far_behind)


class Recovery:
    """One team's way from a rank's first error to the call at which all ranks go on. All ranks begin one, or none."""

    def __init__(self, group: Members, counts: Counts, neighbours: Sequence[int], site: int) -> None:
        self.has_waited = False
        """Whether a request has raised in its `wait`."""
        self._group, self._neighbours = group, neighbours
        self._own = counts.copy()
        """When this rank raised."""
        self._own[_FURTHEST] = counts[TOTAL] % _SITES * _SITES + site
        self._extremes = np.stack([self._own, -counts])
        self._most, self._negative_least = self._extremes
        """Over the ranks, once `_census` is complete."""
        self._census: mpi.MPI.Request | None = None
        self._heard: list[tuple[mpi.MPI.Request, Counts]] = []
        """Two messages from each neighbour: its counts as it raises, and again as it resumes."""
        self._ballot: mpi.MPI.Request | None = None
        self._votes = np.zeros(len(_Vote._fields), np.int64)
        self._reunion: tuple[mpi.MPI.Request, Counts] | None = None
        self._lost = self._has_resumed = False
        self._requests: list[mpi.MPI.Request] = []
        self._sent: list[Counts] = []

    def announce(self) -> None:
        """Tells the others how far this rank had got. Idempotent."""
        if self._census is not None:
            return
        comm = self._group.comm
        awaited[self] = self._requests, self
        for peer in [*self._neighbours] * 2:
            counts = np.zeros_like(self._own)
            self._heard.append((self._keep(comm.Irecv(counts, peer, _COUNTS_TAG)), counts))
        self._tell_neighbours(self._own.copy())
        self._census = self._keep(comm.Iallreduce(mpi.MPI.IN_PLACE, self._extremes, mpi.MPI.MAX))

    def resume(self, operation: str, kind: int, counts: Counts, site: int, *, connected: bool) -> Steps[None]:
        """Returns once all ranks may go on with this call, which `counts` includes. Raises if they may not.

        `connected` says that a failure spreads from neighbour to neighbour over the whole team.
        """
        deadlines, op = self._group.deadlines, kind % REQUEST
        self.announce()
        assert self._census is not None
        # Ranks that have yet to hear of the error may be waiting for this one in the program's own MPI call.
        patience = _LATE_RANKS if self._group.kernels_can_wait and op not in _REUNITING else math.inf
        if op in AMONG_NEIGHBOURS and not connected:
            patience = standoffs.GRACE
        while not self._lost:
            lost = yield from self._is_behind(operation, kind, site, patience)
            lost = lost or (op == Op.SYNC and self._repeats_barrier(counts, site))
            self._vote(_Vote() if lost else self._vote_for(kind, counts, site))
            if lost:
                break
            result = yield from self._result(deadlines, operation)
            if result.resumes:
                return (yield from self._finish(deadlines, operation))
            if result.is_repeated and self._own[TOTAL] < result.total:
                self._own = counts.copy()
                raise self._error(operation, "other ranks have met an error in this call")
            self._lost = not result.is_repeated
        if op in _REUNITING:
            yield from deadlines.until(operation, self._census.Test)
            if self._is_one_place(op, counts):
                request, votes = self._reunion = self._post_reunion(leaves=False)
                # The wait for a rank that has left ends with its notice.
                yield from deadlines.until(operation, lambda: request.Test() and not _Vote._make(votes).left)
                return (yield from self._finish(deadlines, operation))
        raise self._error(operation, "an earlier error has reached the ranks in different calls")

    def give_up(self) -> None:
        """Posts what the others still expect of this rank, which makes no more calls."""
        self.announce()
        if self._ballot is None:
            self._vote(_Vote())
        if self._reunion is None and not self._group.deadlines.broken:  # on a broken team the others may have resumed
            self._reunion = self._post_reunion(leaves=True)

    def wind_up(self, deadlines: Deadlines, operation: str) -> Steps[None]:
        """Completes all messages, so that the communicator can be freed. `deadlines` are those of an open team."""
        self.give_up()
        if (yield from self._result(deadlines, operation)).is_repeated:
            self._post_reunion(leaves=True)  # the first has counted as the repeated vote
        yield from self._finish(deadlines, operation)

    def _is_behind(self, operation: str, kind: int, site: int, patience: float) -> Steps[bool]:
        """Waits until all ranks have raised, or one is known to have made a call of this kind further on."""
        census, own, end = self._census, self._own, clock.now() + patience
        assert census is not None

        def is_ahead(counts: Counts) -> bool:
            # The site tells where earlier calls of this kind have paired with requests, or the reverse.
            has_made_it = counts[kind] > own[kind] or counts[_FURTHEST] % _SITES == site
            return kind not in (Op.SYNC, Op.CLOSE) and counts[TOTAL] > own[TOTAL] and has_made_it

        def has_news() -> bool:
            return any(is_ahead(counts) for request, counts in self._heard if request.Test()) or clock.now() > end

        yield from self._group.deadlines.until(operation, lambda: census.Test() or has_news())
        return is_ahead(self._most) if census.Test() else True

    def _vote_for(self, kind: int, counts: Counts, site: int) -> _Vote:
        total, behind = int(self._own[TOTAL]), int(self._most[TOTAL] - self._own[TOTAL])
        catches_up = behind == 1 and kind == Op.SYNC and self._has_failed_elsewhere(counts)
        is_late = self.has_waited or (self._group.kernels_can_wait and kind % REQUEST in AMONG_NEIGHBOURS)
        needs_site = is_late and kind not in _REUNITING
        return _Vote(0, kind, -kind, total, -total, behind > 0 and not catches_up, needs_site, site, -site)

    def _has_failed_elsewhere(self, counts: Counts) -> bool:
        """Whether another rank had come to this barrier, and raised in it."""
        return bool(self._most[TOTAL] > self._own[TOTAL] and counts[Op.SYNC] <= self._most[Op.SYNC])

    def _repeats_barrier(self, counts: Counts, site: int) -> bool:
        """Whether that barrier is known to be this one. By the counts alone, this could also be a handler's."""
        return self._has_failed_elsewhere(counts) and bool(self._most[_FURTHEST] % _SITES == site)

    def _is_one_place(self, op: int, counts: Counts) -> bool:
        """For lost ranks. If some have raised in a call of this kind, the others may have skipped that one, or not."""
        if op == Op.SYNC:
            return not self._has_failed_elsewhere(counts)
        return op == Op.CLOSE or bool(self._most[op] == -self._negative_least[op])

    def _post_reunion(self, *, leaves: bool) -> tuple[mpi.MPI.Request, Counts]:
        """The last vote of lost ranks. None goes on if one has left, so that all wind up the same recovery."""
        self._sent.append(votes := np.array(_Vote(left=leaves), np.int64))
        return self._keep(self._group.comm.Iallreduce(mpi.MPI.IN_PLACE, votes, mpi.MPI.MAX)), votes

    def _vote(self, vote: _Vote) -> None:
        self._lost, self._votes[:] = bool(vote.lost), vote
        self._ballot = self._keep(self._group.comm.Iallreduce(mpi.MPI.IN_PLACE, self._votes, mpi.MPI.MAX))
        if not self._has_resumed:  # a lost rank seems ahead to all, so that its neighbours stop waiting too
            self._has_resumed = True
            self._tell_neighbours(np.full_like(self._own, np.iinfo(np.int64).max) if vote.lost else self._own.copy())

    def _result(self, deadlines: Deadlines, operation: str) -> Steps[_Vote]:
        assert self._ballot is not None
        yield from deadlines.until(operation, self._ballot.Test)
        result = _Vote._make(self._votes.tolist())
        if result.is_repeated:
            self._ballot = None
        return result

    def _tell_neighbours(self, counts: Counts) -> None:
        self._sent.append(counts)
        for peer in self._neighbours:
            self._keep(self._group.comm.Isend(counts, peer, _COUNTS_TAG))

    def _keep(self, request: mpi.MPI.Request) -> mpi.MPI.Request:
        self._requests.append(request)
        return request

    def _finish(self, deadlines: Deadlines, operation: str) -> Steps[None]:
        yield from deadlines.until(operation, lambda: mpi.MPI.Request.Testall(self._requests))
        del awaited[self]

    def _error(self, operation: str, cause: str) -> MismatchError:
        return agreed(
            MismatchError(
                f"{self._group.deadlines.title(operation)}: {cause}, so the ranks may be in different steps. "
                "After catching an error, all must resume at one place, with barrier()."
            )
        )
