"""Whether the files that the ranks have opened under one name hold the same bytes, as copies on nodes may not."""

from __future__ import annotations

import functools
import hashlib
import os
import secrets
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shmem._comm.world import World
from shmem._engine.entry import Call
from shmem._waiting.progress import Steps
from shmem.layout._files import descriptors, streaming


class Identity(NamedTuple):
    """Names an open file. Equal ones are one file, but a shared file has another on each node.

    Device and inode numbers mean nothing beyond their node: cloned nodes give the same ones to different files.
    """

    host: str
    node: int
    device: int
    inode: int


def identify(world: World, status: os.stat_result) -> Identity:
    place = world.topology.places[world.rank]
    return Identity(place.host, place.node, status.st_dev, status.st_ino)


class Comparison:
    """A comparison of the first `nbytes` of every rank's `file`."""

    def __init__(self, call: Call, attempt: streaming.Attempt, file: descriptors.File, nbytes: int) -> None:
        self._call, self._attempt, self._file, self._nbytes = call, attempt, file, nbytes
        self._state, self._operation = call.state, call.op.label

    def run(self, identities: Sequence[Identity]) -> Steps[list[str] | None]:
        """Collective. None if the contents are the same, and otherwise the checksum of each rank's file."""
        shared = yield from self._share_with_first()
        copies = [identities[0] if shares else own for own, shares in zip(identities, shared, strict=True)]
        if len(set(copies)) == 1:
            return None
        readers = [rank for rank, copy in enumerate(copies) if copy == copies[self._state.rank]]
        own = yield from self._checksum(readers.index(self._state.rank), len(readers))
        totals = dict.fromkeys(copies, 0)
        for copy, part in zip(copies, (yield from self._state.gather(self._operation, own)), strict=True):
            totals[copy] ^= part
        return None if len(set(totals.values())) == 1 else [f"{totals[copy]:064x}"[:12] for copy in copies]

    def _share_with_first(self) -> Steps[list[bool]]:
        """For each rank, whether its file is proven to be rank 0's.

        Rank 0 locks one random byte far past the end. A rank that finds just this lock has the same file, whatever the
        file system. A rank that does not may still have it, since not every file system carries locks between nodes.
        """
        first = self._state.rank == 0
        (byte,) = yield from self._state.maximum(self._operation, [(1 << 62) + secrets.randbits(61) if first else 0])

        def lock() -> None:
            if first:
                with descriptors.time_limit(self._state.deadlines, self._operation):
                    self._file.try_to_lock(byte)

        def look() -> bool:
            with descriptors.time_limit(self._state.deadlines, self._operation):
                return first or self._file.is_locked_by_another(byte)

        yield from self._attempt(lock)
        return (yield from self._state.gather(self._operation, (yield from self._attempt(look))))

    def _checksum(self, reader: int, readers: int) -> Steps[int]:
        """This rank's part of its copy's checksum. The parts add up by exclusive or, however many ranks share them."""
        size, checksum = streaming.PIECE_BYTES // 4, 0
        starts = range(0, self._nbytes, size)
        staging = yield from self._attempt(functools.partial(np.empty, min(size, self._nbytes), np.uint8))

        def add(start: int) -> None:
            nonlocal checksum
            data = staging[: self._nbytes - start]
            with descriptors.time_limit(self._state.deadlines, self._operation):
                self._file.read(start, data)
            digest = hashlib.sha256(start.to_bytes(8, "little"))
            digest.update(data)
            checksum ^= int.from_bytes(digest.digest(), "little")

        own = starts[len(starts) * reader // readers : len(starts) * (reader + 1) // readers]
        yield from streaming.for_each(self._call, self._attempt, add, iter(own))
        return checksum
