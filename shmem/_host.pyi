"""The host module (native/python/host_*.cpp)."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

_T = TypeVar("_T")
_Region = tuple[int, Shape, int]
_Places = Sequence[tuple[int, int]]
_Maker = Callable[..., steps.Step]

class Shape:
    """Strided memory as a byte sequence in C order. `ValueError` past the limit on dimensions."""

    def __init__(self, extents: Sequence[int], strides: Sequence[int], itemsize: int, origin: int, /): ...
    @property
    def origin(self) -> int: ...
    @property
    def contiguous(self) -> bool: ...
    def tobytes(self) -> bytes: ...

class Exchange:
    flat_blocks: int
    def __init__(
        self,
        place: int,
        traffic: Sequence[int],
        flags: int,
        counted: bool,
        dst_shape: Shape,
        src_shape: Shape,
        boxes: int,
        box_count: int,
        reduction: tuple[int, int],
        /,
    ): ...
    def set_tiles(self, address: int, count: int, /) -> None: ...
    def bind(self, signature: tuple[int, int, int, int], flags: int, dst: int, src: int, /) -> None: ...

def weight(sender: int, receiver: int, nbytes: int, /) -> int:
    """What these bytes add to the sender's balance, and take from the receiver's."""

class Heard:
    signature: tuple[int, int, int, int]
    flags: int
    sent: int
    expected: int

class Geometry:
    def __init__(self, rank: int, size: int, inline_bytes: int, chunk_bytes: int, /): ...
    mailbox_bytes: int
    scratch_bytes: int

class Placement:
    def __init__(self, base: int, here: Sequence[int], there: Sequence[int], /): ...

class Atlas:
    def add(
        self, start: int, nbytes: int, common: int, team: int, direct_atomics: bool, placement: Placement, /
    ) -> None: ...
    def set_carved(self, start: int, /) -> None: ...
    def remove(self, start: int, /) -> None: ...
    def find(self, address: int, nbytes: int, /) -> int:
        """The start of the allocation that holds the range, or 0."""

class Roster:
    def __init__(self, geometry: Geometry, ranks: Sequence[int], seats: Sequence[int], atlas: Atlas, /): ...

class Mover: ...

class Channel:
    def __init__(
        self,
        roster: Roster,
        mailboxes: Sequence[int],
        scratches: Sequence[int],
        mover: Mover | None,
        streaming_bytes: int,
        sequence: int = 0,
    ): ...
    def start(self, exchange: Exchange, /) -> None: ...
    def advance(self) -> int: ...
    def revoke(self, op: int, flags: int, /) -> None: ...
    def restore(self) -> None: ...
    @property
    def revoked(self) -> bool: ...
    tag: int
    def set_neighbours(self, places: Sequence[int], /) -> None: ...
    def missing(self) -> list[int]: ...
    def heard(self) -> list[Heard]: ...

class Intake: ...

class NumpyIntake(Intake):
    def __init__(
        self, encode_dtype: Callable[[Any], int], find_stream: Callable[[object], object], labelled_type: type, /
    ): ...

class Alarm:
    """Tells quickly whether any team of a device has an error that no call has raised yet."""

    def __init__(self, failed_requests: list[Any], /): ...
    def watch(self, word: int, /) -> None: ...
    def unwatch(self, word: int, /) -> None: ...
    def rings(self) -> bool: ...

class Communicator:
    def __init__(self, functions: Sequence[int], comm: int, byte: int, /): ...

class Verdicts:
    """See native/engine/verdicts.h."""

    tag: int
    count: int
    mid_call: bool
    revoked: bool
    def __init__(self, comm: Communicator, rounds: Sequence[tuple[list[int], list[int]]], capacity: int, /): ...
    @property
    def envelope_tag(self) -> int: ...
    def inbox(self, number: int, /) -> int: ...
    def tally(self) -> tuple[int, int, int, bool]:
        """The flags of the latest verdict, and the rank, the operation and the lack of memory of its culprit."""

    def withdraw(self, flags: int, culprit: int, op: int, is_out_of_memory: bool, /) -> None: ...
    def set_neighbours(self, ranks: Sequence[int], /) -> None: ...
    def greetings(self) -> list[tuple[int, ...]]: ...
    def say_goodbye(self, op: int, flags: int, /) -> None: ...
    def Test(self) -> bool:
        """Whether all its messages are complete."""

class Device:
    """See native/engine/device.h."""

    def hold(self, stream: int, owner: object, first: object, second: object = None, /) -> None: ...
    def precede(self, stream: int, /) -> None: ...
    def reap(self) -> bool: ...

class QueuedChannel: ...

class StreamMover(Mover):
    def __init__(self, device: Device, /): ...

class steps:
    """A module with a function for each kind of step in native/engine. See native/python/host_engine.cpp."""

    class Step: ...

    copy: _Maker
    fold: _Maker
    add_boxes: _Maker
    launch: _Maker
    transform: _Maker
    await_stream: _Maker
    switch_stream: _Maker
    callback: _Maker
    begin: _Maker
    finish: _Maker
    together: _Maker
    host_exchange: _Maker
    push: _Maker
    kernel_exchange: _Maker
    vote: _Maker
    greet: _Maker
    messages: _Maker

class Program:
    def __init__(self, steps: Sequence[steps.Step], places: _Places, signature: Sequence[int], /): ...

class Executor:
    """See native/engine/executor.h."""

    position: int
    progress: int
    running: bool
    def __init__(
        self,
        device: Device | None,
        verdicts: Verdicts | None,
        comm: Communicator | None,
        high: int,
        side: int,
        crowded: bool,
        /,
    ): ...
    def start(
        self,
        program: Program,
        places: _Places,
        signature: Sequence[int],
        flags: int,
        stream: object,
        captured: bool,
        held: object,
        /,
    ) -> None: ...
    def advance(self, patient: bool, /) -> int: ...
    def go_to(self, step: int, /) -> None: ...
    def replace(self, program: Program, /) -> None: ...
    def stop(self) -> None: ...
    def hold(self) -> None: ...
    def missing(self) -> list[int]: ...
    def addresses(self) -> list[int]: ...
    def Test(self) -> bool:
        """Whether MPI has finished with a run that was given up."""

class ProgramCache:
    """See native/engine/cache.h."""

    def __init__(self, per_operation: int, per_object: int, /): ...
    def find(self, owner: int, key: bytes, /) -> Any: ...
    def add(self, owner: int, key: bytes, program: object, /) -> None: ...
    def forget(self, owner: int, /) -> None: ...
    def clear(self) -> None: ...

def repeating(method: Callable[..., None], op: int, arrays: int, usual: object, stream_at: int, /) -> Any: ...

class Entry:
    """See native/python/entry.h."""

    open: bool
    caller: int
    only_thread: int
    def __init__(
        self,
        engine: object,
        requests: list[Any],
        intake: Intake,
        cache: ProgramCache,
        executor: Executor,
        atlas: Atlas,
        alarm: Alarm,
        counts: Any,
        /,
    ): ...
    @property
    def busy(self) -> bool: ...
    def guard(self, kind: int, function: Callable[[], _T], outer: bool, /) -> _T: ...
    def run(
        self, op: int, owner: int, dst: object, src: object, argument: object, stream: object, prepare: object, /
    ) -> Any: ...
    def repeat(self, op: int, owner: int, dst: object, src: object, argument: object, stream: object, /) -> bool: ...
    def find(
        self, op: int, owner: int, dst: object, src: object, argument: object, /
    ) -> tuple[Any, list[int]] | None: ...
    def remember(
        self, op: int, owner: int, dst: object, src: object, argument: object, program: object, held: object, /
    ) -> None: ...

class OneSided:
    open: bool
    def __init__(
        self, atlas: Atlas, encode_dtype: Callable[[Any], int], seats: Sequence[int], lineage: Sequence[int], /
    ): ...
    def put(self, dst: object, src: object, rank: object, stream: object, /) -> bool: ...
    def get(self, dst: object, src: object, rank: object, stream: object, /) -> bool: ...
    def atomic(self, op: int, a: object, value: object, expected: object, rank: object, /) -> int | None: ...

class SharedMemory:
    def __init__(self, descriptor: int, nbytes: int, /): ...
    @property
    def address(self) -> int: ...

def advise_huge_pages(address: int, nbytes: int, /) -> int: ...
def copy(moves: list[tuple[_Region, _Region, int]], /) -> None: ...
def take_rows(to: int, source: int, pitch: int, width: int, count: int, index: int, listed: int, /) -> None:
    """Packs rows. See `RowChoice` in native/host/host_copy.h."""

def put_rows(to: int, source: int, pitch: int, width: int, count: int, index: int, listed: int, /) -> None:
    """The inverse of `take_rows`."""

def vector_sizes() -> list[int]:
    """In bytes, of the FFT kernels that this processor can run. The widest is first."""

def sweep_clouds(work: str, kind: Sequence[int], sweep: bytes, field: int, x: int, values: int, /) -> int:
    """The last three are addresses. Returns the first row whose cloud does not fit, at which it stops, or -1."""

def fill_normal(out: int, itemsize: int, noise: int, /) -> None:
    """Fills the floats at address `out`. `noise` is the address of the struct of shmem/layout/noise.h."""

def find_owners(
    ranks: int, rows: int, dtype: str, shape: Sequence[int], strides: Sequence[int], lookup: int, is_wide: bool, /
) -> None:
    """`ranks`, `rows` and `lookup` are addresses. The last is of the structs of shmem/layout/owners.h."""

_StripPlace = tuple[int, int, int]

class Strips:
    """Steps that run on each strip of so many elements. A place is as in native/python/host_strips.cpp.

    Arrays are named by their numbers in `run`. Nothing is checked, and the places must stay alive.
    """

    def __init__(self, length: int, /) -> None: ...
    def load(self, to: _StripPlace, array: int, itemsize: int, /) -> None: ...
    def store(self, array: int, source: _StripPlace, itemsize: int, /) -> None: ...
    def copy(self, to: _StripPlace, source: _StripPlace, itemsize: int, /) -> None: ...
    def apply(self, ufunc: Any, loop: int, places: Sequence[_StripPlace], /) -> None:
        """Calls that one of `ufunc.types`."""

    def fold(self, ufunc: Any, loop: int, array: int, source: _StripPlace, itemsize: int, /) -> None:
        """Reduces each strip into its own element of a contiguous array."""

    def call(self, function: Callable[[], object], /) -> None: ...
    def run(self, shape: Sequence[int], addresses: Sequence[int], strides: Sequence[int], /) -> None:
        """`strides` has a row for each array that is loaded or stored."""

def atomic(address: int, width: int, op: int, value: int, expected: int, /) -> int: ...
def fence() -> None: ...
def sched_yield() -> int:
    """Gives up the core and the GIL. `os.sched_yield` keeps the GIL on older Pythons."""

def can_reduce(dtype: int, reduction: int, /) -> bool: ...
def exit_after(seconds: float, status: int, message: str, from_finalisation: bool = False) -> None:
    """Ends the process, if it is still there by then. See native/host/process_exit.cpp."""

def divert_exits(on_exit: Callable[[SystemExit], int], /) -> None: ...
def exit_before_mpi(status: int, /) -> None: ...
