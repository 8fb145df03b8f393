"""From a schedule to the step that moves its boxes, each by the route of its peer."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Sequence

from shmem import _host
from shmem._engine.state import TeamState
from shmem._protocol.schedule import Box, Schedule, by_peer, bytes_by_peer
from shmem._routes.base import Compiled, Route, Span

BY_HOST, BY_KERNEL, BY_ENGINES = range(3)
"""Who makes a copy, as `Agent` in native/engine/local_steps.h."""


def compile_schedule(state: TeamState, schedule: Schedule, dst: Span, src: Span) -> Compiled | None:
    """None if this rank has nothing to do. Local, and may raise `OutOfMemoryError`."""
    near = None if schedule.via else state.near
    if near and not state.verdicts:
        return near.compile(schedule, dst, src)
    shares: dict[Route | None, tuple[list[Box], list[Box]]] = {}
    for side, boxes in enumerate((schedule.sends, schedule.receives)):
        for box in boxes:
            shares.setdefault(state.route_to(box.peer, schedule.via), ([], []))[side].append(box)

    # Messages first: they take longest, and on the host a copy occupies the thread.
    sends, receives = shares.pop(near, ((), ()))
    parts = [route.compile(_with_boxes(schedule, *boxes), dst, src) for route, boxes in shares.items() if route]
    if near:
        share = dataclasses.replace(schedule, sends=sends, receives=receives, beside_messages=bool(parts))
        parts.append(near.compile(share, dst, src))
    elif sends:
        own = [(span_of(dst, to), span_of(src, box), box.nbytes) for to, box in zip(receives, sends, strict=True)]
        parts.append(Compiled(_host.steps.copy(own, BY_ENGINES)))
    if len(parts) < 2:
        return next(iter(parts), None)
    return Compiled(_host.steps.together([part.step for part in parts]), parts[-1].handler, parts)


def span_of(array: Span, box: Box) -> Span:
    return Span(array.array, box.shape, box.start, array.offset)


def riders(state: TeamState, boxes: Sequence[Box], most: int) -> dict[int, list[Box]]:
    """The boxes that ride with a verdict: those of the peers that have `most` bytes or fewer. Both ends agree.

    None do on a GPU, where the verdict is over before a kernel could have packed them.
    """
    if state.backend.cupy:
        return {}
    groups, sizes = by_peer(boxes), bytes_by_peer(boxes)
    return {peer: groups[peer] for peer in sorted(groups) if sizes[peer] <= most and peer not in state.direct}


def without(schedule: Schedule, receivers: Container[int], senders: Container[int]) -> Schedule:
    """The boxes for all other peers."""
    sends = [box for box in schedule.sends if box.peer not in receivers]
    return _with_boxes(schedule, sends, [box for box in schedule.receives if box.peer not in senders])


def _with_boxes(schedule: Schedule, sends: Sequence[Box], receives: Sequence[Box]) -> Schedule:
    return dataclasses.replace(schedule, sends=sends, receives=receives)
