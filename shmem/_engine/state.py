"""The state of a team that operations work on: its ranks, routes, verdicts, caches and requests."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from shmem import _host
from shmem._comm import mpi
from shmem._comm.deadlines import Deadlines
from shmem._comm.world import Members, World
from shmem._device.backends.base import RawStream
from shmem._device.memory import Room
from shmem._engine.late import LateErrors
from shmem._heap.segments import Segment
from shmem._protocol.recovery import Recovery, call_site
from shmem._protocol.schedule import ANY_MPI_ROUTE
from shmem._protocol.signature import REQUEST
from shmem._protocol.verdict import Verdicts
from shmem._routes import kernel
from shmem._routes.base import DirectRoute, Route
from shmem._routes.host import HostRoute
from shmem._routes.kernel import KernelRoute
from shmem._routes.messages import MessageRoute
from shmem._waiting import progress
from shmem._waiting.progress import Queue, Steps

_CACHED_PEERS = 1 << 17  # the schedule of an all-to-all takes about 1 KiB for each rank
_OBJECT_ENTRIES = 48  # in the cache, for a halo, transpose, migration or plan
_owners = itertools.count(2 * REQUEST)


class Dependent(Protocol):
    """Something made from a team, such as a plan, that closes with it."""

    def _discard(self) -> None: ...


class Trace(Protocol):
    """Records what a fused function does, while its Python runs."""

    thread: int

    def refusal(self, operation: str) -> TypeError: ...

    def indices(self, layout: Any) -> tuple[Any, ...]: ...


class TeamState(Members):
    def __init__(self, world: World, comm: mpi.MPI.Intracomm, deadlines: Deadlines, ancestors: Sequence[int]) -> None:
        super().__init__(world, comm, deadlines, ancestors)
        self.near: DirectRoute | None = None
        """The route to the direct ranks, unless this rank is the only one in a larger team."""
        self.kernel: KernelRoute | None = None
        """The same, if its kernels reach the whole team."""
        self.verdicts: Verdicts | None = None
        """None if the direct route reaches all ranks, whose handshake is then the verdict."""
        if self.distant:
            places = world.topology.places
            self.verdicts = Verdicts(self, self.native_comm, [places[member].node for member in deadlines.members])
            native = self.verdicts.native
            deadlines.count_verdicts(world.token, lambda: native.count)
        self._direct_route: DirectRoute | None = None
        self._message_routes = {name: MessageRoute(self, name) for name in ("mpi", "staged")}
        self.staging, self.scratch = Room(self.backend, "pinned"), Room(self.backend, "device")
        self.scratch_owners: set[int] = set()
        """Those in the cache that have a program with temporaries."""
        self.executor = _host.Executor(
            self.gpu,
            self.verdicts.native if self.verdicts else None,
            self.native_comm if mpi.has_threads() else None,
            self.backend.high.ptr,
            self.backend.side.ptr,
            self.crowded,
        )
        self.only_thread = threading.get_ident() if self.distant and mpi.is_funneled() else 0
        """If the team's calls need MPI, and that allows only one thread. Otherwise 0."""
        self.queue = world.device_queue or Queue(not self.distant or mpi.has_threads())
        if self.backend.cupy:
            world.device_queue = self.queue
        self.late = LateErrors(self)
        self.counts = np.zeros(2 * REQUEST, np.int64)
        """This rank's calls by kind since the latest recovery, as `entry` counts them."""
        self.recovery: Recovery | None = None
        """While the team is revoked on this rank."""
        self.recoveries = 0
        self.refusals_wait = True
        """Whether a call with a bad argument waits for the other ranks, if a good one would."""
        self.cache = _host.ProgramCache(2 * min(max(_CACHED_PEERS // self.size, 8), 256), _OBJECT_ENTRIES)
        self.entry: _host.Entry | None = None
        """Made by `entry.entry_of`."""
        self.neighbours: Sequence[int] = ()
        self.connected = False
        """Whether every rank is known to reach every other from neighbour to neighbour."""
        self.migrations = 0
        """How many have been made. Making one fails on all ranks or none, so this names it on all."""
        self.has_graphs = False
        """Whether any of its calls has been captured."""
        self._trace: Trace | None = None
        self.dependents: weakref.WeakSet[Dependent] = weakref.WeakSet()

    def open(self, operation: str) -> Steps[None]:
        """Collective: sets up the direct route."""
        widest = max(map(len, self.cliques()))
        if widest > 1 or self.size == 1:
            route = self._direct_route = KernelRoute(self) if kernel.is_possible(self, widest) else HostRoute(self)
            yield from route.open(operation, widest)
            self.near = route if len(self.direct) > 1 or self.size == 1 else None
            if isinstance(route, KernelRoute) and not self.distant:
                self.kernel, self.kernels_can_wait = route, True
        if self.gpu:
            self.backend.idle_checks.append(self._is_idle)
            self.backend.fault_checks.append(self._reap)
        self.backend.claims.append(self.late.claim)
        self.deadlines.on_change.append(self._update_entry)
        self.backend.on_close.append(self._update_entry)

    def route_to(self, peer: int, via: str | None) -> Route | None:
        """None for this rank itself, where no direct route serves it."""
        if peer == self.rank:
            return None if via else self.near
        name = via if via and via != ANY_MPI_ROUTE else self.routes[peer]
        if name == "direct" and via:
            name = "mpi" if self.world.topology.mpi_takes_arrays else "staged"
        return self._message_routes.get(name) or self.near

    def new_owner(self, holder: object) -> int:
        """A number under which the cache keeps programs for as long as that object lives."""
        owner = next(_owners)
        weakref.finalize(holder, self.cache.forget, owner).atexit = False
        return owner

    def drop_scratch(self) -> None:
        """Lets go of the memory for temporaries, and so of the programs that use it."""
        while self.scratch_owners:
            self.cache.forget(self.scratch_owners.pop())
        self.scratch.close()

    def set_neighbours(self, ranks: Sequence[int]) -> None:
        """The other ranks that take part in this rank's exchanges among neighbours, and name it in turn.

        All ranks call this within one collective call.
        """
        self.neighbours = sorted(set(ranks) - {self.rank})
        if self.near:
            self.near.set_neighbours(self.neighbours)
        if self.verdicts:
            self.verdicts.set_neighbours(self.neighbours)

    def settle(self, stream: RawStream) -> Steps[None]:
        """Waits for the work on the stream, and raises if an exchange among it has given up."""
        if (idle := self.backend.when_idle(stream)) and not progress.spin(idle, self.crowded):
            yield from progress.until(idle)
        self._reap()
        if self.near:
            self.near.raise_stall()

    def trace(self) -> Any:
        """That of the fused function which this thread is in, or None."""
        return trace if (trace := self._trace) and trace.thread == threading.get_ident() else None

    def set_trace(self, trace: Trace | None) -> None:
        """While there is one, all calls go through Python, which refuses them."""
        self._trace = trace
        self._update_entry()

    def set_tag(self, tag: int) -> None:
        """Later calls agree only with those that have the same tag. 0 is none."""
        if self.verdicts:
            self.verdicts.native.tag = tag
        elif self.near:
            self.near.set_tag(tag)

    def revoke(self, op: int = 0, flags: int = 0) -> None:
        """For a rank that raises, once its queued calls are over. No other rank waits for it after this.

        `op` is the call that raises, if it is one of the team's, and `flags` those of a refusal.
        """
        if self.recovery or not self.usable:
            return
        self.recovery = Recovery(self, self.counts, self.neighbours, call_site())
        self._update_entry()
        if self.has_graphs:  # replays of graphs are among the queued calls
            self.backend.synchronize()
        if self.near and not self.verdicts:
            self.near.revoke(op, flags)
        if mpi.may_call():
            self._announce(op, flags)

    def _announce(self, op: int = 0, flags: int = 0) -> Recovery:
        self.recovery = self.recovery or Recovery(self, self.counts, self.neighbours, 0)
        if self.verdicts:
            self.verdicts.revoke(op, flags)
        self.recovery.announce()
        return self.recovery

    def resume(self, operation: str, kind: int) -> Steps[None]:
        """Begins a call on a revoked team. Raises unless the ranks are known to be in step."""
        self.deadlines.check_thread(operation)
        yield from self._announce().resume(operation, kind, self.counts, call_site(), connected=self.connected)
        if self.verdicts:
            yield from self.verdicts.restore(self.deadlines, operation)
        elif self.near:
            self.near.restore()
        self.recovery, self.counts[:] = None, 0
        self.recoveries += 1
        self._update_entry()

    @property
    def is_revoked(self) -> bool:
        """Also where a request has met the error, and no call has raised it."""
        return bool(self.recovery or (self.verdicts and self.verdicts.native.revoked))

    def say_farewell(self) -> None:
        """For a rank that leaves the team without waiting for the others."""
        if self.has_requests or self.executor.running:
            return
        if self.is_revoked and mpi.may_call():
            self._announce().give_up()
        elif self.verdicts:
            self.verdicts.say_farewell()

    def wind_up(self, deadlines: Deadlines, operation: str) -> Steps[None]:
        """Collective, for a team that some rank has revoked and all have left: no message may outlive it."""
        yield from self._announce().wind_up(deadlines, operation)
        if self.verdicts:
            yield from self.verdicts.restore(deadlines, operation)

    def is_silent(self) -> bool:
        """Once all ranks have left: whether every message of the team has been received."""
        return (not self.verdicts or self.verdicts.native.Test()) and self.deadlines.is_heard()

    @property
    def route_segments(self) -> list[Segment]:
        return self._direct_route.segments if self._direct_route else []

    @property
    def has_requests(self) -> bool:
        return any(task.owner is self for task in self.queue.tasks[:])

    @property
    def takes_cached_calls(self) -> bool:
        return self.usable and not self.backend.closed and self.recovery is None and self._trace is None

    def close(self) -> None:
        """Local, once no peer maps our memory."""
        for dependent in list(self.dependents):
            dependent._discard()
        self.route_segments.clear()
        self.late.close()
        for route in filter(None, (self._direct_route, *self._message_routes.values())):
            route.close()
        self.near = self.kernel = self._direct_route = None
        if self._update_entry in self.backend.on_close:
            self.backend.on_close.remove(self._update_entry)
        if self._is_idle in self.backend.idle_checks:
            self.backend.idle_checks.remove(self._is_idle)
            self.backend.fault_checks.remove(self._reap)
        self.executor.stop()  # of a `close` that met ranks which had left
        self.cache.clear()
        self.staging.close()
        self.scratch.close()
        self.comm.Free()

    def _is_idle(self) -> bool:
        return self.gpu is None or self.gpu.reap()

    def _reap(self) -> None:
        """Whatever waits for queued work also lets go of its arrays."""
        self._is_idle()

    def _update_entry(self) -> None:
        if self.entry:
            self.entry.open = self.takes_cached_calls
