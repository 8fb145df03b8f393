"""The resources of a team, from its making to the three ways in which it ends.

`close` is collective. `abandon` is local and waits for nobody. A team that every rank has abandoned
or dropped is retired during a later collective of a wider team.
"""

from __future__ import annotations

import collections
import sys
import weakref
from collections.abc import Iterator, Sequence

from shmem._comm import mpi, standoffs
from shmem._comm.deadlines import kept
from shmem._comm.group import Group
from shmem._comm.notices import News
from shmem._engine import entry
from shmem._engine.entry import Call
from shmem._engine.state import TeamState
from shmem._heap import windows
from shmem._heap.allocator import Heap
from shmem._lifecycle import exit_status
from shmem._protocol.signature import Op
from shmem._routes.kernel import KernelRoute
from shmem._waiting import progress
from shmem._waiting.progress import Steps
from shmem.device import Device
from shmem.errors import Error, MismatchError, UnsupportedError, WaitTimeoutError, agreed, is_agreed

MAX_TEAMS = 500
"""The live teams in one process. Each has two communicators, and usually a window or two if it has distant peers."""

_MPICH_CONTEXTS = 2030  # of its 2,048 for communicators and windows together; the rest let a refusal be agreed

_Key = tuple[int, str, int]
_MARK = "_shmem_mark"

worlds: list[TeamResources] = []
"""The worlds that are open, or were abandoned and still hold resources."""


class TeamResources:
    """A team and what it owns. The public `Team` is only a handle to it, and may be dropped."""

    def __init__(
        self, state: TeamState, device: Device, user_comm: mpi.MPI.Intracomm, parent: TeamResources | None
    ) -> None:
        self.state, self.device, self.parent = state, device, parent
        self.heap = Heap(state)
        self.children: list[TeamResources] = []
        self.half_released = False
        """Its release has begun. If that stops half-way, nobody knows which ranks still have it."""
        self._earlier_errors = _mark_handled_errors()
        self._user_comm = user_comm
        self._holders: list[weakref.ref[object]] = []
        self._lent_comm: weakref.ref[mpi.MPI.Intracomm] | None = None
        (parent.children if parent else worlds).append(self)

    @property
    def key(self) -> _Key:
        """Identifies the team on every rank. In sorted order, a team comes after those split from it."""
        return -len(self.state.lineage), self.state.world.token, self.state.deadlines.team

    def lend(self, handle: object) -> mpi.MPI.Intracomm:
        """Hand out the user's communicator. The team counts as dropped once both it and `handle` are gone."""
        comm = mpi.MPI.Intracomm(self._user_comm)
        self._lent_comm = weakref.ref(comm)
        self._holders = [weakref.ref(handle), weakref.ref(comm)]
        return comm

    def is_older(self, error: BaseException) -> bool:
        """Whether that exception was already being handled when the team was made."""
        return vars(error).get(_MARK) in self._earlier_errors

    def family(self) -> Iterator[TeamResources]:
        """The teams split from this one, recursively, and then this one."""
        for child in self.children:
            yield from child.family()
        yield self

    def is_troubled(self) -> bool:
        """Whether this team, an ancestor or a descendant is broken, so that some rank may never close it."""
        ancestor = self.parent
        while ancestor and not ancestor.state.deadlines.broken:
            ancestor = ancestor.parent
        return ancestor is not None or any(resources.state.deadlines.broken for resources in self.family())

    def is_disused(self) -> bool:
        """Whether this rank has closed or dropped it and its descendants, and left no work in them."""
        state = self.state
        dropped = self._holders and not state.late.exist() and all(holder() is None for holder in self._holders)
        ended = (state.deadlines.closed or dropped) and not state.has_requests and not state.deadlines.broken
        return bool(ended) and not self.half_released and all(child.is_disused() for child in self.children)

    def release(self) -> None:
        """Free what it owns on this rank, once no other rank uses it."""
        self.state.deadlines.mark_closed()
        (self.parent.children if self.parent else worlds).remove(self)  # first: nothing may be freed twice
        self.heap.release()
        self.state.close()
        comm = self._lent_comm() if self._lent_comm else None
        (self._user_comm if comm is None else comm).free()  # does nothing if the user has freed it
        notices = self.state.world.notices
        notices.forget(self.state.deadlines.team)
        if self.parent is None:
            notices.close()
            # `abandon` must not wait for the device, and the device of a dropped world may still be in use.
            self.state.backend.free_caches()


def _mark_handled_errors() -> list[object]:
    """Marks that identify the exceptions being handled. Holding those would hold their frames' arrays."""
    marks: list[object] = []
    error = sys.exc_info()[1]
    while error is not None and (mark := vars(error).setdefault(_MARK, object())) not in marks:
        marks.append(mark)
        error = error.__context__
    return marks


def all_teams() -> list[TeamResources]:
    """The teams of all worlds, each after its descendants."""
    return [resources for world in worlds for resources in world.family()]


def make(state: TeamState, device: Device, parent: TeamResources | None, operation: str) -> Steps[TeamResources]:
    """Set up a team's routes and communicators. Collective over the new team."""
    try:
        if parent is None:
            yield from _check_contexts(state, operation)
        yield from state.open(operation)
    except Error as error:
        if is_agreed(error):
            for segment in state.route_segments:
                segment.forget_peers()
            state.deadlines.fall_silent()
            yield from state.barrier(operation)
            state.route_segments.clear()
            state.comm.Free()
            state.world.notices.forget(state.deadlines.team)
        raise
    return TeamResources(state, device, (yield from state.duplicate(operation)), parent)


def _check_contexts(state: TeamState, operation: str) -> Steps[None]:
    """Raise if MPICH has no room for a world's three communicators. With windows, that can be below `MAX_TEAMS`."""
    used = 2 * len(all_teams()) + len(worlds) + len(windows._open)
    if (yield from state.anyone(operation, used + 3 > _MPICH_CONTEXTS and "Open MPI" not in mpi.library())):
        raise agreed(
            UnsupportedError(
                f"{state.deadlines.title(operation)}: this MPI has no room for the communicators of another world, "
                "beside the live teams and their windows. Close or drop some."
            )
        )


def retire(group: Group, operation: str, candidates: Sequence[TeamResources]) -> Steps[None]:
    """Release the candidates that are offered by all of their own ranks. Collective over `group`."""
    for resources in candidates:
        yield from windows.flush_all(resources.state.world.dirty, group.deadlines, operation)
    for backend in {resources.state.backend for resources in candidates}:
        backend.synchronize()
    offered = {resources.key: (resources.heap.viewed(), resources.state.is_revoked) for resources in candidates}
    if not (yield from group.anyone(operation, offered)):
        return
    reports = yield from group.gather(operation, offered)
    votes: collections.Counter[_Key] = collections.Counter()
    viewed: dict[_Key, set[int]] = {key: set() for key in offered}
    revoked: set[_Key] = set()
    copies = collections.Counter(map(id, reports))  # ranks with equal reports share one object
    for report in {id(report): report for report in reports}.values():
        for key in report.keys() & offered.keys():
            votes[key] += copies[id(report)]
            viewed[key].update(report[key][0])
            if report[key][1]:
                revoked.add(key)
    retiring = [resources for resources in candidates if votes[resources.key] == resources.state.size]
    retiring.sort(key=lambda resources: resources.key)
    for resources in retiring:
        resources.half_released = True
        deadlines = resources.state.deadlines
        deadlines.fall_silent()
        if not deadlines.closed and not deadlines.closing:  # dropped here, but other ranks may have abandoned it
            resources.state.say_farewell()
        if resources.key in revoked:
            yield from resources.state.wind_up(group.deadlines, operation)
        resources.heap.disconnect(viewed[resources.key])
        for segment in resources.state.route_segments:
            segment.forget_peers()
    yield from group.deadlines.until(operation, lambda: all(resources.state.is_silent() for resources in retiring))
    yield from group.barrier(operation)  # importers let go before the owners free
    for resources in retiring:
        resources.release()


def disused(teams: Sequence[TeamResources]) -> list[TeamResources]:
    """Those of the teams and their descendants that this rank is ready to retire."""
    return [resources for root in teams for resources in root.family() if resources.is_disused()]


def complete_queued_work(teams: Sequence[TeamResources]) -> list[Exception]:
    """Finish the requests and kernels on which peers rely. Returns the errors that nobody has seen."""
    teams = [resources for resources in teams if not resources.state.deadlines.closed]
    errors: list[Exception] = []
    for state in (resources.state for resources in teams):
        try:
            if state.deadlines.usable:
                state.queue.drain()
                state.backend.synchronize()
                state.late.complete_queued_calls()
        except Error as error:
            errors.append(error)
    return unseen_errors(teams) + errors


def unseen_errors(teams: Sequence[TeamResources]) -> list[Exception]:
    """Take the errors of the failed requests and kernels that no call has raised."""
    return [error for resources in teams for error in resources.state.late.take(waits=False)]


def close_by_call(resources: TeamResources) -> None:
    """`Team.close`. While an exception newer than the team is handled, it acts like the end of a `with` block."""
    error = sys.exc_info()[1]
    if error is None or resources.is_older(error):
        close(resources)
    else:
        leave_block(resources, error)


def leave_block(resources: TeamResources, error: BaseException | None) -> None:
    """The end of a team's `with` block. The team ends up closed on this rank, whatever is raised."""
    if resources.state.deadlines.closed:
        return
    if error is None:
        close(resources, for_good=True)
        return
    errors: list[Exception] = []
    try:
        if isinstance(error, SystemExit) and not exit_status.of(error):
            errors = complete_queued_work(list(resources.family()))
    finally:
        abandon(resources, errors[0] if errors else error)
    if errors:
        raise errors[0]


def close(resources: TeamResources, *, for_good: bool = False) -> None:
    """Close a team and its descendants. Collective.

    If other ranks make another call, this raises `MismatchError`, and the team stays open unless `for_good`.
    Errors of earlier calls that nobody has seen are raised last, when this rank has done its part.
    """
    state, deadlines = resources.state, resources.state.deadlines
    if deadlines.closed:
        return
    errors: list[Exception] = []
    try:
        for child in list(resources.children):
            try:
                close(child, for_good=True)
            except Error as error:
                errors.append(error)
        _close_alone_or_together(resources, errors)
    except BaseException as error:
        deadlines.closing = False
        if not is_agreed(error):
            if not isinstance(error, Error):  # such as Ctrl-C, after which nobody knows how far the ranks got
                kept.append(resources)
                resources.half_released = True
            abandon(resources, error)
        elif for_good:
            abandon(resources, error)
        else:
            deadlines.tell(News.CLOSE_FAILED)
        raise
    if resources.parent is None and resources not in worlds:
        resources.device.close()
    errors += state.late.take(waits=False)
    if errors:
        raise errors[0]
    state.backend.raise_faults(spared_from=0)


def _close_alone_or_together(resources: TeamResources, errors: list[Exception]) -> None:
    """Close a team whose descendants are closed. It waits for the other ranks only if they can be expected.

    `errors` are those that `close` raises afterwards. The error of a queued call is added to them.
    """
    state, deadlines, cause = resources.state, resources.state.deadlines, next(iter(errors), None)
    if not resources.is_troubled():
        for other in all_teams():  # their requests may be using this team's memory
            if other.state.world is state.world:
                other.state.queue.drain()
            # Or a rank that waits for one of these kernels would take this rank's `close` for a standoff.
            if other is not resources and isinstance(other.state.near, KernelRoute) and standoffs.is_only_thread():
                progress.wait(other.state.near.is_idle)
    deadlines.closing = True
    try:
        deadlines.hear_news()
        if resources.is_troubled() or deadlines.is_hopeless() or deadlines.had_standoff:
            abandon(resources, cause)
        else:
            errors += filter(None, [state.late.raised_now()])
            entry.run(state, Op.CLOSE, None, lambda call: _close_together(call, resources))
    except WaitTimeoutError:
        if not deadlines.gave_up_early:
            raise
        if blocked := deadlines.blocked_peer():
            raise MismatchError(
                f"{deadlines.title('close')}: rank {state.rank} waits for rank {blocked[0]}, which waits for a closing "
                f"rank in {blocked[1]}. Every rank must make the same collective calls in the same order, close "
                "included. The team is now closed on this rank."
            ) from None
        abandon(resources, cause)
    finally:
        deadlines.closing = False


def _close_together(call: Call, resources: TeamResources) -> Steps[None]:
    yield from call.agree()
    resources.half_released = True  # should a rank give up now, collectives may be left pending on its communicator
    yield from retire(call.state, call.op.label, [*disused(resources.children), resources])


def abandon(resources: TeamResources, error: BaseException | None = None, *, quietly: bool = False) -> None:
    """Close the team on this rank alone. Its memory stays, since peers may still be using it."""
    for member in resources.family():
        deadlines = member.state.deadlines
        if not deadlines.closed:
            if deadlines.heard(News.STALLED):
                deadlines.mark_broken("a timeout on another rank", News.LEFT, error)
            elif member.state.distant and member.state.has_requests:
                # Its stray messages would reach whichever team got the communicator's number next.
                deadlines.mark_broken("leaving with a request unfinished", News.LEFT, error)
            try:
                deadlines.mark_closed()
                member.heap.delist_all()
                member.state.say_farewell()
            finally:
                if not quietly:
                    deadlines.tell(News.LEFT, error)
    if resources.parent is None:
        resources.device._retire_streams()
        resources.state.backend.closed = True
