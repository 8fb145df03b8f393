"""New teams from the ranks of an old one. Each function checks its arguments and returns the steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from shmem._arguments import as_int
from shmem._comm.deadlines import Deadlines
from shmem._comm.group import Group
from shmem._engine.entry import Call
from shmem._engine.state import TeamState
from shmem._lifecycle import closing
from shmem._lifecycle.closing import TeamResources
from shmem._waiting.progress import Steps
from shmem.errors import Error, MismatchError, UnsupportedError, agreed, contrast, is_agreed, name_ranks

_Teams = Steps[list[TeamResources | None]]


class _Color(NamedTuple):
    color: int | None
    key: int


def strided(call: Call, resources: TeamResources, start: object, stride: object, size: object) -> _Teams:
    first, step, count = as_int(start, "start"), as_int(stride, "stride"), as_int(size, "size")
    last, state = first + step * (count - 1), call.state
    if count < 1 or (step == 0 and count > 1):
        raise ValueError(f"size must be at least 1, and exactly 1 with stride 0, not {count}")
    if not (0 <= first < state.size and 0 <= last < state.size):
        raise ValueError(
            f"start {first}, stride {step} and size {count} run from rank {first} to {last}, but the team's "
            f"ranks are 0 to {state.size - 1}"
        )
    members = range(first, last + (step or 1), step or 1)
    own = members if state.rank in members else ()
    return _split(call, resources, f"split_strided({first}, {step}, {count})", [own])


def two_dimensional(call: Call, resources: TeamResources, xrange: object) -> _Teams:
    width = as_int(xrange, "xrange")
    if width < 1:
        raise ValueError(f"xrange must be at least 1, not {width}")
    rank, size = call.state.rank, call.state.size
    step = min(width, size)
    row = range(size)[rank - rank % step :][:step]
    return _split(call, resources, f"split_2d({width})", [row, range(rank % step, size, step)])


def by_color(call: Call, resources: TeamResources, color: object, key: object) -> _Teams:
    number = None if color is None else as_int(color, "color")
    if number is not None and number < 0:
        raise ValueError(f"color must not be negative, but is {number}. None leaves this rank out")
    return _split(call, resources, "split", _Color(number, as_int(key, "key")))


def shared(call: Call, resources: TeamResources) -> _Teams:
    return _split(call, resources, "split_shared", [call.state.direct])


def _split(call: Call, resources: TeamResources, words: str, wanted: list[Sequence[int]] | _Color) -> _Teams:
    """Make the teams that this rank joins. `wanted` is the list of each one's ranks, or a colour and a key."""
    state, world, operation = call.state, call.state.world, call.op.label
    yield from call.agree()
    yield from closing.retire(state, operation, closing.disused(resources.children))
    title = state.deadlines.title(operation)
    if calls := (yield from state.differing(operation, f"called {words}")):
        raise agreed(MismatchError(f"{title}: {contrast(calls)}. Every rank must pass the same arguments."))
    memberships = [(yield from _with_color(state, operation, wanted))] if isinstance(wanted, _Color) else wanted
    yield from check_room(state, operation, title, sum(map(bool, memberships)))

    # A new team is named after its first rank and a number that this rank never uses again.
    serials = yield from state.gather(operation, [next(world.serials) for _ in memberships])
    comms = [state.split(operation, ranks) for ranks in memberships]

    teams: list[TeamResources | None] = []
    failure = None
    for i, (comm, ranks) in enumerate(zip(comms, memberships, strict=True)):
        if comm is None:
            continue
        members = [state.deadlines.members[rank] for rank in ranks]
        name = serials[ranks[0]][i] * len(world.topology.places) + members[0]
        deadlines = Deadlines(name, comm.rank, members, state.deadlines.timeout, world.notices)
        try:
            child = TeamState(world, comm, deadlines, state.lineage)
            teams.append((yield from closing.make(child, resources.device, resources, operation)))
        except Error as error:
            if not is_agreed(error):
                raise
            failure = type(error), str(error)
    # The ranks of the other new teams fail too. What was made is retired by a later collective.
    for kind, text in filter(None, (yield from state.failures(operation, failure)) or ()):
        for made in filter(None, teams):
            closing.abandon(made, quietly=True)
        raise agreed(kind(text))
    return teams or [None]


def _with_color(state: TeamState, operation: str, own: _Color) -> Steps[Sequence[int]]:
    """The ranks that share this rank's colour, ordered by key, then by rank."""
    colors = yield from state.gather(operation, own.color)
    keys = yield from state.gather(operation, own.key)
    ranks = [rank for rank, color in enumerate(colors) if color == own.color]
    return () if own.color is None else sorted(ranks, key=keys.__getitem__)


def check_room(group: Group, operation: str, title: str, count: int) -> Steps[None]:
    """Collective. Raise on every rank if `count` more teams would be too many on any."""
    is_full = len(closing.all_teams()) + count > closing.MAX_TEAMS
    if full := (yield from group.failures(operation, is_full or None)):
        whom = name_ranks(rank for rank, flag in enumerate(full) if flag)
        text = f"{whom} would pass the limit of {closing.MAX_TEAMS} live teams. Close or drop some."
        raise agreed(UnsupportedError(f"{title}: {text}"))
