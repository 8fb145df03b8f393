"""What all teams that descend from one `init` have in common."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shmem import _host
from shmem._comm import mpi
from shmem._comm.deadlines import Deadlines
from shmem._comm.group import Group
from shmem._comm.notices import Notices
from shmem._comm.topology import Topology
from shmem._device.backends import Backend, GpuBackend
from shmem._settings import Settings
from shmem._waiting.progress import Queue


@dataclass(eq=False)
class World:
    """One rank's record of a world."""

    token: str
    """Tells this world from others, on all its ranks."""
    rank: int
    settings: Settings
    backend: Backend
    topology: Topology
    notices: Notices
    atlas: _host.Atlas = field(default_factory=_host.Atlas)
    """Finds the symmetric allocation that holds an address."""
    allocations: dict[int, Any] = field(default_factory=dict)
    """The heaps' records, by the addresses in the atlas."""
    dirty: dict[Any, None] = field(default_factory=dict)
    """The windows and targets of puts that are not flushed."""
    device_queue: Queue | None = None
    """On a GPU all teams' requests share a stream, so all ranks must launch them in one order."""
    serials: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    """Serial numbers, from which new teams get their identifiers."""


class Members(Group):
    """The ranks of a team, with their places in the world and the route to each."""

    def __init__(self, world: World, comm: mpi.MPI.Intracomm, deadlines: Deadlines, ancestors: Sequence[int]) -> None:
        super().__init__(comm, deadlines)
        self.world, self.backend = world, world.backend
        self.lineage = (*ancestors, deadlines.team)
        """The numbers of the teams that this one was split from, and its own."""
        topology = world.topology
        self.routes = [topology.route(world.rank, member) for member in deadlines.members]
        """The route to each rank. Both ends of a pair name the same."""
        self.direct = self.ranks_of(topology.cliques[world.rank])
        """The ranks that map each other's memory, this one included."""
        self.distant: list[int] = np.delete(np.arange(self.size), self.direct).tolist()
        """The ranks that are reached through MPI."""
        self.crowded = topology.is_crowded(world.rank)
        """Whether this host has more ranks than cores."""
        self.native_comm = mpi.communicator(comm)
        self.gpu: _host.Device | None = None
        """Orders the work that the team's calls leave on streams, and holds their arrays meanwhile."""
        if isinstance(self.backend, GpuBackend):
            self.gpu = self.backend.native.Device(self.backend.index)
        self.kernels_can_wait = False
        """Whether all ranks are direct and their kernels run side by side."""
        self._cliques: list[list[int]] | None = None

    def cliques(self) -> list[list[int]]:
        """The team's ranks, grouped by who is direct with whom: sorted lists, in the order of their first ranks."""
        if self._cliques is None:
            groups: dict[int, list[int]] = {}
            for rank, member in enumerate(self.deadlines.members):
                groups.setdefault(self.world.topology.cliques[member][0], []).append(rank)
            self._cliques = list(groups.values())
        return self._cliques

    def translate(self, rank: int, other: Members) -> int | None:
        """That rank's number in `other`, which may belong to another world."""
        if other.world is self.world:
            return other.rank_of.get(self.deadlines.members[rank])
        return next(iter(mpi.translate_ranks([rank], self.comm, other.comm)), None)
