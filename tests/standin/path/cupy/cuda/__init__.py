"""cupy.cuda: streams, events, graphs and raw memory."""

import threading
import types

from standin import IS_HIP, device, memory

from shmem import _gpu

runtime = types.SimpleNamespace(
    is_hip=IS_HIP,
    getDeviceCount=_gpu.device_count,
    getDevice=lambda: 0,
    getDeviceProperties=lambda index: {
        "multiProcessorCount": _gpu.properties(index)["multiprocessors"],
        "l2CacheSize": (8 if IS_HIP else 50) << 20,
        "sharedMemPerBlock": (64 if IS_HIP else 48) << 10,
        **({} if IS_HIP else {"sharedMemPerBlockOptin": 227 << 10}),
    },
    runtimeGetVersion=_gpu.runtime_version,
    driverGetVersion=_gpu.runtime_version,
    deviceSynchronize=device.synchronize,
    deviceGetPCIBusId=lambda index: _gpu.properties(index)["bus"],
    memGetInfo=lambda: _gpu.memory_info(0),
)
nvtx = types.SimpleNamespace(RangePush=lambda message: None, RangePop=lambda: None)


class Device:
    id = 0
    compute_capability = "90"

    def __init__(self, index=0):
        _gpu.set_device(index)

    def use(self):
        return self

    __enter__ = use

    def __exit__(self, *details):
        pass

    def synchronize(self):
        device.synchronize()


class _Current(threading.local):
    def __init__(self):
        self.streams = []


_current = _Current()


def get_current_stream(device_id=-1):
    return _current.streams[-1] if _current.streams else Stream.null


def current():
    """The queue of the current stream. CuPy has no such name."""
    return device.stream_at(get_current_stream().ptr)


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._event = _gpu.Event(0, not disable_timing)

    def record(self, stream=None):
        self._event.record((stream or get_current_stream()).ptr)

    @property
    def done(self):
        return self._event.done()

    def synchronize(self):
        device.wait(self._event.work)


def get_elapsed_time(start, end):
    return 1e3 * start._event.seconds_until(end._event)


class Graph:
    def __init__(self, actions):
        self._actions = actions

    def launch(self, stream=None):
        for action in [*self._actions, self._actions.copy]:  # the last keeps the graph alive meanwhile
            device.stream_at((stream or get_current_stream()).ptr).add(action)


class _BaseStream:
    def __init__(self, ptr, device_id=-1):
        self.ptr, self.device_id = ptr, device_id

    def __enter__(self):
        _current.streams.append(self)
        return self

    def __exit__(self, *details):
        _current.streams.pop()

    @property
    def done(self):
        return _gpu.is_idle(0, self.ptr)

    def synchronize(self):
        device.stream_at(self.ptr).synchronize()

    def record(self, event=None):
        event = event or Event(disable_timing=True)
        event.record(self)
        return event

    def wait_event(self, event):
        event._event.block(self.ptr)

    def is_capturing(self):
        return _gpu.is_capturing(0, self.ptr)

    def begin_capture(self, mode=None):
        device.stream_at(self.ptr).graph = device.Captured()

    def end_capture(self):
        actions = device.stream_at(self.ptr).graph
        for stream in list(device.streams.values()):
            if stream.graph is actions:
                stream.graph = None
        return Graph(actions)


class ExternalStream(_BaseStream):
    pass


class Stream(_BaseStream):
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=0):
        self._owned = None if null else _gpu.Stream(0, priority, non_blocking)
        super().__init__(0 if null else self._owned.ptr, -1 if null else 0)

    @classmethod
    def from_external(cls, offer):
        stream = cls(null=True)
        stream.ptr = offer.__cuda_stream__()[1]
        return stream


Stream.null = Stream(null=True)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self._owner, self.device_id = ptr, size, owner, max(device_id, 0)


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


def alloc(size):
    return MemoryPointer(memory.device_pool.allocate(size, current()) if size else UnownedMemory(0, 0, None), 0)


def alloc_pinned_memory(size):
    return memory.pinned_pool.allocate(size, None)
