"""At `init`: learn where the ranks are, try what the direct route needs, and keep the reason wherever it fails."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from typing import NamedTuple

from shmem._comm import mpi
from shmem._comm.group import Group
from shmem._comm.topology import Place, Topology, cliques_of, find_leaders
from shmem._device import machine
from shmem._device.backends import Backend, GpuBackend
from shmem._device.backends.base import Block
from shmem._heap import segments, sharing
from shmem._lifecycle import selfcheck
from shmem._settings import Settings
from shmem._waiting.progress import Steps
from shmem.errors import Error, UnsupportedError, agreed, name_ranks

_SLURM_HINT = (
    "Slurm's --gpus-per-task and --gpu-bind can cause this: use --gpus-per-node, or add --gres-flags=allow-task-sharing"
)
_ROCM_HINT = "Where ROCm's default IPC fails, try HSA_ENABLE_IPC_MODE_LEGACY=1"


class Hardware(NamedTuple):
    """The part of a `Place` that repeats from node to node, and so travels once."""

    device: int
    bus: str
    shareable: bool
    cores: frozenset[int]
    gpu_is_far: bool


def survey(
    group: Group, backend: Backend, settings: Settings, node: Sequence[int], obstacle: str | None = None
) -> Steps[Topology]:
    """Collective. `node` has the ranks of this rank's node, in order. An `obstacle` rules the direct route out."""
    places = yield from _gather_places(group, backend, node[0])
    answers = yield from group.gather("init", _gpu_awareness(backend, settings))
    gpu_aware, evidence = min(dict.fromkeys(answers), key=lambda answer: answer[0])
    alone = [range(rank, rank + 1) for rank in range(group.size)]
    topology = Topology(settings.transport, places, alone, [obstacle] * group.size, gpu_aware, evidence)

    if settings.transport == "mpi" and not gpu_aware:
        raise _unavailable(
            "mpi",
            f"MPI is not GPU-aware ({evidence}). Use a GPU-aware MPI, set SHMEM_GPU_AWARE_MPI=1 if this one is, "
            "or leave the transport at auto",
        )
    share_a_node = any(place.node != rank for rank, place in enumerate(places))
    if settings.transport in ("auto", "direct") and share_a_node and not obstacle:
        topology = yield from _try_direct(group, backend, topology, node)
    if settings.transport == "direct" and len(topology.cliques[0]) < group.size:
        peer = next(rank for rank in range(group.size) if not topology.is_direct(0, rank))
        reason = topology.why_not_direct(0, peer)
        raise _unavailable("direct", f"between ranks 0 and {peer}, {reason}. Leave the transport at auto")
    return topology


def _gather_places(group: Group, backend: Backend, node: int) -> Steps[list[Place]]:
    properties, cores = backend.properties, frozenset(os.sched_getaffinity(0))
    near = machine.cores_near(properties.bus)
    own = Hardware(backend.index, properties.bus, properties.shareable, cores, bool(near) and not near & cores)
    nodes = yield from group.gather("init", (mpi.MPI.Get_processor_name(), node))
    hardware = yield from group.gather("init", own)
    return [Place._make(where + what) for where, what in zip(nodes, hardware, strict=True)]


def _unavailable(transport: str, reason: str) -> UnsupportedError:
    return agreed(UnsupportedError(f"init: transport {transport!r} is not available: {reason}."))


def _gpu_awareness(backend: Backend, settings: Settings) -> tuple[bool, str]:
    if backend.name == "host":
        return True, "the arrays are in host memory"
    if settings.gpu_aware_mpi is not None:
        return settings.gpu_aware_mpi, f"SHMEM_GPU_AWARE_MPI={settings.gpu_aware_mpi:d}"
    return mpi.gpu_awareness(backend.name)


def _try_direct(group: Group, backend: Backend, topology: Topology, node: Sequence[int]) -> Steps[Topology]:
    """The ranks of each node map each other's trial memory. Only the outcome goes to the other nodes."""
    peers = [rank for rank in node if rank != group.rank]
    control, obstacle = yield from _try_mapping(group, backend, sharing.CONTROL, 4096, peers)
    device, no_ipc = control, None
    if isinstance(backend, GpuBackend):
        device, no_ipc = yield from _try_mapping(group, backend, "device", sharing.IPC_GRAIN, peers)

    reached = [peer for peer in node if peer in control and peer in device]
    reached_by = yield from group.trade("init", dict.fromkeys(peers, reached))
    leader = find_leaders(reached_by | {group.rank: reached})[group.rank]
    outcomes = yield from group.gather("init", (leader, no_ipc or obstacle, no_ipc is not None))
    topology = dataclasses.replace(
        topology,
        cliques=cliques_of([leader for leader, _, _ in outcomes]),
        obstacles=[text for _, text, _ in outcomes],
        without_ipc=frozenset(rank for rank, (_, _, failed) in enumerate(outcomes) if failed),
    )
    if isinstance(backend, GpuBackend):
        clique = topology.cliques[group.rank]
        addresses = [device[rank].address for rank in clique] if len(clique) > 1 else []
        topology = _after_selfcheck(topology, (yield from selfcheck.run(group, backend, topology, addresses)))
    for peer in peers:
        control.pop(peer, None)
        device.pop(peer, None)
    yield from group.barrier("init")  # importers unmap before the owners free
    return topology


def _try_mapping(
    group: Group, backend: Backend, kind: str, nbytes: int, peers: Sequence[int]
) -> Steps[tuple[dict[int, Block], str | None]]:
    """This rank's trial memory and that of each peer that it could map, and what went wrong."""
    blocks: dict[int, Block] = {}
    handle = obstacle = None
    rocm_hint = f". {_ROCM_HINT}" if kind == "device" and backend.name == "hip" else ""
    with contextlib.ExitStack() as offers:
        try:
            if peers:
                blocks[group.rank], handle = offers.enter_context(sharing.offer(backend, kind, nbytes))
                segments.clear(backend, kind, blocks[group.rank], nbytes)
        except (OSError, Error) as error:
            handle, obstacle = None, f"rank {group.rank} cannot share memory ({error}{rocm_hint})"
        for peer, theirs in (yield from group.trade("init", dict.fromkeys(peers, handle))).items():
            try:
                if handle and theirs:
                    blocks[peer] = sharing.attach(backend, kind, theirs, nbytes)
            except (OSError, Error) as error:
                hint = f". {_SLURM_HINT}" if kind == "device" else ""
                obstacle = f"rank {group.rank} cannot map the memory of rank {peer} ({error}{hint}{rocm_hint})"
        yield from group.barrier("init")  # a handle is valid only inside its `offer`
    return blocks, obstacle


def _after_selfcheck(topology: Topology, findings: list[selfcheck.Finding]) -> Topology:
    """Dissolve each clique in which the self-check failed. MPI would share that fault, so it counts as failed IPC."""
    faults: dict[int, dict[str, list[int]]] = {}
    for rank, finding in enumerate(findings):
        if finding.fault:
            faults.setdefault(topology.cliques[rank][0], {}).setdefault(finding.fault, []).append(rank)
    cliques, obstacles, without_ipc = list(topology.cliques), list(topology.obstacles), set(topology.without_ipc)
    for leader, found in faults.items():
        text = "the self-check failed: " + ", ".join(f"{name_ranks(ranks)} {fault}" for fault, ranks in found.items())
        for rank in topology.cliques[leader]:
            cliques[rank], obstacles[rank] = [rank], text
            without_ipc.add(rank)
    lossy = any(finding.lost_updates and len(cliques[rank]) > 1 for rank, finding in enumerate(findings))
    return dataclasses.replace(
        topology,
        cliques=cliques,
        obstacles=obstacles,
        atomics_obstacle="the self-check lost atomic updates between these GPUs" if lossy else None,
        without_ipc=frozenset(without_ipc),
    )
