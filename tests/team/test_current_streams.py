"""With no `stream=`, a call is ordered before and after on the current stream of the framework that owns its arrays.

Each test runs with PyTorch and with a double of it. The work around a call is CuPy's, queued on the owner's stream.
"""

import contextlib
import sys
import time
import types

import numpy as np
import pytest
import tensor_double
from support import all_direct, assert_same, delay, pattern, poisoned, upload

import shmem

pytestmark = pytest.mark.gpu

LATE = 0.01  # seconds
STREAMS = [("side", "default"), ("default", "side"), ("side", "side")]
"""PyTorch's current stream, and CuPy's."""


@pytest.fixture(params=["torch", "double"])
def framework(request, world, monkeypatch):
    if request.param == "double":
        monkeypatch.setitem(sys.modules, "torch", tensor_double.module(world.device))
        return sys.modules["torch"]
    return gpu_torch()


def gpu_torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch for a GPU")
    torch.cuda.init()
    return torch


@contextlib.contextmanager
def current(world, torch, theirs, ours):
    """Gives PyTorch and CuPy each their default stream or a new one, and yields CuPy's names for the two."""
    cuda = world.device.xp.cuda
    streams = [cuda.Stream(non_blocking=True) if kind == "side" else cuda.Stream.null for kind in (theirs, ours)]
    chosen = torch.cuda.ExternalStream(streams[0].ptr) if theirs == "side" else torch.cuda.default_stream()
    world.device.synchronize()
    try:
        with torch.cuda.stream(chosen), streams[1]:
            yield streams
    finally:
        world.device.synchronize()


def write_late(world, stream, array, values, seconds=LATE):
    with stream:
        delay(world.device, seconds * (1 + world.rank))
        array[...] = values


def read(world, stream, array):
    """What that stream sees next, whatever the others do."""
    with stream:
        return world.device.to_host(array.copy())


@pytest.fixture(scope="module")
def tools(world):
    """Every block that they take has the shape (4, 4 * size), except the columns'."""
    n = 4 * world.size
    rows, columns = (shmem.Layout(world, (n, n), grid) for grid in [(0, 1), (1, 0)])
    with shmem.fft.Plan(world, (n, n), "c8", grid=rows, output_grid=rows) as plan:
        yield types.SimpleNamespace(
            world=world,
            shape=rows.shape,
            rows=rows,
            columns=columns,
            plan=plan,
            transpose=shmem.Transpose(rows, columns, "c8"),
            halo=shmem.Halo(shmem.Layout(world, (2 * world.size, n), (0, 1)), (1, 0), "c8"),
            spare=rows.zeros("c8"),
            counts=[16] * world.size,
        )


TWO_ARRAYS = {
    "alltoall": lambda t, dst, src: t.world.alltoall(dst, src),
    "alltoallv": lambda t, dst, src: t.world.alltoallv(dst, src, t.counts, t.counts),
    "allreduce": lambda t, dst, src: t.world.allreduce(dst, src),
    "ialltoall": lambda t, dst, src: t.world.ialltoall(dst, src).wait(),
    "iallreduce": lambda t, dst, src: t.world.iallreduce(dst, src).wait(),
    "transpose": lambda t, dst, src: t.transpose(dst, src),
    "forward": lambda t, dst, src: t.plan.forward(src, dst),
    "convolve": lambda t, dst, src: t.plan.convolve(src, src, dst),
    "resample": lambda t, dst, src: t.plan.resample(src, t.plan, dst),
    "get": lambda t, dst, src: t.world.get(dst, src, t.world.rank),
    "put": lambda t, dst, src: t.world.put(dst, src, t.world.rank),
    "copy": lambda t, dst, src: t.world.device.copy(dst, src),
}
IN_PLACE = {
    "broadcast": lambda t, a, _: t.world.broadcast(a, t.world.size - 1),
    "update": lambda t, a, _: t.halo.update(a),
    "iupdate": lambda t, a, _: t.halo.iupdate(a).wait(),
    "accumulate": lambda t, a, _: t.halo.accumulate(a),
    "update of a tuple": lambda t, a, _: t.halo.update((t.spare, a)),
    "memset": lambda t, a, _: t.world.device.memset(a, 1),
}


@pytest.mark.parametrize("call", [*TWO_ARRAYS, *IN_PLACE])
def test_each_array_is_ordered_on_its_owner_s_stream(world, tools, framework, call):
    run, xp = (TWO_ARRAYS | IN_PLACE)[call], world.device.xp
    src = world.empty(tools.shape, "c8")
    dst = src if call in IN_PLACE else world.empty(tools.columns.shape if call == "transpose" else tools.shape, "c8")
    values = upload(world, pattern(tools.shape, "c8", world.rank))
    src[...] = values
    run(tools, dst, src)
    expected = world.device.to_host(dst)
    assert np.isfinite(expected).all()

    for kinds in STREAMS:
        for tensors in [(True, True)] if dst is src else [(True, True), (True, False), (False, True)]:
            src[...] = dst[...] = xp.nan
            with current(world, framework, *kinds) as (theirs, ours):
                arguments = [
                    framework.from_dlpack(a) if wrap else a for a, wrap in zip((dst, src), tensors, strict=True)
                ]
                reader, writer = (theirs if wrap else ours for wrap in tensors)
                write_late(world, writer, src, values)
                if dst is not src:
                    write_late(world, reader, dst, xp.nan, LATE / 2)
                run(tools, *arguments)
                if dst is not src:
                    with writer:
                        src[...] = xp.nan
                np.testing.assert_array_equal(read(world, reader, dst), expected, f"{kinds}, {tensors}")
            world.barrier()


@pytest.mark.parametrize("kinds", STREAMS, ids="-".join)
def test_a_new_array_is_ready_on_both_streams(world, tools, framework, kinds):
    src, ranks = world.empty(tools.shape, "c8"), world.empty(4, "i8")
    cells, plan, right = world.empty((1, 2), "i8"), tools.plan, (world.rank + 1) % world.size
    values, arriving = (pattern(tools.shape, "c8", rank % world.size) for rank in (world.rank, world.rank - 1))
    uploaded = upload(world, values)
    spectrum = world.device.to_host(plan.forward(uploaded))
    x, point = world.empty((1, 2), "f4"), upload(world, np.array([2 * world.rank, 0], "f4"))

    def there_and_back(tensor):
        field = world.device.xp.zeros(tools.halo.shape, "c8")
        tools.halo.deposit(field, tensor, 2j, order=1)
        return tools.halo.interpolate(field, tensor, order=1)

    for array, given, call, expected in [
        (src, uploaded, plan.forward, spectrum),
        (src, uploaded, lambda tensor: world.migrate([right] * 4, tensor)[0], arriving),
        (ranks, right, lambda tensor: world.migrate(tensor, uploaded)[0], arriving),
        (src, uploaded, lambda tensor: world.device.resize(tensor, tools.shape), values),
        (cells, 4 * right, tools.rows.owner, np.array([right])),
        (x, point, tools.halo.layout.locate, np.array([world.rank])),
        (x, point, there_and_back, np.array([2j])),
    ]:
        for reader in range(2):
            world.device.memset(array, 0xFF)
            with current(world, framework, *kinds) as streams:
                tensor = framework.from_dlpack(array)
                write_late(world, streams[0], array, given)
                result = call(tensor)
                np.testing.assert_array_equal(read(world, streams[reader], result), expected)
            world.barrier()


@pytest.mark.parametrize("kinds", STREAMS, ids="-".join)
def test_the_host_reads_a_tensor_after_its_stream(world, tools, framework, kinds, tmp_path):
    rows, device, xp = tools.rows, world.device, world.device.xp
    whole, path = pattern(rows.global_shape, "c8", 5), world.comm.bcast(tmp_path / "field.npy")
    block, everything, counts = rows.empty("c8"), xp.empty(whole.shape, "c8"), xp.empty(world.size, "i8")
    word, uploaded = world.empty(1, "i8"), upload(world, whole)

    def saved(tensor):
        rows.save(path, tensor)
        return np.load(path)

    for array, given, call, expected in [
        (everything, uploaded, device.to_host, whole),
        (everything, uploaded, lambda tensor: device.to_host(rows.scatter(tensor)), whole[rows.slices]),
        (everything, uploaded, lambda tensor: device.to_host(world.full(whole.shape, tensor)), whole),
        (block, uploaded[rows.slices], rows.gather, whole),
        (block, uploaded[rows.slices], saved, whole),
        (counts, world.rank + 1, world.receive_counts, np.arange(world.size) + 1),
        (word, 7, lambda tensor: world.fetch(tensor, world.rank), 7),
        (word, 7, lambda tensor: world.test(tensor, "==", 7), True),
    ]:
        device.memset(array, 0xFF)
        with current(world, framework, *kinds) as (theirs, _):
            tensor = framework.from_dlpack(array)
            write_late(world, theirs, array, given)
            np.testing.assert_array_equal(call(tensor), expected)
        world.barrier()

    with current(world, framework, *kinds) as (theirs, _):
        tensor = framework.from_dlpack(block)
        write_late(world, theirs, block, xp.nan)
        rows.load(path, tensor)
        np.testing.assert_array_equal(read(world, theirs, block), whole[rows.slices])


def need_direct(world):
    if not all_direct(world):
        pytest.skip("needs loads and stores to every rank")


@pytest.mark.parametrize("kinds", STREAMS, ids="-".join)
@pytest.mark.parametrize("way", ["put and sync", "put and a later barrier", "put and quiet", "store", "signal"])
def test_a_tensor_s_put_is_completed_like_any_other(world, framework, kinds, way):
    need_direct(world)
    right, left = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    dst, src = (poisoned(world, 1000, "f4", symmetric=True) for _ in range(2))
    flag, values = world.zeros(1, "i8"), upload(world, pattern(1000, "f4", world.rank))
    with current(world, framework, *kinds) as (theirs, _):
        tensors = [framework.from_dlpack(a) for a in (dst, src, flag)]
        write_late(world, theirs, world.peer(dst, right) if way == "store" else src, values)
        if way == "signal":
            world.put_signal(*tensors, 1, right)
            world.wait_until(flag if kinds[0] == "side" else tensors[2], "==", 1)
        elif way != "store":
            world.put(*tensors[:2], right)
        if way == "put and quiet":
            world.quiet()
            world.comm.Barrier()
        elif way == "put and a later barrier":
            with framework.cuda.stream(framework.cuda.default_stream()):
                world.barrier()
        elif way != "signal":
            world.sync()
        np.testing.assert_array_equal(read(world, theirs, dst), pattern(1000, "f4", left))
    world.barrier()


def test_a_request_s_wait_orders_the_stream_that_is_current_then(world, framework):
    a, xp = world.full(1000, np.nan, "f4"), world.device.xp
    later = xp.cuda.Stream(non_blocking=True)
    with current(world, framework, "side", "default") as (theirs, _):
        tensor = framework.from_dlpack(a)
        write_late(world, theirs, a, 1)
        request = world.iallreduce(tensor, tensor)
        with framework.cuda.stream(framework.cuda.ExternalStream(later.ptr)):
            request.wait()
        np.testing.assert_array_equal(read(world, later, a), np.full(1000, world.size, "f4"))


def test_tensors_on_a_side_stream_do_not_wait_for_the_default_one(world, framework):
    """The default stream is held up by a signal that the host sets later."""
    if not world.kernels_can_wait:
        pytest.skip("needs GPU kernels that run side by side")
    dst, src, flag = world.zeros(4), world.full(4, 2.0), world.zeros(1, "i8", kind="pinned")
    world.get(dst, src, world.rank)  # loading a kernel may wait for the device
    for attempt in range(1, 5):  # a stream may share its hardware queue with the default one
        with current(world, framework, "side", "default") as (theirs, ours):
            tensors, deadline = [framework.from_dlpack(a) for a in (dst, src)], time.monotonic() + 1
            world.wait_until(flag, "==", attempt, ours)
            try:
                world.get(*tensors, world.rank)
                while not (overtook := theirs.done) and time.monotonic() < deadline:
                    time.sleep(0.001)
            finally:
                flag[0] = attempt
        if overtook:
            break
    world.barrier()
    assert overtook


@pytest.mark.parametrize("capturer", ["PyTorch", "CuPy"])
def test_a_capture_on_either_framework_s_stream_takes_in_the_call(world, framework, capturer):
    xp = world.device.xp
    if not world.kernels_can_wait or (world.device.backend == "hip" and int(xp.__version__.split(".")[0]) < 14):
        pytest.skip("needs stream capture, and GPU kernels that run side by side")
    src, dst, total = (poisoned(world, (world.size, 50), "f4", symmetric=True) for _ in range(3))
    local = xp.zeros(src.shape, "f4")
    tensors = [framework.from_dlpack(a) for a in (src, dst, total)]

    def work():
        world.alltoall(dst, tensors[0])
        world.iallreduce(tensors[2], tensors[1], "max").wait()
        world.quiet()
        world.sync()

    work()
    world.device.memset(total, 0)
    with current(world, framework, *STREAMS[capturer == "CuPy"]) as streams:
        stream = streams[capturer == "CuPy"]
        stream.begin_capture()
        try:
            work()
            with pytest.raises(shmem.UnsupportedError, match="symmetric arrays, and dst"):
                world.alltoall(local, tensors[0])
        finally:
            graph = stream.end_capture()
    assert not world.device.to_host(total).any()
    for step in range(2):
        world.device.copy(src, pattern(src.shape, "f4", world.rank, step))
        graph.launch()
        assert_same(world, total, np.max([pattern(src.shape, "f4", peer, step) for peer in range(world.size)], 1))
        world.barrier()


def test_torch_s_own_work_and_pinned_tensors_on_a_side_stream(world):
    torch = gpu_torch()
    src, dst, pinned = torch.zeros(1 << 20, device="cuda"), torch.zeros(1 << 20, device="cuda"), torch.zeros(1 << 20)
    pinned, side = pinned.pin_memory(), torch.cuda.Stream()
    torch.cuda.synchronize()
    for value in range(1, 5):
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000 * (1 + world.rank))
            src.fill_(value)
            world.allreduce(dst, src if value % 2 else pinned.copy_(src, non_blocking=True))
            assert bool((dst == world.size * value).all())
        world.barrier()


def test_torch_s_graph_takes_in_calls_without_a_stream(world):
    torch = gpu_torch()
    if not world.kernels_can_wait:
        pytest.skip("needs GPU kernels that run side by side")
    x, total = (torch.from_dlpack(world.zeros(100, "f4")) for _ in range(2))

    def work():
        x.add_(1)
        world.allreduce(total, x)
        world.device.copy(total[1:], total[:-1])  # through a temporary
        world.sync()
        return total * 2

    work()
    world.barrier()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = work()
    for value in range(2, 5):
        graph.replay()
        assert doubled.tolist() == [2 * value * world.size] * 100
    world.barrier()
