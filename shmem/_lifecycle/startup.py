"""Opening a world: settings, backend and device agreed among the ranks, then routes and the first team."""

from __future__ import annotations

import math
import secrets
import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from shmem import _settings
from shmem._comm import mpi, standoffs
from shmem._comm.deadlines import Deadlines, unfinished
from shmem._comm.group import Group, InFlight
from shmem._comm.notices import Notices
from shmem._comm.world import World
from shmem._device import backends, float_atomics, ranges
from shmem._device.backends import Backend, runtime
from shmem._engine.state import TeamState
from shmem._lifecycle import closest, closing, shutdown, splits
from shmem._lifecycle.closing import TeamResources
from shmem._lifecycle.survey import survey
from shmem._settings import Settings
from shmem._waiting import clock, progress
from shmem._waiting.progress import Steps
from shmem.device import Device
from shmem.errors import Error, MismatchError, UnsupportedError, WaitTimeoutError, agreed, contrast, is_agreed

T = TypeVar("T")

MAX_RANKS_PER_NODE = 512  # every rank maps every other, and Linux allows a process 65,530 mappings


def open_world(
    comm: object, backend: str | None, transport: str | None, device: object, timeout: float | None
) -> TeamResources:
    """`shmem.init`. A bad setting on one rank is raised only after the ranks have met, so that all of them raise."""
    if comm is None or comm is mpi.start().COMM_WORLD:
        mpi.check_launcher()
        comm = mpi.MPI.COMM_WORLD
    MPI = mpi.start()
    shutdown.install()
    if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
        raise TypeError(f"init: comm must be an mpi4py intracommunicator, not {comm!r}")
    if comm.size == 1 and comm not in (MPI.COMM_WORLD, MPI.COMM_SELF):  # it may be made from COMM_WORLD
        mpi.check_launcher()

    chosen: Settings | Exception
    try:
        chosen = _settings.read(backend, transport, timeout, device)
    except Exception as error:  # a warning too, where those are errors
        chosen = error
    return progress.run(_open(comm, chosen))


def _meet(comm: mpi.MPI.Intracomm, timeout: float) -> Steps[mpi.MPI.Intracomm]:
    """Duplicate the user's communicator. Until that is done, there is no way to tell which ranks are missing."""
    calls = InFlight()
    duplicate, request = calls.post(comm.Idup)
    start = clock.now()
    while not request.Test():
        if (waited := clock.now() - start) > timeout:
            unfinished.append((request, duplicate))
            raise WaitTimeoutError(
                f"init on {comm.size} ranks: rank {comm.rank} waited {timeout:g} s for the others. Every rank of "
                "the communicator must call init.",
                [1 - comm.rank] if comm.size == 2 else [],
            )
        if waited > standoffs.GRACE:
            standoffs.report("init", comm)
        yield None
    calls.release()
    duplicate.Set_errhandler(mpi.MPI.ERRORS_RETURN)
    return duplicate


def _open(comm: mpi.MPI.Intracomm, chosen: Settings | Exception) -> Steps[TeamResources]:
    timeout = chosen.timeout if isinstance(chosen, Settings) else _settings.DEFAULT_TIMEOUT
    notices = Notices((yield from _meet(comm, timeout)))
    deadlines = Deadlines(0, comm.rank, range(comm.size), timeout, notices)
    group = Group((yield from Group(notices.comm, deadlines).duplicate("init")), deadlines)
    backend = None
    try:
        agreed_settings, token = yield from _agree_on_settings(group, chosen)
        yield from closing.retire(group, "init", closing.disused(closing.worlds))
        yield from splits.check_room(group, "init", "init", 1)
        node = _find_node(group, agreed_settings.pretend_nodes)
        backend = yield from _open_backend(group, agreed_settings, node)
        if backend.name == "hip":  # a warning may be an error, so the other ranks must hear of it
            yield from _everywhere(group, lambda: _check_hipcc(backend))
        obstacle = yield from _try_float_atomics(group, backend, agreed_settings.transport)
        if agreed_settings.ranges and backend.cupy:
            ranges.switch_on(backend.cupy.cuda.nvtx)
        topology = yield from survey(group, backend, agreed_settings, node.pretend_ranks, obstacle)
        world = World(token, group.rank, agreed_settings, backend, topology, notices)
        return (yield from closing.make(TeamState(world, group.comm, deadlines, ()), Device._of(backend), None, "init"))
    except Exception as error:
        if is_agreed(error):
            notices.close()
            group.comm.free()
            if backend:
                backend.close()
        raise


def _check_hipcc(backend: Backend) -> None:
    """Warn if CuPy's compiler is missing. That is no error, since collectives on PyTorch's tensors need none."""
    if runtime.lacks_hipcc(backend.cupy):
        warnings.warn(
            "hipcc is not on PATH. This CuPy runs it in every process, so its array operations will fail, and with "
            "them shmem's FFTs, migrate and accumulate. Load the ROCm module in the job, or add ROCm's bin folder to "
            "PATH on every node.",
            RuntimeWarning,
            stacklevel=2,
        )


def _try_float_atomics(group: Group, backend: Backend, transport: str) -> Steps[str | None]:
    """Rank 0's objection to the direct route, if it has one. Its warning may be an error, which then raises on all."""
    if backend.name != "hip":
        return None
    found = yield from _everywhere(group, lambda: None if group.rank else float_atomics.obstacle(backend, transport))
    return (yield from group.gather("init", found))[0]


def _everywhere(group: Group, attempt: Callable[[], T]) -> Steps[T]:
    """Run a local step. If it raises on one rank, it raises on all."""
    failure = None
    try:
        result = attempt()
    except Exception as error:
        failure = error
    for_others = type(failure) if isinstance(failure, Error) else MismatchError
    failures = yield from group.failures("init", (for_others, str(failure)) if failure else None)
    if failure:
        raise agreed(failure)
    if failures:
        kind, _ = next(filter(None, failures))
        causes = contrast([found and found[1] for found in failures], ": ")
        raise agreed(kind(f"init failed on {causes}"))
    return result


def _agree_on_settings(group: Group, chosen: Settings | Exception) -> Steps[tuple[Settings, str]]:
    """This rank's settings, and a token that names the world on all its ranks."""

    def check() -> Settings:
        if isinstance(chosen, Exception):
            raise chosen
        return chosen

    own = yield from _everywhere(group, check)
    request = f"asked for backend={own.backend} transport={own.transport}"
    if own.pretend_nodes > 1:
        request += f" SHMEM_PRETEND_NODES={own.pretend_nodes}"
    if requests := (yield from group.differing("init", request)):
        raise agreed(MismatchError(f"init: {contrast(requests)}. Every rank must ask for the same."))
    high, low = yield from group.maximum("init", [secrets.randbits(63), secrets.randbits(63)])
    return own, f"{high:016x}{low:016x}"


class _Node(NamedTuple):
    ranks: list[int]
    """Those that MPI places on this rank's node."""
    pretend_ranks: list[int]
    """This rank's part of them, under SHMEM_PRETEND_NODES."""


def _find_node(group: Group, pretend_nodes: int) -> _Node:
    with group.deadlines.blocking("init"):
        comm = group.comm.Split_type(mpi.MPI.COMM_TYPE_SHARED, group.rank)
    ranks = mpi.translate_ranks(range(comm.size), comm, group.comm)
    width = math.ceil(comm.size / pretend_nodes)
    first = comm.rank // width * width
    comm.Free()
    return _Node(ranks, ranks[first : first + width])


def _open_backend(group: Group, chosen: Settings, node: _Node) -> Steps[Backend]:
    """The GPU backend if every rank has the same one, otherwise the host's."""
    name, count, reason = backends.examine(chosen.backend)
    found = yield from group.gather("init", (name, reason, bool(runtime.installed_gpus())))
    distinct, device = set(found), chosen.device
    reasons = contrast([reason for _, reason, _ in found], ": ") if any(why for _, why, _ in distinct) else ""
    if reasons and chosen.backend != "auto":
        raise agreed(UnsupportedError(f"init: backend {chosen.backend!r} is not available on {reasons}"))
    passed_over = False
    if len({name for name, _, _ in distinct}) > 1 or reasons:
        reasons = reasons or f"{contrast([f'found {name}' for name, _, _ in found])}."
        if passed_over := any(has_gpu for _, _, has_gpu in distinct):
            device = None  # it was meant for a GPU
        name, count = "host", 1

    index = device if isinstance(device, int) else node.ranks.index(group.rank) % count
    if name != "host" and (yield from group.anyone("init", device == _settings.CLOSEST)):
        index = yield from _closest_device(group, node, name, None if device == _settings.CLOSEST else index)

    def attempt() -> Backend:
        if passed_over:
            backends.warn_passed_over(reasons)
        if len(node.ranks) > MAX_RANKS_PER_NODE:
            raise UnsupportedError(f"{len(node.ranks)} ranks are on one node, and the limit is {MAX_RANKS_PER_NODE}")
        return backends.open_backend(name, index, count, make_current=True)

    return (yield from _everywhere(group, attempt))


def _closest_device(group: Group, node: _Node, backend: str, fixed: int | None) -> Steps[int]:
    """Collective. Choose this rank's GPU. Ranks with a `fixed` one take part, so that the others avoid it."""

    def look() -> closest.Options:
        native, cupy = runtime.load(backend)
        # Unlike the device's other properties, its address can be had without making a context on it.
        return closest.options([cupy.cuda.runtime.deviceGetPCIBusId(i) for i in range(native.device_count())], fixed)

    own = yield from _everywhere(group, look)
    requests = yield from group.trade("init", {rank: own for rank in node.ranks if rank != group.rank})
    return closest.assign(requests | {group.rank: own})[group.rank] if fixed is None else fixed
