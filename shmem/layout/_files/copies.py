"""Whether the files that the ranks have opened under one name hold the same bytes, as copies on nodes may not."""

from __future__ import annotations

import hashlib
import os
import secrets
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shmem._comm.world import World
from shmem._waiting.progress import Steps
from shmem.layout._files import streaming
from shmem.layout._files.access import Access, File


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


def compare(access: Access, file: File, nbytes: int, identities: Sequence[Identity]) -> Steps[list[str] | None]:
    """Collective. None if the first `nbytes` of every rank's file are the same, and otherwise each one's checksum."""
    state, shared = access.state, (yield from _share_with_first(access, file))
    copies = [identities[0] if shares else own for own, shares in zip(identities, shared, strict=True)]
    if len(set(copies)) == 1:
        return None
    readers = [rank for rank, copy in enumerate(copies) if copy == copies[state.rank]]
    own = yield from _checksum(access, file, nbytes, readers.index(state.rank), len(readers))
    totals = dict.fromkeys(copies, 0)
    for copy, part in zip(copies, (yield from state.gather(access.operation, own)), strict=True):
        totals[copy] ^= part
    return None if len(set(totals.values())) == 1 else [f"{totals[copy]:064x}"[:12] for copy in copies]


def _share_with_first(access: Access, file: File) -> Steps[list[bool]]:
    """For each rank, whether its file is proven to be rank 0's.

    Rank 0 locks one random byte far past the end. A rank that finds just this lock has the same file, whatever the
    file system. A rank that does not may still have it, since not every file system carries locks between nodes.
    """
    state, first = access.state, access.state.rank == 0
    (byte,) = yield from state.maximum(access.operation, [(1 << 62) + secrets.randbits(61) if first else 0])
    yield from access.step(lambda: file.try_to_lock(byte), only_first=True)
    shares = yield from access.step(lambda: first or file.is_locked_by_another(byte))
    return (yield from state.gather(access.operation, shares))


def _checksum(access: Access, file: File, nbytes: int, reader: int, readers: int) -> Steps[int]:
    """This rank's part of its copy's checksum. The parts add up by exclusive or, however many ranks share them."""
    size, checksum = streaming.PIECE_BYTES // 4, 0
    starts = range(0, nbytes, size)
    staging = yield from access.attempt(lambda: np.empty(min(size, nbytes), np.uint8))

    def add(start: int) -> None:
        nonlocal checksum
        data = staging[: nbytes - start]
        with access.time_limit():
            file.read(start, data)
        digest = hashlib.sha256(start.to_bytes(8, "little"))
        digest.update(data.data)
        checksum ^= int.from_bytes(digest.digest(), "little")

    own = starts[len(starts) * reader // readers : len(starts) * (reader + 1) // readers]
    yield from access.for_each(add, iter(own))
    return checksum
