"""A stub of mpi4py for the last rank of a job. Every call completes at once, and is counted.

The other ranks say what this one says, unless `Job.script` has been told otherwise. Being the last rank makes
`Split` answerable: with colour and key as `Group.split` passes them, they fix a strided team.
"""

from __future__ import annotations

import ctypes
import dataclasses
import pickle
import subprocess
import tempfile
import types
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmem._comm import mpi
from shmem._comm.group import digest

RANKS_PER_NODE = 8


@dataclasses.dataclass
class Traffic:
    """What the rank has asked of MPI."""

    messages: int = 0
    """Sent or received point to point. An all-to-all counts as one each way with each peer."""
    collectives: int = 0
    gathered_bytes: int = 0
    """What collectives have delivered to it."""


class _Script(NamedTuple):
    digests: NDArray[np.int64]
    extremes: NDArray[np.int64]
    pickles: NDArray[np.uint8]


class Job:
    """The ranks that are not there."""

    def __init__(self, size: int) -> None:
        self.size, self.rank = size, size - 1
        self.traffic = Traffic()
        self.scripts: dict[tuple[int, ...], _Script] = {}
        with tempfile.NamedTemporaryFile(suffix=".so") as built:
            source = Path(__file__).with_suffix(".c")
            subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", built.name, source], check=True)
            self.native = ctypes.CDLL(built.name)
        self.native_messages = ctypes.c_int64.in_dll(self.native, "messages")
        self.imbalance = ctypes.c_int64.in_dll(self.native, "imbalance")
        """Unless 0, verdicts find that what the ranks send is not what they expect."""
        self.comms = weakref.WeakValueDictionary[int, Comm]()
        """By handle."""
        self.late_polls = 0
        """How often a barrier is tested before the others arrive."""

    def script(self, value_of: Callable[[int], object]) -> None:
        """When this rank gives `value_of(rank)` to a `Group.gather` over the world, each other gives its own."""
        pickles = [pickle.dumps(value_of(rank)) for rank in range(self.size)]
        digests = np.array([digest(data) for data in pickles])
        extremes = np.concatenate([digests.max(0), -digests.min(0)])
        distinct = np.frombuffer(b"".join(dict.fromkeys(pickles)), np.uint8)
        self.scripts[digest(pickles[-1])] = _Script(digests, extremes, distinct)


class Request:
    def __init__(self, polls: int = 0) -> None:
        self._polls = polls

    def __bool__(self) -> bool:
        return self._polls > 0

    def Test(self, status: object = None) -> bool:
        self._polls -= 1
        return self._polls < 0

    @staticmethod
    def Testall(requests: Sequence[Request], statuses: object = None) -> bool:
        return requests.count(_DONE) == len(requests) or sum(request.Test() for request in requests) == len(requests)


_DONE = Request()


class _Ranks(NamedTuple):
    """An MPI group."""

    members: range

    def Translate_ranks(self, ranks: Sequence[int] | None, other: _Ranks) -> list[int]:
        return [other.members.index(self.members[rank]) for rank in ranks or range(len(self.members))]

    def Free(self) -> None:
        pass


def _bytes(spec: Any) -> NDArray[np.uint8]:
    """The memory of one of mpi4py's buffer specifications."""
    return np.frombuffer(spec[0] if isinstance(spec, (tuple, list)) else spec, np.uint8)


def _ignore(*_: object, **__: object) -> None:
    pass


class Comm:
    """`members` are ranks of the world."""

    def __init__(self, job: Job | Comm, members: range = range(0)) -> None:
        self._job: Job = job._job if isinstance(job, Comm) else job
        self._members: range = job._members if isinstance(job, Comm) else members
        self.size, self.rank = len(self._members), len(self._members) - 1
        self._script: _Script | None = None
        self._sent: dict[tuple[int, int], Any] = {}
        self._posted: dict[tuple[int, int], Any] = {}
        self.handle = id(self)
        self._job.comms[self.handle] = self

    Free = free = Set_errhandler = _ignore

    def _collective(self, delivered: int = 0) -> Request:
        self._job.traffic.collectives += 1
        self._job.traffic.gathered_bytes += delivered
        return _DONE

    def Get_group(self) -> _Ranks:
        return _Ranks(self._members)

    def Idup(self) -> tuple[Comm, Request]:
        return Comm(self), self._collective()

    def Split(self, color: int, key: int) -> Comm:
        self._collective()
        return Comm(self._job, self._members[color :: (self.rank - color) // key if key else 1])

    def Split_type(self, kind: int, key: int) -> Comm:
        self._collective()
        return Comm(self._job, self._members[-RANKS_PER_NODE:])

    def Ibarrier(self) -> Request:
        self._collective()
        return Request(self._job.late_polls)

    def Ibcast(self, buffer: Any, root: int = 0) -> Request:
        return self._collective(_bytes(buffer).size)

    def Iallreduce(self, source: Any, target: Any, op: object = None) -> Request:
        MPI, result = mpi.MPI, _bytes(target)
        if source is not MPI.IN_PLACE:
            result[:] = _bytes(source)
        if op == MPI.MAX and result.size == 32:  # perhaps the start of a gather
            words = result.view(np.int64)
            self._script = self._job.scripts.get(tuple(words[:2].tolist())) if self.size == self._job.size else None
            if self._script:
                words[:] = self._script.extremes
        return self._collective(result.size)

    def Iallgather(self, source: Any, target: Any) -> Request:
        rows = _bytes(target).reshape(self.size, -1)
        if self._script:
            rows[:] = self._script.digests.view(np.uint8)
        else:
            rows[:] = rows[-1] if source is mpi.MPI.IN_PLACE else _bytes(source)
        return self._collective(rows.size)

    def Iallgatherv(self, source: Any, target: Any) -> Request:
        assert self._script, "only Group.gather is answered"
        _bytes(target)[:], self._script = self._script.pickles, None
        return self._collective(_bytes(target).size)

    def Ialltoall(self, source: Any, target: Any) -> Request:
        _bytes(target)[:] = _bytes(source)
        self._job.traffic.messages += 2 * (self.size - 1)
        return self._collective(_bytes(target).size)

    def Isend(self, buffer: Any, dest: int, tag: int = 0) -> Request:
        self._job.traffic.messages += 1
        self._sent[dest, tag] = buffer
        self._echo(dest, tag)
        return _DONE

    def Issend(self, buffer: Any, dest: int, tag: int = 0) -> Request:
        """Incomplete at first, so that the sender looks for the peers' messages."""
        self.Isend(buffer, dest, tag)
        return Request(1)

    def Irecv(self, buffer: Any, source: int, tag: int = 0) -> Request:
        self._job.traffic.messages += 1
        self._posted[source, tag] = buffer
        self._echo(source, tag)
        return _DONE

    Recv = Irecv

    def _echo(self, peer: int, tag: int) -> None:
        """A peer returns each message."""
        if (peer, tag) in self._sent and (peer, tag) in self._posted:
            memoryview(self._posted.pop((peer, tag)))[:] = self._sent.pop((peer, tag))

    def Iprobe(self, source: int = -1, tag: int = -1, status: Any = None) -> bool:
        for peer, sent_tag in self._sent:
            if sent_tag == tag and source in (peer, -1):
                status.source, status.count = peer, _bytes(self._sent[peer, tag]).size
                return True
        return False


class _Self:
    """COMM_SELF, whose attribute's deletion is the hook for MPI's finalisation."""

    def Create_keyval(self, delete_fn: Callable[..., object]) -> int:
        self._delete = delete_fn
        return 0

    def Delete_attr(self, key: int) -> None:
        self._delete(self, key, True)

    Set_attr = _ignore


class _Handle:
    """A window or an info object, whose methods do nothing."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return _ignore


def host_of(rank: int) -> str:
    return f"node{rank // RANKS_PER_NODE:05}"


def install(size: int) -> Job:
    """Replace the parts of mpi4py that shmem calls, for the rest of this process. MPI itself is never started."""
    MPI, job, own = mpi.unstarted(), Job(size), _Self()

    def make_window(*arguments: object) -> _Handle:
        job.traffic.collectives += 1
        return _Handle()

    def on_goodbye(comm: int, greeting: int, nbytes: int, peer: int, tag: int) -> None:
        """Python receives the answers to these."""
        job.comms[comm]._sent[peer, tag] = ctypes.string_at(greeting, nbytes)

    signature = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_int)
    callback = vars(job.native)["kept"] = signature(on_goodbye)
    ctypes.c_void_p.in_dll(job.native, "on_goodbye").value = ctypes.cast(callback, ctypes.c_void_p).value
    functions = [ctypes.cast(job.native[name], ctypes.c_void_p).value for name in ("isend", "irecv", "test")]
    vars(mpi)["_functions"] = lambda: [*functions, 0]  # no wait lasts, so native code never probes
    vars(MPI).update(
        COMM_WORLD=Comm(job, range(size)),
        COMM_SELF=own,
        Comm=own,
        Intracomm=Comm,
        Request=Request,
        Status=types.SimpleNamespace,
        Win=types.SimpleNamespace(Create=make_window),
        Info=types.SimpleNamespace(Create=lambda *_: _Handle()),
        Is_initialized=lambda: True,
        Is_thread_main=lambda: True,
        Query_thread=lambda: MPI.THREAD_MULTIPLE,
        Get_processor_name=lambda: host_of(job.rank),
    )
    return job
