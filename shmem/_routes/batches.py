"""Cutting a schedule into messages, and those into batches that share a slot of the buffers."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shmem import _host
from shmem._protocol.schedule import Box, Schedule, by_peer

WINDOW = 8  # peers whose messages are posted together
LONE_BYTES = 64 << 10  # of a box, from which a message of its own costs less than packing it


class Message(NamedTuple):
    peer: int
    nbytes: int
    buffered: bool
    offset: int
    """In the slot if it is buffered, and otherwise in the array."""


class Piece(NamedTuple):
    """Bytes of the array that are packed into a slot, or unpacked from it."""

    shape: _host.Shape
    start: int
    nbytes: int
    offset: int


class Window(NamedTuple):
    receives: list[Message]
    sends: list[Message]


@dataclass
class Batch:
    windows: list[Window] = field(default_factory=list)
    packs: list[Piece] = field(default_factory=list)
    unpacks: list[Piece] = field(default_factory=list)
    used: int = 0
    """Bytes of its slot, each way."""

    def move_messages(self, most: int, shift: int) -> None:
        """Buffers those of up to `most` bytes in other memory, which lies `shift` bytes from the slot."""
        for window in self.windows:
            for messages, pieces in (window.sends, self.packs), (window.receives, self.unpacks):
                for i, message in enumerate(messages):
                    if message.buffered and message.nbytes <= most:
                        messages[i] = message._replace(offset=message.offset + shift)
                        own = range(message.offset, message.offset + message.nbytes)
                        pieces[:] = [p._replace(offset=p.offset + shift) if p.offset in own else p for p in pieces]


class _Traffic:
    """The boxes of one peer and direction, as one run of bytes."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        self._boxes = boxes
        self._starts = [0, *itertools.accumulate(box.nbytes for box in boxes)]
        self.nbytes = self._starts[-1]

    def cut(self, at: int, length: int) -> list[Piece]:
        """Offsets count from `at`."""
        pieces, end = [], min(at + length, self.nbytes)
        for index in range(bisect.bisect(self._starts, at) - 1, bisect.bisect_left(self._starts, end)):
            box, start = self._boxes[index], self._starts[index]
            low, high = max(at, start), min(end, start + box.nbytes)
            pieces.append(Piece(box.shape, box.start + low - start, high - low, low - at))
        return pieces if at < end else []


def _message(peer: int, pieces: Sequence[Piece], must_buffer: bool) -> Message:
    first = pieces[0]
    buffered = must_buffer or len(pieces) > 1 or not first.shape.contiguous
    return Message(peer, pieces[-1].offset + pieces[-1].nbytes, buffered, first.shape.origin + first.start)


def make_batches(
    schedule: Schedule, rank: int, size: int, chunk: int, *, staged: bool, apart: bool = False
) -> list[Batch]:
    """Messages of `chunk` bytes at most, in the order (chunk, step).

    At step s rank r pairs with s - r, which spreads the load. Both ends of a message reach it at the same place
    in their order, so the earliest unfinished one is always posted on both sides, and in place a message leaves
    before its counterpart lands. With `apart`, two boxes for one peer are not packed together, which could only add a
    copy, and nor are the large ones among more. Both ends must then have the same boxes.
    """
    sends, receives = by_peer(schedule.sends), by_peer(schedule.receives)
    peers = sorted(sends.keys() | receives.keys(), key=lambda peer: (peer + rank) % size)

    def runs(boxes: Sequence[Box]) -> list[Sequence[Box]]:
        if apart and len(boxes) <= 2:
            return [[box] for box in boxes]
        if apart and schedule.strided:
            small = [box for box in boxes if box.nbytes < LONE_BYTES]
            return [*([box] for box in boxes if box.nbytes >= LONE_BYTES), *([small] if small else [])]
        return [boxes]

    traffic = [
        (peer, _Traffic(out), _Traffic(back))
        for peer in peers
        for out, back in itertools.zip_longest(runs(sends.get(peer, ())), runs(receives.get(peer, ())), fillvalue=())
    ]
    batches, entries = [Batch()], 0
    for at in itertools.count(0, chunk):
        traffic = [(peer, out, back) for peer, out, back in traffic if max(out.nbytes, back.nbytes) > at]
        if not traffic:
            break
        for peer, out, back in traffic:
            sent, received = out.cut(at, chunk), back.cut(at, chunk)
            send = _message(peer, sent, staged) if sent else None
            receive = _message(peer, received, staged or schedule.in_place) if received else None
            room = -(-max((m.nbytes for m in (send, receive) if m and m.buffered), default=0) // 256) * 256
            if batches[-1].used + room > chunk:
                batches.append(Batch())
            batch = batches[-1]
            if entries == WINDOW or not batch.windows:
                batch.windows.append(Window([], []))
                entries = 0
            window, entries = batch.windows[-1], entries + 1
            _add(send, sent, batch.used, window.sends, batch.packs)
            _add(receive, received, batch.used, window.receives, batch.unpacks)
            batch.used += room
    return batches


def _add(
    message: Message | None, pieces: Sequence[Piece], at: int, messages: list[Message], moves: list[Piece]
) -> None:
    if message and message.buffered:
        message = message._replace(offset=at)
        moves += [piece._replace(offset=at + piece.offset) for piece in pieces]
    if message:
        messages.append(message)
