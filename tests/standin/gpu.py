"""shmem._gpu, as shmem/_gpu.pyi describes it. The host's channel does the work of the exchange kernel."""

import ctypes
import functools
import operator
import os
import time
import weakref

import numpy as np

from shmem import _host
from shmem._protocol.signature import Flag
from shmem.errors import DeviceError, OutOfMemoryError
from standin import BACKEND, IS_HIP, SHARING, build, device, memory

adapters = build.adapters()

MAX_KERNEL_RANKS = 64
STATE_BYTES = 1024
_WAITING, _FAILED = 1, 2
_KINDS = ("device", "pinned", "managed", "device")
_EXPORTABLE = 3
_NO_ALIAS = (1 << 64) - 1
_COMPARISONS = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge
_libc = ctypes.CDLL(None)
_libc.mremap.restype = ctypes.c_void_p


def device_count():
    return 1


def runtime_version():
    return 70200000 if IS_HIP else 13000


def properties(index):
    gpu = os.getpid() if SHARING == "none" else 0
    return {
        "name": f"stand-in for a {BACKEND} GPU",
        "bus": f"{gpu >> 8:04x}:{gpu & 255:02x}:00.0",
        "multiprocessors": 8,
        "integrated": False,
        "pageable_access": False,
        "shareable": False,
        "priority_range": (1, -1) if IS_HIP else (0, -5),
        "supports_double": True,
    }


def memory_info(index):
    return memory.TOTAL - memory.used(), memory.TOTAL


def synchronize(index):
    device.synchronize()


def is_idle(index, stream):
    stream = device.stream_at(stream)
    return device.is_done(stream.last())


def is_capturing(index, stream):
    return device.stream_at(stream).graph is not None


def capture_number(index, stream):
    return device.stream_at(stream).graph.number


class GraphLife:
    def __init__(self, index, stream):
        self._graph = weakref.ref(device.stream_at(stream).graph)

    def ended(self):
        return self._graph() is None and not IS_HIP


def set_device(index):
    if index:
        raise DeviceError(f"{BACKEND}SetDevice failed: invalid device ordinal")


def load_kernels(index):
    return 3


def locate(index, address):
    return memory.locate(address)


def advise_coarse_grain(index, address, nbytes):
    pass


def transfer(index, moves, stream):
    """A single contiguous move may touch pageable memory."""
    if len(moves) == 1 and all(shape.contiguous for _, shape, _ in moves[0][:2]):
        device.stream_at(stream).add(lambda: _host.copy(moves))
    else:
        copy(index, moves, stream)


def fill(index, to, byte, nbytes, stream):
    def run():
        one = ctypes.c_uint8(byte)
        memory.check_reachable(to[0] + to[1].origin)
        if to[1].contiguous:
            ctypes.memset(to[0] + to[1].origin + to[2], byte, nbytes)
        else:
            _host.copy([(to, (ctypes.addressof(one), _host.Shape([nbytes], [0], 1, 0), 0), nbytes)])

    if nbytes:
        device.stream_at(stream).add(run)


def copy(index, moves, stream):
    def run():
        for *regions, _ in moves:
            for address, shape, start in regions:
                memory.check_reachable(address + shape.origin + start * shape.contiguous)
        _host.copy(moves)

    moves = [move for move in reversed(moves) if move[2]]  # they run side by side, so in no promised order
    return device.stream_at(stream).add(run)


def atomic(index, word, width, op, value, expected, result, repeat, stream):
    def run():
        memory.check_reachable(word)
        for _ in range(repeat):
            old = _host.atomic(word, width, op, value, expected)
        if result:
            memory.check_reachable(result)
            ctypes.c_uint64.from_address(result).value = old

    device.stream_at(stream).add(run)


class Stream:
    def __init__(self, index, priority, non_blocking):
        self.ptr, self.priority = device.Stream(priority, not non_blocking).ptr, priority

    def __del__(self, streams=device.streams):
        del streams[self.ptr]


class Event:
    def __init__(self, index, timing=False, blocking=False):
        self.work, self._timing, self._captured_on = None, timing, None

    def record(self, stream):
        stream = device.stream_at(stream)
        self.work, self._captured_on = stream.add(), stream if stream.graph is not None else None

    def block(self, stream):
        stream = device.stream_at(stream)
        if self._captured_on:
            stream.graph = self._captured_on.graph  # it joins the capture
        elif self.work and stream.graph is not None:
            raise DeviceError("dependency created on uncaptured work in another stream")
        stream.add(after=[self.work])

    def done(self):
        if self._captured_on:
            raise DeviceError("operation not permitted on an event last recorded in a capturing stream")
        return device.is_done(self.work)

    def seconds_until(self, later):
        if not all(event._timing and event.work and event.work.finished for event in (self, later)):
            raise DeviceError(f"{BACKEND}EventElapsedTime failed: device not ready, or invalid resource handle")
        return later.work.finished - self.work.finished


def Device(index):
    return adapters.Device(Gpu())


class Gpu:
    """As `Device` in native/engine/device.h."""

    copy, transfer, is_idle, new_marker = (
        staticmethod(functools.partial(f, 0)) for f in (copy, transfer, is_idle, Event)
    )

    def __init__(self):
        self._holds = []

    def fold(self, dtype, op, out, sources, nbytes, stream):
        def run():
            for address in out, *sources:
                memory.check_reachable(address)
            adapters.fold(dtype, op, out, sources, nbytes)

        device.stream_at(stream).add(run)

    def launch(self, function, grid, block, shared_bytes, addresses, stream):
        kernel = device.kernels[function]
        values = [np.void(ctypes.string_at(at, n)) for at, n in zip(addresses, kernel.argument_bytes(), strict=True)]
        device.stream_at(stream).add(kernel.bind(grid, block, values, shared_bytes))

    def hold(self, stream, objects):
        event = Event(0)
        event.record(stream)
        self._holds.append((event, objects))
        while self._holds[0][0].work and self._holds[0][0].work.finished and len(self._holds) > 1:
            self._holds.pop(0)

    def precede(self, stream):
        for event, _ in self._holds[-1:]:
            event.block(stream)

    def reap(self):
        for hold in list(self._holds):
            if hold[0].done() and hold in self._holds:
                self._holds.remove(hold)
        return not self._holds


class Memory:
    def __init__(self, address, free, descriptor=None):
        self.address, self._free, self._descriptor = address, free, descriptor

    @staticmethod
    def allocate(index, origin, nbytes):
        if nbytes > memory_info(index)[0]:
            raise OutOfMemoryError(f"{BACKEND}Malloc failed: out of memory")
        descriptor = None
        if origin == _EXPORTABLE:
            descriptor = os.memfd_create("stand-in")
            os.ftruncate(descriptor, nbytes)
        pages = memory.Pages(_KINDS[origin], nbytes, -1 if descriptor is None else descriptor)
        memory.poison(pages.address, nbytes)
        return Memory(pages.address, pages.close, descriptor)

    @staticmethod
    def open(index, handle):
        if handle.startswith(b"/proc/%d/" % os.getpid()) or not os.path.exists(handle):
            raise DeviceError(f"{BACKEND}IpcOpenMemHandle failed: invalid argument")
        with open(handle, "r+b") as file:
            pages = memory.Pages("device", os.path.getsize(handle), file.fileno())
        return Memory(pages.address, pages.close)

    @staticmethod
    def register(index, address, nbytes):
        """As on AMD, kernels may find it at another address."""
        size = ctypes.c_size_t(nbytes)
        alias = _libc.mremap(ctypes.c_void_p(address), ctypes.c_size_t(0), size, 1) if IS_HIP else _NO_ALIAS
        alias = address if alias == _NO_ALIAS else alias  # only shared memory can be mapped twice
        for start in {address, alias}:
            memory.declare(start, nbytes, "pinned", alias)

        def unregister():
            if device is None:  # Python is exiting
                return
            if not device.is_inside_work():
                device.synchronize()
            for start in {address, alias}:
                memory.forget(start)
            if alias != address:
                _libc.munmap(ctypes.c_void_p(alias), size)

        return Memory(address, unregister)

    def export(self):
        return b"/proc/%d/fd/%d" % (os.getpid(), self._descriptor)

    def release(self, close=os.close):
        free, self._free = self._free, None
        if free:
            free()
            if self._descriptor is not None:
                close(self._descriptor)

    __del__ = release


class Channel(adapters.Channel):
    """Keeps the state that native/kernels/kernels.h gives a channel."""

    _waiting = 0, []

    def __init__(self, index, roster, mailboxes, state, ungated, most, one_gpu, timeout):
        super().__init__()
        behind = adapters.geometry(roster).mailbox_bytes
        self._channel = _host.Channel(roster, mailboxes, [at + behind for at in mailboxes], None, 1 << 62)
        self._timeout, self._neighbours = timeout, []
        self._words = (ctypes.c_uint32 * 3).from_address(state)  # sequence, failed, broken
        self._operations, self._faults, self._answer = set(), [], (False, [])
        self._alarm, self._failures, self.exchanges, self.tag = ctypes.c_uint32(), set(), 0, 0
        self.alarm = ctypes.addressof(self._alarm)
        self._failed, self._aborted, self._stall = False, False, None

    def set_neighbours(self, places):
        self._neighbours = places

    def launch(self, exchange, op, flags, stream, captured):
        if not captured:
            self.exchanges += 1
            self._operations.add(op)
        arguments = exchange, op, flags, self._neighbours, self.tag, 0 if captured else self.exchanges
        device.stream_at(stream).add(lambda: self._exchange(*arguments))

    def succeeded(self):
        return not self._stall and not self._answer[0]

    def revoke(self, op, flags, stream):
        def run():
            if not self._stall:
                self._channel.revoke(op, flags)
                self._failed = self._words[1] = True

        device.stream_at(stream).add(run)

    def restore(self):
        self._channel.restore()

    def _exchange(self, exchange, op, flags, neighbours, tag, number):
        if self._stall or (self._failed and flags & Flag.CONTINUES):
            return
        self._channel.set_neighbours(neighbours)
        self._channel.tag = tag
        self._channel.start(exchange)
        began = time.monotonic()
        while (status := self._channel.advance()) == _WAITING:
            if self._gives_up(began, op, self._channel.missing):
                return
            self._waiting = op, self._channel.missing()
            yield
        self._waiting = 0, []
        self._failed = self._words[1] = status == _FAILED
        if self._failed:
            self._failures.add(number)
        if flags & Flag.AWAITED:
            self._answer = self._failed, self._channel.heard()
        elif self._failed and not flags & Flag.BAD:
            self._faults.append((number, self._channel.heard()))
            self._alarm.value = 1

    def _gives_up(self, began, op, missing):
        late = time.monotonic() - began > self._timeout
        if not self._stall and (late or self._aborted):
            self._stall, self._words[2], self._alarm.value = (late, op, missing()), 1, 1
        return self._stall

    def wait_until(self, word, width, signed, comparison, value, stream):
        def number(bits):
            return int.from_bytes((bits % (1 << 8 * width)).to_bytes(width, "little"), "little", signed=signed)

        def run():
            memory.check_reachable(word)
            began = time.monotonic()
            while not _COMPARISONS[comparison](number(_host.atomic(word, width, 0, 0, 0)), number(value)):
                if self._gives_up(began, 0, list):
                    return
                yield

        device.stream_at(stream).add(run)

    def has_run(self, op):
        return op in self._operations

    def abort(self):
        self._aborted = True

    def answer(self):
        return self._answer

    def has_failed(self, number):
        return number in self._failures

    def faults(self):
        return len(self._faults), *(self._faults or [(0, [])])[0]

    def take_faults(self):
        self._alarm.value, self._faults = 0, []

    def waiting(self):
        return self._waiting

    def stall(self):
        return self._stall


def Intake(index, encode_dtype, find_stream, array_type, labelled_type, current_stream):
    def address_of(array):
        return array.data.ptr if type(array) in (array_type, labelled_type) else None

    def uncaptured(given):
        stream = current_stream(index) if given is None else find_stream(given)
        return None if stream is None or is_capturing(index, stream.ptr) else stream

    return adapters.Intake(encode_dtype, address_of, uncaptured)
