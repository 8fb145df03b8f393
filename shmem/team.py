"""Teams: the public front of everything that ranks do together."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from shmem import alltoall, symmetric
from shmem._arguments import as_rank
from shmem._collectives import operations as collectives
from shmem._device.arrays import Array
from shmem._device.backends.base import Atomic
from shmem._device.handles import Handle
from shmem._device.operands import Operands, has_two_current_streams
from shmem._engine import entry, request
from shmem._engine.call import Counts
from shmem._engine.request import Request
from shmem._engine.state import TeamState
from shmem._lifecycle import closing, splits, startup
from shmem._lifecycle.closing import TeamResources
from shmem._onesided import operations as onesided
from shmem._protocol.signature import Op
from shmem._waiting.progress import Steps
from shmem.device import Device
from shmem.particles import _operations as particles

if TYPE_CHECKING:
    from shmem._comm.mpi import MPI

T = TypeVar("T")

# Plain integers, which reach native code faster. A collective is also the owner of its programs.
_SYNC, _ALLTOALL, _ALLTOALLV, _BROADCAST = map(int, (Op.SYNC, Op.ALLTOALL, Op.ALLTOALLV, Op.BROADCAST))
_ALLGATHER, _ALLREDUCE, _REDUCE_SCATTER = map(int, (Op.ALLGATHER, Op.ALLREDUCE, Op.REDUCE_SCATTER))
_LOAD, _ADD, _SWAP, _COMPARE_SWAP = map(int, (Atomic.LOAD, Atomic.ADD, Atomic.SWAP, Atomic.COMPARE_SWAP))
_AND, _OR, _XOR = map(int, (Atomic.AND, Atomic.OR, Atomic.XOR))


def init(
    comm: MPI.Intracomm | None = None,
    *,
    backend: str | None = None,
    transport: str | None = None,
    device: int | str | None = None,
    timeout: float | None = None,
) -> Team:
    """Open a world, and make this rank's device current. Collective over `comm`.

    An argument that is left out is read from the environment variable named with it.

    Parameters
    ----------
    comm : mpi4py.MPI.Intracomm, optional
        By default `COMM_WORLD`. Without `mpirun` that has one rank. A launcher whose processes MPI cannot join, such
        as `torchrun`, is refused.
    backend : {"auto", "hip", "cuda", "host"}, optional
        SHMEM_BACKEND. `auto` takes a GPU if every rank can use one.
    transport : {"auto", "direct", "mpi", "staged"}, optional
        SHMEM_TRANSPORT. `auto` takes the best route to each peer.
    device : int or "closest", optional
        SHMEM_DEVICE. An index among the visible devices, or the GPU nearest to this rank's cores. By default the
        rank within its node, modulo their count.
    timeout : float, optional
        SHMEM_TIMEOUT. The seconds that a wait for another rank may last: 1800 by default, `inf` for no limit.

    Returns
    -------
    Team
        All ranks of `comm`. Close it, or use it in a `with` block.

    Raises
    ------
    UnsupportedError
        On every rank, if the backend or transport cannot be had, or the job has processes that `COMM_WORLD` lacks.
    MismatchError
        If the ranks ask for different ones.

    Examples
    --------
    >>> with shmem.init() as other:
    ...     other.size == world.size
    True
    """
    return Team(startup.open_world(comm, backend, transport, device, timeout), None)


def is_initialized() -> bool:
    """Whether any world is open in this process. Not collective."""
    return any(not world.state.deadlines.closed for world in closing.worlds)


def _state_of(team: Team) -> TeamState:
    """The one way in which layouts, transposes, plans, halos and migrations reach the inside of a team."""
    if not isinstance(team, Team):
        raise TypeError(f"team must be a shmem.Team, not {type(team).__name__}")
    return team._state


class Team(Handle):
    """Ranks that allocate and exchange together. Made by `init` and the `split` methods.

    Destinations come first, and ranks are always this team's. All ranks make its collective calls in one order,
    and one thread at a time. A `stream` is a `shmem.Stream` or a CuPy or PyTorch stream. Without one, a call is
    ordered on the current stream of the framework that owns its arrays: PyTorch's for a tensor, and otherwise CuPy's.

    Attributes
    ----------
    rank, size : int
        This rank's number, and how many there are.
    device : Device
        This rank's GPU, or the host.
    comm : mpi4py.MPI.Intracomm
        For your own MPI calls, which never meet shmem's.
    kernels_can_wait : bool
        Whether all ranks are direct and their kernels run side by side, as waits in kernels and graphs need.
    """

    def __init__(self, resources: TeamResources, parent: Team | None) -> None:
        self._resources, self._state = resources, resources.state
        self._parent = parent  # a team is not dropped while one split from it lives
        self._entry, self._unflushed = entry.entry_of(resources.state), resources.state.world.dirty
        self._on_gpu = resources.state.backend.cupy is not None
        self._direct = onesided.direct_calls(resources.state)
        self.rank: int = resources.state.rank
        self.size: int = resources.state.size
        self.device: Device = resources.device
        self.comm: MPI.Intracomm = resources.lend(self)
        self.kernels_can_wait: bool = resources.state.kernels_can_wait

    def __repr__(self) -> str:
        state = "" if self._state.deadlines.usable else ", closed"
        return f"<shmem.Team: rank {self.rank} of {self.size} on {self.device.backend}{state}>"

    def _call(self, op: Op, stream: object, prepare: Callable[..., Steps[T]], *arguments: object) -> T:
        return entry.run(self._state, op, stream, lambda call: prepare(call, *arguments))

    def _alone(self, operation: str, stream: object, action: Callable[[Operands], T]) -> T:
        """A call that other ranks take no part in."""
        return entry.alone(self._state, operation, stream, action)

    def _rank(self, rank: object) -> int:
        return as_rank(rank, self.size)

    # Ranks and teams

    def route(self, rank: int) -> str:
        """How data reaches a rank. Not collective.

        Parameters
        ----------
        rank : int
            Any of the team's.

        Returns
        -------
        {"direct", "mpi", "staged"}
            By stores into its memory, by MPI from the array itself, or by MPI through pinned buffers.
        """
        return self._alone("route", None, lambda _: self._state.routes[self._rank(rank)])

    def route_reason(self, rank: int) -> str | None:
        """Why a rank is not reached by a better route. Not collective.

        Parameters
        ----------
        rank : int
            Any of the team's.

        Returns
        -------
        str or None
            None if its route is direct.
        """
        world, members = self._state.world, self._state.deadlines.members
        return self._alone("route_reason", None, lambda _: world.topology.reason(world.rank, members[self._rank(rank)]))

    def translate(self, rank: int, other: Team) -> int | None:
        """The number that a rank of this team has in another. Not collective.

        Parameters
        ----------
        rank : int
            In this team.
        other : Team
            Of any world.

        Returns
        -------
        int or None
            None if it is not a member.
        """
        if not isinstance(other, Team):
            raise TypeError(f"translate: other must be a Team, not {type(other).__name__}")
        other._state.deadlines.check_open("translate")
        return self._alone("translate", None, lambda _: self._state.translate(self._rank(rank), other._state))

    def _split(self, prepare: Callable[..., Steps[list[TeamResources | None]]], *arguments: object) -> list[Any]:
        return [
            resources and Team(resources, self)
            for resources in self._call(Op.SPLIT, None, prepare, self._resources, *arguments)
        ]

    def split_strided(self, start: int, stride: int, size: int) -> Team | None:
        """Make the team of ranks `start`, `start + stride` and so on. Collective over this team.

        Parameters
        ----------
        start, stride, size : int
            The same on every rank. A negative stride reverses the order.

        Returns
        -------
        Team or None
            None on the ranks that are left out.

        Raises
        ------
        ValueError
            If the ranks run off either end of this team.
        """
        team: Team | None = self._split(splits.strided, start, stride, size)[0]
        return team

    def split_2d(self, xrange: int) -> tuple[Team, Team]:
        """Lay the ranks out in rows, and make a team of each row and each column. Collective.

        Parameters
        ----------
        xrange : int
            The ranks in a row. The last row may be short.

        Returns
        -------
        row, column : Team
            Those of this rank.

        Examples
        --------
        >>> row, column = world.split_2d(1)
        >>> row.size, column.size == world.size
        (1, True)
        """
        row, column = self._split(splits.two_dimensional, xrange)
        return row, column

    def split(self, color: int | None, key: int = 0) -> Team | None:
        """Make a team of the ranks that pass one colour, as `MPI_Comm_split` does. Collective.

        Parameters
        ----------
        color : int or None
            Not negative. None leaves this rank out.
        key : int
            Orders the new team. Ties keep the old order.

        Returns
        -------
        Team or None

        Raises
        ------
        UnsupportedError
            If a rank would have too many live teams.
        """
        team: Team | None = self._split(splits.by_color, color, key)[0]
        return team

    def split_shared(self) -> Team:
        """Make a team of the ranks that map each other's memory, usually those of one node. Collective.

        Returns
        -------
        Team
            Its routes are all direct.
        """
        team: Team = self._split(splits.shared)[0]
        return team

    def close(self) -> None:
        """Close this team and what was made from it. Collective and idempotent. Arrays stay valid.

        In `finally` or `except`, over an exception raised since the team was made, it waits for nobody, like `with`.

        Raises
        ------
        MismatchError, WaitTimeoutError
            For earlier calls whose error nothing has reported yet.
        """
        closing.close_by_call(self._resources)

    def __enter__(self) -> Team:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        closing.leave_block(self._resources, error)

    # Symmetric memory

    def _allocate(self, name: str, allocate: Callable[..., Steps[Array]], *arguments: object) -> Array:
        heap = self._resources.heap
        return entry.run(self._state, Op.ALLOCATE, None, lambda call: allocate(call, heap, *arguments), name)

    def empty(self, shape: Any, dtype: Any = float, *, kind: str = "device", ragged: bool = False) -> Array:
        """Allocate a symmetric array: one on every rank, which the other ranks can address. Collective.

        Its memory is reused once no rank views it any more, so `free` is optional.

        Parameters
        ----------
        shape : int or sequence of int
            The same on every rank, unless `ragged`.
        dtype : dtype
            Any without Python objects. GPU memory takes only CuPy's dtypes, bfloat16 and the float8 types.
        kind : {"device", "pinned", "managed"}
            GPU memory, host memory that the GPU reaches, or memory that migrates between the two.
            On the host backend all three are shared host memory.
        ragged : bool
            Lets the shape differ by rank. Every rank reserves the largest.

        Returns
        -------
        array
            Uninitialised and 256-byte aligned. NumPy for `pinned`, otherwise of `device.xp`.

        Raises
        ------
        MismatchError
            If the ranks' arguments differ.
        OutOfMemoryError
            On every rank, if any lacks the memory.

        Examples
        --------
        >>> a = world.empty((4, 3), "float32")
        >>> a.shape, world.is_symmetric(a[1:])
        ((4, 3), True)
        """
        return self._allocate("empty", symmetric.allocate, shape, dtype, kind, ragged, symmetric.NO_FILL)

    def zeros(self, shape: Any, dtype: Any = float, *, kind: str = "device", ragged: bool = False) -> Array:
        """Allocate a symmetric array of zeros. Collective.

        It returns once every rank's array is zero, so a `put` may follow at once.

        Parameters
        ----------
        shape, dtype, kind, ragged
            As for `empty`, which also lists the errors.

        Returns
        -------
        array

        Examples
        --------
        >>> world.zeros(3, "int64").tolist()
        [0, 0, 0]
        """
        return self._allocate("zeros", symmetric.allocate, shape, dtype, kind, ragged, symmetric.ZEROS)

    def full(self, shape: Any, value: Any, dtype: Any = None, *, kind: str = "device", ragged: bool = False) -> Array:
        """Allocate a symmetric array and fill it. Collective.

        It returns once every rank's array is filled.

        Parameters
        ----------
        shape, kind, ragged
            As for `empty`, which also lists the errors.
        value : scalar or array
            Broadcast to the shape. It may differ by rank.
        dtype : dtype, optional
            By default the value's.

        Returns
        -------
        array

        Examples
        --------
        >>> world.full((2, 2), [1.5, 2.5]).tolist()
        [[1.5, 2.5], [1.5, 2.5]]
        """
        return self._allocate("full", symmetric.allocate, shape, dtype, kind, ragged, value)

    def empty_like(self, a: Array, dtype: Any = None, *, kind: str | None = None, ragged: bool | None = None) -> Array:
        """Allocate a symmetric array with the shape of another. Collective.

        Parameters
        ----------
        a : array
            The model, which need not be symmetric.
        dtype, kind, ragged : optional
            As for `empty`, which also lists the errors. By default those of `a`.

        Returns
        -------
        array
            Uninitialised and in C order.
        """
        return self._allocate("empty_like", symmetric.allocate_like, a, dtype, kind, ragged, symmetric.NO_FILL)

    def zeros_like(self, a: Array, dtype: Any = None, *, kind: str | None = None, ragged: bool | None = None) -> Array:
        """Allocate a symmetric array of zeros with the shape of another. Collective.

        Parameters
        ----------
        a, dtype, kind, ragged
            As for `empty_like`.

        Returns
        -------
        array
            Returned once every rank's is zero.
        """
        return self._allocate("zeros_like", symmetric.allocate_like, a, dtype, kind, ragged, symmetric.ZEROS)

    def free(self, a: Array) -> None:
        """Make an array no longer symmetric. Collective, and optional.

        Views of it stay valid as local arrays. Its memory is reused once no rank holds one.

        Parameters
        ----------
        a : array
            Any view of an array that this team allocated.

        Raises
        ------
        ValueError
            If `a` is not symmetric, or another team allocated it.
        MismatchError
            If the ranks name different arrays.
        """
        self._call(Op.FREE, None, symmetric.free, self._resources.heap, a)

    def trim(self) -> None:
        """Return to the system the parts of the heap that no rank uses, and the reductions' scratch. Collective."""
        self._call(Op.TRIM, None, symmetric.trim, self._resources.heap)

    def is_symmetric(self, a: Array) -> bool:
        """Tell whether one-sided calls of this team can address an array. Not collective.

        Parameters
        ----------
        a : object

        Returns
        -------
        bool
            True for any view of an array that this team, or one that it was split from, has
            allocated and not freed.
        """
        return self._alone("is_symmetric", None, lambda _: symmetric.is_symmetric(self._state, a))

    def peer(self, a: Array, rank: int) -> Array | None:
        """View another rank's part of a symmetric array, for loads and stores. Not collective.

        Nothing orders your accesses with the owner's: use `barrier` or signals.

        Parameters
        ----------
        a : array
            This rank's view of the elements.
        rank : int

        Returns
        -------
        array or None
            The same view on that rank, which keeps the allocation alive. None where loads and stores
            cannot reach it: off the direct route, or in managed memory on a GPU.

        Raises
        ------
        ValueError
            If `a` is not symmetric, or is ragged and would pass the end of that rank's array or mean
            other elements in its shape.

        Examples
        --------
        >>> a = world.full(4, 7)
        >>> world.peer(a[:2], world.rank).tolist()
        [7, 7]
        """
        return self._alone("peer", None, lambda _: symmetric.peer(self._state, a, self._rank(rank)))

    def peer_pointer(self, a: Array, rank: int) -> int | None:
        """Give the address of another rank's part of a symmetric array. Not collective.

        Parameters
        ----------
        a, rank
            As for `peer`, which also lists the errors. A whole ragged array may have another shape there.

        Returns
        -------
        int or None
            The address of the first element, which keeps nothing alive. None where `peer` gives None.
        """
        return self._alone("peer_pointer", None, lambda _: symmetric.peer_pointer(self._state, a, self._rank(rank)))

    def peer_table(self, a: Array) -> Array:
        """List the addresses of a symmetric array on all ranks, for your own kernels. Not collective.

        Parameters
        ----------
        a : array
            This rank's view. Nothing checks it against the ends of the peers' ragged arrays.

        Returns
        -------
        array
            One uint64 per rank in device memory, 0 where loads and stores cannot reach. Keep it
            while kernels use it: it keeps the allocation alive.

        Raises
        ------
        ValueError
            If `a` is not symmetric, or is part of a ragged array and means other elements on some rank.
        """
        return self._alone("peer_table", None, lambda _: symmetric.peer_table(self._state, a))

    # Collectives

    @entry.repeating(Op.ALLTOALL)
    def alltoall(self, dst: Array, src: Array, stream: Any = None) -> None:
        """Send block j of this rank's `src` to rank j, where it becomes block `rank` of `dst`. Collective.

        Parameters
        ----------
        dst, src : array
            Of one size and dtype, the same on every rank, and with any strides. A block is 1/`size` of the flattened
            array. They must not overlap, unless `dst is src`. A symmetric `dst` is fastest.
        stream : Stream, optional
            The call is ordered on it. By default the current stream.

        Raises
        ------
        TypeError, ValueError
            On the rank whose argument is bad. Nothing is cast.
        MismatchError
            On the other ranks then, and on all if they disagree. The team stays usable.
        WaitTimeoutError
            If a rank stays away for longer than the time limit.

        Examples
        --------
        >>> src = world.full((world.size, 2), world.rank)
        >>> dst = world.empty_like(src)
        >>> world.alltoall(dst, src)
        >>> world.device.to_host(dst[:, 0]).tolist() == list(range(world.size))
        True
        """
        self._entry.run(_ALLTOALL, _ALLTOALL, dst, src, None, stream, alltoall.alltoall)

    def alltoallv(
        self,
        dst: Array,
        src: Array,
        send_counts: Any,
        recv_counts: Any = None,
        *,
        send_offsets: Any = None,
        recv_offsets: Any = None,
        stream: Any = None,
    ) -> Counts:
        """An all-to-all with a count for each rank. Collective.

        Parameters
        ----------
        dst, src, stream
            As for `alltoall`, which also lists the errors, but of any sizes, and never the same array.
        send_counts : sequence of int
            The elements, not rows, that go to each rank. Packed counts that add up to an array's rows are refused.
        recv_counts : sequence of int, optional
            Those that come from each. Passing them saves a round, and the host's wait for it.
        send_offsets, recv_offsets : sequence of int, optional
            Where each block begins in the flattened array, in elements. By default the blocks are packed.

        Returns
        -------
        numpy.ndarray
            The receive counts, as int64.

        Examples
        --------
        >>> src = world.full(2 * world.size, 1.5)
        >>> dst = world.empty_like(src)
        >>> counts = world.alltoallv(dst, src, [2] * world.size)
        >>> int(counts[0]), float(world.device.to_host(dst)[0])
        (2, 1.5)
        """
        numbers = send_counts, recv_counts, send_offsets, recv_offsets
        return self._entry.run(_ALLTOALLV, _ALLTOALLV, dst, src, numbers, stream, alltoall.alltoallv)  # type: ignore[no-any-return]

    def receive_counts(self, send_counts: Any, stream: Any = None) -> Counts:
        """Learn how many elements each rank will send here. Collective, and the host waits for it.

        Parameters
        ----------
        send_counts : sequence of int
            What this rank will send to each.
        stream : Stream, optional
            By default the current stream.

        Returns
        -------
        numpy.ndarray
            One int64 for each rank.
        """
        return self._call(Op.RECEIVE_COUNTS, stream, alltoall.receive_counts, send_counts)

    def ialltoall(self, dst: Array, src: Array, stream: Any = None) -> Request[None]:
        """Start an `alltoall` without waiting for any rank. Collective.

        Parameters
        ----------
        dst, src
            As for `alltoall`. Leave them alone until the request is over.
        stream : Stream, optional
            The exchange begins after its earlier work, and runs on `device.high`.

        Returns
        -------
        Request
        """
        return request.start(self._state, Op.ALLTOALL, Op.ALLTOALL, dst, src, None, stream, alltoall.alltoall)

    def ialltoallv(
        self,
        dst: Array,
        src: Array,
        send_counts: Any,
        recv_counts: Any = None,
        *,
        send_offsets: Any = None,
        recv_offsets: Any = None,
        stream: Any = None,
    ) -> Request[Counts]:
        """Start an `alltoallv` without waiting for any rank. Collective.

        Parameters
        ----------
        dst, src, send_counts, recv_counts, send_offsets, recv_offsets
            As for `alltoallv`. The counts and offsets are copied at once.
        stream : Stream, optional
            As for `ialltoall`.

        Returns
        -------
        Request
            Its `wait` returns the receive counts.
        """
        numbers = send_counts, recv_counts, send_offsets, recv_offsets
        return request.start(self._state, Op.ALLTOALLV, Op.ALLTOALLV, dst, src, numbers, stream, alltoall.alltoallv)

    def migrate(self, ranks: Array, *arrays: Array, stream: Any = None) -> tuple[Array, ...]:
        """Send row i of each array to `ranks[i]`, as when particles change owner. Collective.

        The host waits until it knows how many rows arrive. Only the rows that leave are sorted and sent.
        A `Migration` can repeat the trip, and reverse it.

        Parameters
        ----------
        ranks : array or sequence of int
            One for each row, such as `Layout.owner` returns. Ranks may have different numbers of rows, or none.
        *arrays : array
            Each with `len(ranks)` rows, and any strides. They may differ from each other in dtype and trailing shape,
            which must be the same on every rank. They are left as they are.
        stream : Stream, optional
            The call is ordered on it. By default the current stream.

        Returns
        -------
        tuple of array
            A new `xp` array for each of `arrays`: the rows that arrived, by source rank, and then in their old order.

        Raises
        ------
        TypeError, ValueError
            On the rank whose argument is bad, as when it names a rank outside the team.
        MismatchError
            On the other ranks then, and on all if their dtypes or trailing shapes differ. The team stays usable.
        OutOfMemoryError
            On every rank, if one has no room for its rows.

        Examples
        --------
        >>> ranks = np.arange(world.size)  # a particle for every rank
        >>> x, ids = world.migrate(ranks, np.ones((world.size, 3)), np.full(world.size, world.rank))
        >>> x.shape == (world.size, 3), ids.tolist() == list(range(world.size))
        (True, True)
        """
        return self._call(Op.MIGRATE, stream, particles.migrate, ranks, arrays)

    @entry.repeating(Op.BROADCAST, arrays=1)
    def broadcast(self, a: Array, root: int, stream: Any = None) -> None:
        """Give every rank's array the values of the root's. Collective.

        Parameters
        ----------
        a : array
            Of one size and dtype on every rank.
        root : int
            The rank that sends, the same on every rank.
        stream : Stream, optional
            As for `alltoall`, which also lists the errors.

        Examples
        --------
        >>> a = world.full(2, world.rank + 5)
        >>> world.broadcast(a, 0)
        >>> world.device.to_host(a)
        array([5, 5])
        """
        self._entry.run(_BROADCAST, _BROADCAST, a, None, root, stream, collectives.broadcast)

    @entry.repeating(Op.ALLGATHER)
    def allgather(self, dst: Array, src: Array, stream: Any = None) -> None:
        """Make rank i's `src` block i of every rank's `dst`. Collective.

        Parameters
        ----------
        dst : array
            With `size` times as many elements as `src`, of the same dtype.
        src : array
            In place, it is `dst` or this rank's block of that.
        stream : Stream, optional
            As for `alltoall`, which also lists the errors.

        Examples
        --------
        >>> ranks = world.empty(world.size, "int64")
        >>> world.allgather(ranks, np.int64(world.rank))
        >>> world.device.to_host(ranks).tolist() == list(range(world.size))
        True
        """
        self._entry.run(_ALLGATHER, _ALLGATHER, dst, src, None, stream, collectives.allgather)

    @entry.repeating(Op.ALLREDUCE)
    def allreduce(self, dst: Array, src: Array, op: str = "sum", stream: Any = None) -> None:
        """Reduce all ranks' arrays, element by element. Every rank gets the same bits. Collective.

        Parameters
        ----------
        dst, src : array
            Of one size and dtype, the same on every rank. They must not overlap, unless `dst is src`.
        op : str
            `sum` or `prod` for numbers; `min` or `max` for real ones, where a NaN wins; `and`, `or` or `xor` for
            integers and booleans. bfloat16 is reduced in float32, and rounded once. The float8 types are refused.
        stream : Stream, optional
            As for `alltoall`, which also lists the errors.

        Examples
        --------
        >>> a = world.full(2, -world.rank)
        >>> world.allreduce(a, a, "max")
        >>> world.device.to_host(a)
        array([0, 0])
        """
        self._entry.run(_ALLREDUCE, _ALLREDUCE, dst, src, op, stream, collectives.allreduce)

    def iallreduce(self, dst: Array, src: Array, op: str = "sum", stream: Any = None) -> Request[None]:
        """Start an `allreduce` without waiting for any rank. Collective.

        Parameters
        ----------
        dst, src, op
            As for `allreduce`. Leave the arrays alone until the request is over.
        stream : Stream, optional
            As for `ialltoall`.

        Returns
        -------
        Request
        """
        return request.start(self._state, Op.ALLREDUCE, Op.ALLREDUCE, dst, src, op, stream, collectives.allreduce)

    @entry.repeating(Op.REDUCE_SCATTER)
    def reduce_scatter(self, dst: Array, src: Array, op: str = "sum", stream: Any = None) -> None:
        """Give rank i the reduction of all ranks' block i of `src`. Collective.

        Parameters
        ----------
        dst : array
            One block. In place, it is this rank's block of `src`.
        src : array
            With `size` times as many elements as `dst`, of the same dtype.
        op : str
            As for `allreduce`.
        stream : Stream, optional
            As for `alltoall`, which also lists the errors.

        Examples
        --------
        >>> total = world.empty(3)
        >>> world.reduce_scatter(total, world.full((world.size, 3), 1.0))
        >>> bool((world.device.to_host(total) == world.size).all())
        True
        """
        self._entry.run(_REDUCE_SCATTER, _REDUCE_SCATTER, dst, src, op, stream, collectives.reduce_scatter)

    def sync(self, stream: Any = None) -> None:
        """A barrier on a stream: all ranks' earlier work and puts on it are visible after it. Collective.

        Parameters
        ----------
        stream : Stream, optional
            As for `alltoall`, which also lists the errors. By default both CuPy's and PyTorch's current streams.
        """
        # Puts that await a flush make this call differ from a cached one, and so does a second current stream.
        differs = self._unflushed or (
            stream is None and self._on_gpu and "torch" in sys.modules and has_two_current_streams(self._state.backend)
        )
        self._entry.run(_SYNC, _SYNC, None, None, differs or None, stream, collectives.sync)

    def barrier(self, stream: Any = None) -> None:
        """`sync`, and then block the host until that is done. Collective.

        Parameters
        ----------
        stream : Stream, optional
            By default the current stream.

        Raises
        ------
        MismatchError, WaitTimeoutError
            Also for earlier calls and requests whose error nothing has raised yet.
        """
        if not self._on_gpu:
            return self._entry.run(_SYNC, _SYNC, None, None, self._unflushed or None, stream, collectives.sync)  # type: ignore[no-any-return]
        self.sync(stream)
        backend = self._state.backend
        backend.finish(backend.stream(stream))
        backend.raise_faults()

    def put(self, dst: Array, src: Array, rank: int, stream: Any = None) -> None:
        """Copy a local array into a symmetric array on one rank. Not collective.

        `src` is reusable in stream order. The data has arrived after `quiet`, `sync` or `barrier`.

        Parameters
        ----------
        dst : array
            This rank's view of the symmetric elements to write there. Any strides.
        src : array
            Equally many elements of the same dtype, taken in C order.
        rank : int
        stream : stream, optional
            By default the current one.

        Raises
        ------
        TypeError
            If the dtypes differ.
        ValueError
            If the sizes differ, `dst` is not symmetric, or it is ragged and would pass the end of that
            rank's array or mean other elements in its shape.
        UnsupportedError
            If the route to that rank cannot reach this kind of memory. Nothing has been written.

        Examples
        --------
        >>> a = world.zeros(4, kind="pinned")
        >>> world.put(a[1:3], np.array([1.0, 2.0]), (world.rank + 1) % world.size)
        >>> world.barrier()
        >>> a.tolist()
        [0.0, 1.0, 2.0, 0.0]
        """
        if not self._direct.put(dst, src, rank, stream):
            onesided.put(self._state, dst, src, rank, stream)

    def get(self, dst: Array, src: Array, rank: int, stream: Any = None) -> None:
        """Copy from a symmetric array on one rank into a local array. Not collective.

        Parameters
        ----------
        dst : array
            Filled in stream order, and in C order.
        src : array
            This rank's view of the symmetric elements to read there. Same size and dtype, any strides.
        rank : int
        stream : stream, optional
            By default the current one.

        Raises
        ------
        TypeError, ValueError, UnsupportedError
            As for `put`.

        Examples
        --------
        >>> a, first = world.full(2, world.rank + 10, kind="pinned"), np.empty(2, int)
        >>> world.get(first, a, 0)
        >>> first.tolist()
        [10, 10]
        >>> world.barrier()
        """
        if not self._direct.get(dst, src, rank, stream):
            onesided.get(self._state, dst, src, rank, stream)

    def quiet(self, stream: Any = None) -> None:
        """Block until this rank's earlier puts, on every stream, have arrived. Not collective.

        Parameters
        ----------
        stream : stream, optional
            While it is being captured in a graph, the call does nothing.

        Raises
        ------
        WaitTimeoutError
            If a rank that is reached through MPI does not answer within the time limit.
        """
        onesided.quiet(self._state, stream)

    def fence(self, stream: Any = None) -> None:
        """Order this rank's earlier puts before its later ones, by doing a `quiet`. Not collective.

        Parameters
        ----------
        stream : stream, optional
            As for `quiet`.
        """
        onesided.quiet(self._state, stream, "fence")

    def put_signal(
        self, dst: Array, src: Array, signal: Array, value: int, rank: int, op: str = "set", stream: Any = None
    ) -> None:
        """Do a `put`, then update a signal on the same rank. Not collective.

        A rank that sees the signal can rely on the data being there.

        Parameters
        ----------
        dst, src, rank, stream
            As for `put`.
        signal : array
            One 32- or 64-bit integer of a symmetric array, such as ``flags[3:4]``.
        value : int
        op : {"set", "add"}
            Whether the value replaces the signal, or is added to it atomically.

        Raises
        ------
        TypeError, ValueError
            As for `put`, or if the signal is not one integer that can hold the value.
        UnsupportedError
            If the signal is in device memory off the direct route. Allocate it with ``kind="pinned"``.

        Examples
        --------
        >>> a, flag = world.zeros(2, kind="pinned"), world.zeros(1, "int64", kind="pinned")
        >>> world.put_signal(a, np.ones(2), flag, 1, (world.rank + 1) % world.size)
        >>> world.wait_until(flag, "==", 1)
        >>> world.device.to_host(a).tolist()
        [1.0, 1.0]
        >>> world.barrier()
        """
        onesided.put_signal(self._state, dst, src, signal, value, rank, op, stream)

    def wait_until(self, signal: Array, cmp: str, value: int, stream: Any = None) -> None:
        """Hold the stream until this rank's signal passes a comparison. Not collective.

        The host goes on where `kernels_can_wait`, and blocks elsewhere.

        Parameters
        ----------
        signal : array
            One 32- or 64-bit integer of a symmetric array, such as ``flags[3:4]``.
        cmp : {"==", "!=", "<", "<=", ">", ">="}
            The signal is on the left.
        value : int
        stream : stream, optional
            By default the current one.

        Raises
        ------
        WaitTimeoutError
            When the time limit passes. If a kernel waits, the next call that blocks raises it.
        """
        onesided.wait_until(self._state, signal, cmp, value, stream)

    def test(self, signal: Array, cmp: str, value: int, stream: Any = None) -> bool:
        """Tell whether `wait_until` would pass now. Not collective.

        It also lets MPI make progress, so a loop around it ends on every route.

        Parameters
        ----------
        signal, cmp, value
            As for `wait_until`.
        stream : stream, optional
            The signal is read after the work on this stream, by default the current one.

        Returns
        -------
        bool
            If true, the data of the `put_signal` that set the signal is there.

        Examples
        --------
        >>> flag = world.full(1, 3, "int32")
        >>> world.test(flag, ">=", 3), world.test(flag, "<", 0)
        (True, False)
        """
        return onesided.test(self._state, signal, cmp, value, stream)

    def wait_any(self, signals: Array, cmp: str, value: int, stream: Any = None) -> int:
        """Block until one of this rank's signals passes a comparison. Not collective.

        Parameters
        ----------
        signals : array
            A 1-D view of 32- or 64-bit integers of a symmetric array, with any stride.
        cmp, value
            As for `wait_until`.
        stream : stream, optional
            The signals are read after the work on this stream, by default the current one.

        Returns
        -------
        int
            The index in `signals` of one that passes; the lowest, if several do.

        Raises
        ------
        ValueError
            If `signals` is empty, not 1-D or not symmetric.
        WaitTimeoutError
            When the time limit passes.

        Examples
        --------
        >>> world.wait_any(world.full(4, [0, 0, 5, 5], "int64"), "!=", 0)
        2
        """
        return onesided.wait_any(self._state, signals, cmp, value, stream)

    def _atomic(self, name: str, op: int, a: Array, value: Any, expected: Any, rank: int, stream: Any) -> Any:
        old = self._direct.atomic(op, a, value, expected, rank) if stream is None else None
        return onesided.atomic(self._state, name, op, a, value, expected, rank, stream) if old is None else old

    def fetch_add(self, a: Array, value: float, rank: int, stream: Any = None) -> Any:
        """Atomically add to one element on one rank. Not collective, and blocks until it is done.

        Parameters
        ----------
        a : array
            One 32- or 64-bit integer or float of a symmetric array, such as ``counters[3:4]``.
        value : int or float
            An integer sum wraps around. A float is first rounded to the element's dtype.
        rank : int
        stream : stream, optional
            The update follows the work on this stream, by default the current one.

        Returns
        -------
        int or float
            The old value.

        Raises
        ------
        TypeError, ValueError
            If `a` is not one such element, or the value does not fit its dtype.
        UnsupportedError
            If `a` is in device memory off the direct route. Allocate it with ``kind="pinned"``.
        WaitTimeoutError
            If a rank that is reached through MPI does not answer within the time limit.

        Examples
        --------
        >>> counter = world.zeros(1, "int64", kind="pinned")
        >>> ticket = world.fetch_add(counter, 1, 0)
        >>> world.barrier()
        >>> 0 <= ticket < world.fetch(counter, 0) == world.size
        True
        >>> world.barrier()
        """
        # Not through `_atomic`: a further Python call would be a large part of its time.
        old = self._direct.atomic(_ADD, a, value, 0, rank) if stream is None else None
        return onesided.atomic(self._state, "fetch_add", _ADD, a, value, 0, rank, stream) if old is None else old

    def fetch(self, a: Array, rank: int, stream: Any = None) -> Any:
        """Atomically read one element on one rank. Not collective, and blocks until it is done.

        Parameters
        ----------
        a, rank, stream
            As for `fetch_add`, which also lists the errors.

        Returns
        -------
        int or float
        """
        return self._atomic("fetch", _LOAD, a, 0, 0, rank, stream)

    def swap(self, a: Array, value: float, rank: int, stream: Any = None) -> Any:
        """Atomically replace one element on one rank. Not collective, and blocks until it is done.

        Parameters
        ----------
        a, value, rank, stream
            As for `fetch_add`, which also lists the errors.

        Returns
        -------
        int or float
            The old value.

        Examples
        --------
        >>> a = world.full(1, 0.5, kind="pinned")
        >>> world.swap(a, 2.0, world.rank), world.fetch(a, world.rank)
        (0.5, 2.0)
        """
        return self._atomic("swap", _SWAP, a, value, 0, rank, stream)

    def compare_swap(self, a: Array, expected: int, value: int, rank: int, stream: Any = None) -> int:
        """Atomically replace one integer on one rank, if it has a given value. Not collective, and blocks.

        Parameters
        ----------
        a, rank, stream
            As for `fetch_add`, which also lists the errors, but `a` must be an integer.
        expected : int
            What the element must equal.
        value : int
            What it then becomes.

        Returns
        -------
        int
            The old value, which equals `expected` if the swap was made.
        """
        return int(self._atomic("compare_swap", _COMPARE_SWAP, a, value, expected, rank, stream))

    def fetch_and(self, a: Array, value: int, rank: int, stream: Any = None) -> int:
        """Atomically do ``a &= value`` on one rank. Not collective, and blocks until it is done.

        Parameters
        ----------
        a, rank, stream
            As for `fetch_add`, which also lists the errors, but `a` must be an integer.
        value : int
            The mask. It may be negative, as ``~4`` is, whatever the dtype.

        Returns
        -------
        int
            The old value.

        Examples
        --------
        >>> bits = world.full(1, 0b111, "uint32", kind="pinned")
        >>> world.fetch_and(bits, ~0b010, world.rank), world.fetch(bits, world.rank)
        (7, 5)
        """
        return int(self._atomic("fetch_and", _AND, a, value, 0, rank, stream))

    def fetch_or(self, a: Array, value: int, rank: int, stream: Any = None) -> int:
        """Atomically do ``a |= value`` on one rank. Not collective, and blocks until it is done.

        Parameters
        ----------
        a, value, rank, stream
            As for `fetch_and`.

        Returns
        -------
        int
            The old value.
        """
        return int(self._atomic("fetch_or", _OR, a, value, 0, rank, stream))

    def fetch_xor(self, a: Array, value: int, rank: int, stream: Any = None) -> int:
        """Atomically do ``a ^= value`` on one rank. Not collective, and blocks until it is done.

        Parameters
        ----------
        a, value, rank, stream
            As for `fetch_and`.

        Returns
        -------
        int
            The old value.
        """
        return int(self._atomic("fetch_xor", _XOR, a, value, 0, rank, stream))
