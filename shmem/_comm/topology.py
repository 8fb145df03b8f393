"""Where the ranks of a world are, and so which route each pair takes.

Every rank holds the same record. It has a few references per rank, and nothing per pair.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Place(NamedTuple):
    """Where one rank runs."""

    host: str
    node: int
    """The lowest rank of its node. Pretend nodes count."""
    device: int
    bus: str
    """The GPU's PCI address: launchers hide devices, so indices say nothing. Empty on the host backend."""
    shareable: bool
    """Whether kernels of different processes run side by side on its GPU."""
    cores: frozenset[int]
    gpu_is_far: bool = False
    """Whether Linux places its GPU next to none of its cores."""


@dataclass(frozen=True)
class Topology:
    """The places of a world's ranks, and the routes between them. Ranks here are the world's."""

    transport: str
    places: Sequence[Place]
    cliques: Sequence[Sequence[int]]
    """For each rank, those with which it is on the direct route, itself included."""
    obstacles: Sequence[str | None]
    """For each rank, why it is not on the direct route with all of its node."""
    gpu_aware: bool
    """Whether the MPI library takes the backend's arrays, as far as it says."""
    gpu_aware_evidence: str
    atomics_obstacle: str | None = None
    without_ipc: frozenset[int] = frozenset()
    """The ranks on which GPU IPC failed. Within a node MPI uses the same IPC, and would abort the job."""

    @property
    def mpi_takes_arrays(self) -> bool:
        """Whether MPI takes the backend's arrays between any two ranks, as its collectives and windows need."""
        return self.gpu_aware and not self.without_ipc

    @property
    def mpi_evidence(self) -> str:
        """How `mpi_takes_arrays` is known."""
        if self.gpu_aware and self.without_ipc:
            return f"within a node it needs GPU IPC, but {self.obstacles[min(self.without_ipc)]}"
        return self.gpu_aware_evidence

    def route(self, rank: int, peer: int) -> str:
        """The route between two ranks, which is the same from both ends."""
        if self.transport != "auto":
            return self.transport
        if self.is_direct(rank, peer):
            return "direct"
        return "mpi" if self.gpu_aware and not self._lacks_ipc(rank, peer) else "staged"

    def is_direct(self, rank: int, peer: int) -> bool:
        return self.cliques[rank][0] == self.cliques[peer][0]

    def _lacks_ipc(self, rank: int, peer: int) -> bool:
        if rank not in self.without_ipc and peer not in self.without_ipc:
            return False
        here, there = self.places[rank], self.places[peer]
        return here.node == there.node or here.host == there.host  # MPI knows nothing of pretend nodes

    def reason(self, rank: int, peer: int) -> str | None:
        """Why the pair does not take a better route."""
        route = self.route(rank, peer)
        if route == "direct":
            return None
        if self.transport != "auto":
            return f"transport={self.transport} was asked for"
        text = f"not direct: {self.why_not_direct(rank, peer)}"
        if route == "mpi":
            return text
        if self.gpu_aware:
            return f"{text}; not mpi: GPU IPC failed on this host, and MPI would use it too"
        return f"{text}; MPI is not GPU-aware ({self.gpu_aware_evidence})"

    def why_not_direct(self, rank: int, peer: int) -> str:
        if self.places[rank].node != self.places[peer].node:
            return "the ranks are on different nodes"
        return self.obstacles[rank] or self.obstacles[peer] or "they cannot map all the same peers"

    def seat(self, rank: int) -> int:
        """The rank's position in its clique."""
        return self.cliques[rank].index(rank)

    def on_host(self, rank: int) -> Sequence[int]:
        """The ranks on the same machine, whatever its pretend nodes."""
        return self._hosts[self.places[rank].host]

    @functools.cached_property
    def _hosts(self) -> dict[str, list[int]]:
        hosts: dict[str, list[int]] = {}
        for rank, place in enumerate(self.places):
            hosts.setdefault(place.host, []).append(rank)
        return hosts

    def on_gpu(self, rank: int) -> list[int]:
        return [r for r in self.on_host(rank) if self.places[r].bus == self.places[rank].bus]

    def time_slices(self, rank: int) -> bool:
        """Whether the rank shares its GPU by time slices, so that its kernels must not wait for peers."""
        place = self.places[rank]
        return bool(place.bus) and not place.shareable and len(self.on_gpu(rank)) > 1

    def is_crowded(self, rank: int) -> bool:
        """Whether its host has more ranks than cores, so that a wait must yield at once."""
        ranks = self.on_host(rank)
        return len(ranks) > len(frozenset().union(*{self.places[r].cores for r in ranks}))


def find_leaders(mapped: Mapping[int, Sequence[int]]) -> dict[int, int]:
    """Divide a node into cliques, in which everyone maps everyone, and return each rank's lowest fellow member.

    `mapped` has, for each rank of the node, the peers that it could map.
    """
    reaches = {rank: set(peers) for rank, peers in mapped.items()}
    cliques: list[list[int]] = []
    for rank in sorted(reaches):
        for clique in cliques:
            if all(peer in reaches[rank] and rank in reaches[peer] for peer in clique):
                clique.append(rank)
                break
        else:
            cliques.append([rank])
    return {rank: clique[0] for clique in cliques for rank in clique}


def cliques_of(leaders: Sequence[int]) -> list[list[int]]:
    """For each rank, the ranks with the same leader. They share one list."""
    cliques: dict[int, list[int]] = {}
    for rank, leader in enumerate(leaders):
        cliques.setdefault(leader, []).append(rank)
    return [cliques[leader] for leader in leaders]
