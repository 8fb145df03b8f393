"""Facts about the MPI library, the machine and the place of a rank, for logs, reports and benchmarks.

Nothing here is collective. `python -m shmem.info` gathers these facts from all ranks and prints them.
`latest_call`, `derivative_of`, `refusing_at_once`, `external_array` and `external_stream` are for adapters.

`shmem.system.MPI` is the module `mpi4py.MPI`. Its first use starts MPI as `shmem.init` does, so a missing library or
the launcher of another MPI raises `UnsupportedError`, where importing it from mpi4py might abort the process.

Examples
--------
>>> here = shmem.system.describe_rank(world)
>>> here.rank == world.rank
True
>>> sum(len(peers) for route in here.routes for peers in route.peers) == world.size
True
"""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shmem import _settings
from shmem._comm import mpi
from shmem._comm.topology import Topology
from shmem._device import backends, machine
from shmem._engine import entry
from shmem._protocol.recovery import TOTAL
from shmem._protocol.signature import fingerprint
from shmem.team import Team, _state_of

if TYPE_CHECKING:
    from shmem._comm.mpi import MPI as MPI
else:

    def __getattr__(name: str) -> Any:
        if name != "MPI":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return mpi.MPI


__all__ = [
    "MPIFacts",
    "RankFacts",
    "RouteFacts",
    "WorldFacts",
    "derivative_of",
    "describe_mpi",
    "describe_rank",
    "describe_world",
    "external_array",
    "external_stream",
    "gpu_awareness",
    "gpu_module",
    "latest_call",
    "processor_name",
    "progress_bar",
    "refusing_at_once",
    "variables",
]


@dataclass(frozen=True)
class MPIFacts:
    """The MPI library that this process has loaded. Made by `describe_mpi`."""

    library: str
    """Its name and version, on one line."""
    path: str | None
    """Its file, if that can be found."""
    launcher: str | None
    """The `mpirun` that was installed with it, if there is one."""
    thread_multiple: bool
    """Whether it runs with `MPI_THREAD_MULTIPLE`."""
    thread_level_warning: str | None
    """What that thread level costs with this library, and the remedy; None if no cost is known."""


@dataclass(frozen=True)
class WorldFacts:
    """What the ranks of a world agreed on in `shmem.init`. Made by `describe_world`."""

    backend_asked_for: str
    """The `backend` argument or `SHMEM_BACKEND`, which may be `"auto"`."""
    gpu_aware: bool
    """Whether the MPI library says that it takes the backend's arrays. True on the host backend."""
    gpu_aware_evidence: str
    """What it was asked, and what it answered."""
    mpi_takes_arrays: bool
    """Whether they can be given to it between any two ranks. Within a node that also needs GPU IPC."""
    mpi_evidence: str
    """How that is known."""
    atomics_obstacle: str | None
    """Why atomics between GPUs are refused, if they are."""


@dataclass(frozen=True)
class RouteFacts:
    """The peers that a rank reaches by one route, for one reason. Part of `RankFacts`."""

    route: str
    """`"direct"`, `"mpi"` or `"staged"`."""
    reason: str | None
    """Why they do not take a better route; None on the direct one."""
    peers: list[range]
    """Their ranks, in ascending order."""


@dataclass(frozen=True)
class RankFacts:
    """Where a rank runs, and how it reaches the others. Made by `describe_rank`."""

    rank: int
    """Its number in the team."""
    host: str
    """The name of its machine."""
    node: int
    """A number that the ranks of one node share. Pretend nodes count."""
    cores: list[int]
    """The cores on which it may run."""
    device: int
    """The index of its device, among those that it sees."""
    device_name: str
    """The model of its GPU or processor."""
    bus: str
    """The PCI address of its GPU; empty on the host backend."""
    why_no_gpu: str | None
    """Why it runs on the host backend, unless that was asked for."""
    gpu_shared_by: list[int]
    """The team's ranks on its GPU, itself included. On the host backend, itself alone."""
    gpu_is_far: bool
    """Whether its GPU is next to none of its cores."""
    time_slices: bool
    """Whether it time-slices its GPU with other ranks, so that its kernels cannot wait for them."""
    crowded: bool
    """Whether its machine has more ranks than cores."""
    routes: list[RouteFacts]
    """Its routes to all ranks of the team, itself included."""


def describe_mpi() -> MPIFacts:
    """Describe the MPI library, and start it if it has not started.

    Returns
    -------
    MPIFacts

    Raises
    ------
    UnsupportedError
        If there is no MPI library, or it cannot start.
    """
    launcher = mpi.own_launcher(mpi.MPI.Get_library_version())
    return MPIFacts(mpi.library(), mpi.library_path(), launcher, mpi.has_threads(), mpi.thread_level_warning())


def describe_world(team: Team) -> WorldFacts:
    """Describe a world. All its ranks get the same answer, without communication.

    Parameters
    ----------
    team : Team
        The world, or a team that was split from it.

    Returns
    -------
    WorldFacts
    """
    world = _state_of(team).world
    found = world.topology
    return WorldFacts(
        backend_asked_for=world.settings.backend,
        gpu_aware=found.gpu_aware,
        gpu_aware_evidence=found.gpu_aware_evidence,
        mpi_takes_arrays=found.mpi_takes_arrays,
        mpi_evidence=found.mpi_evidence,
        atomics_obstacle=found.atomics_obstacle,
    )


def describe_rank(team: Team) -> RankFacts:
    """Describe the calling rank, without communication.

    Parameters
    ----------
    team : Team
        Ranks in the answer are this team's.

    Returns
    -------
    RankFacts
    """
    state, device = _state_of(team), team.device
    why_no_gpu = backends.examine(state.world.settings.backend)[2] if device.backend == "host" else None
    return _describe_rank(state.world.topology, state.deadlines.members, team.rank, device.name, why_no_gpu)


def _describe_rank(
    topology: Topology, members: Sequence[int], rank: int, device_name: str, why_no_gpu: str | None
) -> RankFacts:
    """`members` has the world's number for each rank of the team."""
    me = members[rank]
    routes: dict[tuple[str, str | None], list[range]] = {}
    for peer, member in enumerate(members):
        runs = routes.setdefault((topology.route(me, member), topology.reason(me, member)), [])
        start = runs.pop().start if runs and runs[-1].stop == peer else peer
        runs.append(range(start, peer + 1))
    place = topology.places[me]
    on_gpu = set(topology.on_gpu(me)) if place.bus else {me}
    return RankFacts(
        rank=rank,
        host=place.host,
        node=place.node,
        cores=sorted(place.cores),
        device=place.device,
        device_name=device_name,
        bus=place.bus,
        why_no_gpu=why_no_gpu,
        gpu_shared_by=[peer for peer, member in enumerate(members) if member in on_gpu],
        gpu_is_far=place.gpu_is_far,
        time_slices=topology.time_slices(me),
        crowded=topology.is_crowded(me),
        routes=[RouteFacts(route, reason, peers) for (route, reason), peers in routes.items()],
    )


def gpu_awareness(backend: str) -> tuple[bool, str]:
    """Ask the MPI library whether it takes a kind of GPU's arrays. This needs no GPU, and starts MPI.

    Parameters
    ----------
    backend : str
        `"hip"` or `"cuda"`.

    Returns
    -------
    answer : bool
        False when in doubt.
    evidence : str
        What was asked, and what it answered.

    Raises
    ------
    ValueError
        If `backend` is neither.
    """
    return mpi.gpu_awareness(_settings.choice("backend", backend, ("hip", "cuda")))


def gpu_module() -> str | None:
    """Return `"hip"` or `"cuda"`, for which the GPU module was built, or None if there is none that loads."""
    try:
        return str(importlib.import_module("shmem._gpu").BACKEND)
    except ImportError:
        return None


def processor_name() -> str:
    """Return the model of this machine's processor."""
    return machine.processor_name()


def progress_bar(team: Team, steps: Iterable[Any] | None = None, **options: Any) -> Any:
    """Make a `tqdm` bar that only rank 0 of the world draws, and only if its stderr is a terminal.

    SHMEM_PROGRESS=1 draws it on any stderr, such as the pipe that `mpirun` gives a rank, and 0 never.

    Parameters
    ----------
    team : Team
        The world, or a team that was split from it.
    steps : iterable, optional
        What the bar yields and counts.
    **options
        Go to `tqdm`.
    """
    from tqdm import tqdm  # late, since most programs draw none

    world = _state_of(team).world
    wanted = world.settings.progress if world.rank == 0 else False
    disable = None if wanted is None else not wanted  # with None, tqdm asks whether its file is a terminal
    return tqdm(steps, **{"disable": disable, "dynamic_ncols": True, **options})


def latest_call(team: Team) -> int:
    """Return a number for this rank's latest collective call, the same on all ranks that it has met there.

    Parameters
    ----------
    team : Team
    """
    state = _state_of(team)
    return state.recoveries << 48 | int(state.counts[TOTAL])


@contextlib.contextmanager
def derivative_of(team: Team, call: int, *, forward: bool = False) -> Iterator[None]:
    """Mark the team's calls in a `with` block as the derivative of an earlier call. They then match no others.

    Parameters
    ----------
    team : Team
    call : int
        What `latest_call` gave after that call.
    forward : bool, default False
        Whether they carry a tangent forward, and not a gradient back.

    Examples
    --------
    >>> x = np.ones(world.size)
    >>> world.alltoall(x, x)
    >>> call = shmem.system.latest_call(world)
    >>> with shmem.system.derivative_of(world, call):
    ...     world.alltoall(x, x)
    """
    state = _state_of(team)
    native = entry.entry_of(state)
    caller = native.caller  # a framework's own thread makes these calls for the program's, which is to hear of errors
    state.queue.drain()
    state.set_tag(fingerprint(call, forward) or 1)
    try:
        yield
        state.queue.drain()
    finally:
        state.set_tag(0)
        native.caller = caller


@contextlib.contextmanager
def refusing_at_once(team: Team) -> Iterator[None]:
    """Let a call with a bad argument raise in a `with` block without waiting for the other ranks, whose calls fail.

    A framework that checks a whole function before it runs any of it is ahead of them.

    Parameters
    ----------
    team : Team
    """
    state = _state_of(team)
    state.refusals_wait = False
    try:
        yield
    finally:
        state.refusals_wait = True


def external_array(
    team: Team,
    pointer: int,
    shape: Sequence[int],
    dtype: Any,
    strides: Sequence[int] | None = None,
    owner: object = None,
) -> Any:
    """Return an `xp` array on a framework's memory, sooner than DLPack does. Nothing is checked, and no stream waits.

    Parameters
    ----------
    team : Team
    pointer : int
        The address of the first element, on this rank's device.
    shape : sequence of int
    dtype : numpy.dtype
    strides : sequence of int, optional
        In bytes. By default those of C order.
    owner : object, optional
        The array keeps it alive.
    """
    return _state_of(team).backend.view("device", pointer, shape, dtype, strides, owner)


def external_stream(team: Team, pointer: int) -> Any:
    """Return a framework's GPU stream in a form that `stream=` takes. It must outlive the calls that use it.

    Parameters
    ----------
    team : Team
        One on a GPU backend.
    pointer : int
        The `hipStream_t` or `cudaStream_t`, on this rank's device.
    """
    backend = _state_of(team).backend
    if not isinstance(backend, backends.GpuBackend):
        raise ValueError("the host backend takes no GPU streams")
    return backend.external_stream(pointer)


def variables() -> dict[str, str]:
    """Return those of shmem's environment variables that are set, with their values."""
    return {name: os.environ[name] for name in _settings.VARIABLES if name in os.environ}
