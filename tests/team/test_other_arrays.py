"""DLPack, PyTorch, graphs and users' kernels."""

import contextlib
import functools
import time

import numpy as np
import pytest
from support import BFLOAT16, all_direct, assert_same, delay, pattern, poisoned, upload

import shmem


class Foreign:
    """An array that speaks only DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class OldForeign(Foreign):
    """From before DLPack 1.0, which NumPy takes to be read-only."""

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)


def blocks(team, step=0, *, received=False):
    pairs = [(peer, team.rank) if received else (team.rank, peer) for peer in range(team.size)]
    return np.stack([pattern(20_000, "f4", *pair, step) for pair in pairs])


@pytest.mark.parametrize("wrap", [Foreign, OldForeign])
def test_dlpack_arrays_go_in_without_a_copy(world, wrap):
    dst = poisoned(world, (world.size, 20_000), "f4", symmetric=True)
    assert world.is_symmetric(wrap(dst))
    world.alltoall(wrap(dst), wrap(upload(world, blocks(world))))
    assert_same(world, dst, blocks(world, received=True))


def test_a_gpu_array_on_the_host_backend_is_refused():
    class OnGpu(Foreign):
        def __dlpack_device__(self):
            return 10, 0

    with shmem.Device("host") as device, pytest.raises(TypeError, match="GPU memory, but the backend is host"):
        device.to_host(OnGpu(None))


def test_pytorch_tensors_and_streams(world):
    torch = pytest.importorskip("torch")
    on_gpu = world.device.backend != "host"
    symmetric = poisoned(world, (world.size, 20_000), "f4", symmetric=True)
    dst, values = torch.from_dlpack(symmetric), torch.from_dlpack(upload(world, blocks(world)))
    assert world.is_symmetric(dst[:, 1::2])
    del symmetric
    world.zeros((world.size, 20_000), "f4")  # would take the memory if the tensor did not hold it
    stream = torch.cuda.Stream() if on_gpu else None
    world.device.synchronize()
    with torch.cuda.stream(stream):
        if on_gpu:
            torch.cuda._sleep(50_000_000)
        world.alltoall(dst, values.T.contiguous().T * 2, stream=stream)
        result = (dst / 2).cpu().numpy()
    np.testing.assert_array_equal(result, blocks(world, received=True))


def tensor_of(world, values, dtype):
    """A tensor on the world's device with these bits."""
    import torch

    return torch.from_dlpack(upload(world, values)).view(getattr(torch, dtype))


@pytest.mark.parametrize(("dtype", "bits"), [("bfloat16", "i2"), ("float8_e4m3fn", "i1"), ("float8_e5m2", "i1")])
def test_torch_types_that_numpy_lacks_move_and_are_never_cast(world, dtype, bits):
    torch = pytest.importorskip("torch")
    left, right = (world.rank - 1) % world.size, (world.rank + 1) % world.size
    raw = poisoned(world, (world.size, 6), bits, symmetric=True, kind="pinned")
    dst = torch.from_dlpack(raw).view(getattr(torch, dtype))
    rows = [pattern(6, bits, world.rank, peer) for peer in range(world.size)]
    src = tensor_of(world, np.stack(rows, axis=1), dtype).T
    world.alltoall(dst, src)
    assert_same(world, raw, np.stack([pattern(6, bits, peer, world.rank) for peer in range(world.size)]))
    world.barrier()
    world.put(dst[0], src[right], right)
    world.barrier()
    assert_same(world, raw[0], pattern(6, bits, left, world.rank))
    for producer in (src, OldForeign(src)):
        assert world.device.to_host(producer).dtype.names == (dtype,)
        assert_same(world, world.device.to_host(producer).view(bits), np.stack(rows))

    for other in (f"uint{8 * raw.itemsize}", "float16" if bits == "i2" else "float8_e4m3fnuz"):
        twin = src.view(getattr(torch, other))
        with pytest.raises(TypeError, match=f"dtype {dtype} and src has {other}"):
            world.put(dst, twin, right)
        if world.size > 1:
            with pytest.raises(shmem.MismatchError):
                world.broadcast(twin if world.rank else src, 0)
                world.barrier()
    with pytest.raises(TypeError, match=dtype):
        world.full(6, src[0], "f4")


def results_for(world, make, bits):
    """What each call returns, with the bits that it must hold. `make` turns an array of bits into an argument."""
    size, rank, right = world.size, world.rank, (world.rank + 1) % world.size
    rows = np.stack([pattern((size, 6), bits, each) for each in range(size)])
    own, ranks, device = make(rows[rank]), np.arange(size), world.device
    layout = shmem.Layout(world, (size * size, 6), (0, 1))

    (arrived,) = world.migrate(ranks, own)
    yield arrived, rows[:, rank]
    yield world.migrate(ranks, arrived)[0], rows[rank]
    with shmem.Migration(world, ranks) as migration:
        yield migration.backward(*migration.forward(own))[0], rows[rank]
    yield (whole := layout.gather(own)), rows.reshape(-1, 6)
    yield layout.scatter(make(rows.reshape(-1, 6))), rows[rank]
    yield device.to_host(own), rows[rank]
    yield device.resize(own, 5), rows[rank, 0, :5]
    yield world.zeros_like(own), 0 * rows[rank]
    yield world.full((2, size, 6), own, kind="pinned"), np.stack([rows[rank]] * 2)
    yield world.full((size, 6), own, whole.dtype), rows[rank]
    with device.map(whole) as mapping:
        yield mapping.array, rows.reshape(-1, 6)
    with shmem.Halo(layout, 0, whole.dtype) as halo, shmem.Transpose(layout, layout, whole.dtype) as transpose:
        transpose(block := halo.empty(), own)
        halo.update(block)
        yield block, rows[rank]

    symmetric = world.empty_like(own)
    world.alltoall(symmetric, own)
    yield symmetric, rows[:, rank]
    yield symmetric[0].reshape(2, 3), rows[0, rank].reshape(2, 3)
    yield symmetric[:, :4].T.reshape(-1), rows[:, rank, :4].T.reshape(-1)
    world.barrier()
    world.put(symmetric, own, right)
    world.barrier()
    if (theirs := world.peer(symmetric, right)) is not None:
        yield theirs, rows[rank]
    world.barrier()
    world.free(symmetric)


@pytest.mark.parametrize(("name", "bits"), [("bfloat16", "u2"), ("float8_e4m3fn", "u1")])
def test_results_keep_a_type_that_numpy_lacks(world, name, bits):
    record = np.dtype([(name, bits)])

    def make(values):
        return Foreign(upload(world, values.view(record), symmetric=True))

    for result, expected in results_for(world, make, bits):
        assert_same(world, Foreign(result), expected.view(record))
        assert_same(world, OldForeign(result.view(bits)), expected)
    with pytest.raises(TypeError, match=f"cannot convert a value to dtype {name}"):
        world.full(3, 1.5, record)


def test_bfloat16_is_saved_and_loaded(world, folder):
    layout, whole = shmem.Layout(world, (7, 3), (0, 1)), pattern((7, 3), BFLOAT16, 1)
    layout.save(folder / "host.npy", whole[layout.slices])
    loaded = layout.load(folder / "host.npy")
    assert_same(world, Foreign(loaded), whole[layout.slices])
    layout.save(folder / "own.npy", loaded)
    assert np.load(folder / "own.npy").dtype == (BFLOAT16 if world.device.backend == "host" else "u2")
    assert_same(world, layout.load(folder / "own.npy", world.zeros_like(loaded)), whole[layout.slices])


def address_of(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


@pytest.mark.parametrize(("name", "bits"), [("bfloat16", "i2"), ("float8_e4m3fn", "i1"), ("float8_e5m2", "i1")])
def test_torch_takes_results_back(world, name, bits):
    torch = pytest.importorskip("torch")
    dtype, integers = getattr(torch, name), getattr(torch, np.dtype(bits).name)
    for result, expected in results_for(world, lambda values: tensor_of(world, values, name), bits):
        tensor = torch.from_dlpack(result)
        assert (tensor.dtype, tensor.data_ptr()) == (dtype, address_of(result))
        np.testing.assert_array_equal(tensor.view(integers).cpu().numpy(), expected)
        assert torch.from_dlpack(result.view(bits)).dtype == integers
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            assert torch.as_tensor(result).dtype == dtype


def test_torch_sums_bfloat16(world):
    torch = pytest.importorskip("torch")
    terms = torch.randn(world.size, 50_000, generator=torch.Generator().manual_seed(0)).mul(64).round().bfloat16()
    own = tensor_of(world, terms[world.rank].view(torch.int16).numpy(), "bfloat16")
    world.allreduce(own, own)
    assert torch.equal(own.cpu(), terms.float().sum(0).bfloat16())


@pytest.fixture
def jnp(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # ranks may share a GPU
    return pytest.importorskip("jax.numpy")


@pytest.mark.parametrize(("name", "bits"), [("bfloat16", "u2"), ("float8_e5m2", "u1")])
@pytest.mark.parametrize("source", ["jax", "ml_dtypes"])
def test_jax_takes_results_back(world, jnp, name, bits, source):
    dtype, make = jnp.dtype(name), jnp.asarray if source == "jax" else np.asarray
    for result, expected in results_for(world, lambda values: make(values.view(dtype)), bits):
        assert source == "jax" or result.dtype == dtype
        world.device.synchronize()
        arrays = [jnp.from_dlpack(result), jnp.asarray(result, dtype)]
        with contextlib.suppress(TypeError):  # JAX gives a NumPy array of records no say
            arrays.append(jnp.asarray(result))
        for array in arrays:
            assert array.dtype == dtype
            np.testing.assert_array_equal(np.asarray(array).view(bits), expected)


def test_jax_and_ml_dtypes_sum_bfloat16(world, jnp):
    terms = np.array([[256, 3]] + [[1, -1]] * (world.size - 1), jnp.bfloat16)
    own, expected = terms[world.rank], terms.astype("f4").sum(0).astype(jnp.bfloat16)
    sources = [own, jnp.asarray(own), world.full(2, own.tolist(), jnp.bfloat16)]
    if world.device.backend != "host":
        sources.append(sources[-1].view(type=world.device.xp.ndarray))  # as CuPy 14 makes them
    for turn in range(len(sources)):
        total = world.empty(2, jnp.bfloat16)
        world.allreduce(total, sources[(turn + world.rank) % len(sources)])
        assert_same(world, total, expected)
    assert isinstance(world.device.to_host(total).max(), jnp.bfloat16.dtype.type)
    small = np.ones(2, jnp.float8_e5m2)  # whose kind is that of a float
    with pytest.raises(TypeError, match="float8_e5m2 moves, but is not reduced"):
        world.allreduce(small, small)


def test_torch_s_lazy_negation_and_conjugation_are_not_lost(world):
    torch = pytest.importorskip("torch")
    values = pattern(8, "c16", 1)
    conjugate = torch.from_dlpack(upload(world, values)).conj()
    for lazy, expected in [(conjugate, values.conj()), (conjugate.imag, -values.imag)]:
        assert lazy.is_conj() or lazy.is_neg()
        dst = poisoned(world, (world.size, 8), expected.dtype, symmetric=True, kind="pinned")
        world.allgather(dst, lazy)
        assert_same(world, dst, np.tile(expected, (world.size, 1)))
        assert_same(world, world.full(8, lazy), np.ascontiguousarray(expected))
        for write, arguments in [(world.get, (dst[0], 0)), (world.allreduce, (dst[0],))]:
            with pytest.raises(TypeError, match="lazily negated or conjugated"):
                write(lazy, *arguments)
        world.barrier()
    assert_same(world, conjugate.conj(), values)

    remote = torch.from_dlpack(world.zeros(2, "c16", kind="pinned")).conj().imag
    with pytest.raises(TypeError, match="lazily negated"):
        world.get(np.empty(2), remote, 0)


def test_a_numpy_scalar_is_a_source_and_no_destination(world):
    total, each = world.zeros((), "f4", kind="pinned"), poisoned(world, world.size, "i2")
    world.allreduce(total, np.float32(1.5))
    world.allgather(each, np.int16(world.rank))
    assert_same(world, total, np.array(1.5 * world.size, "f4"))
    assert_same(world, each, np.arange(world.size, dtype="i2"))
    world.barrier()
    world.put(total, np.float32(-2), (world.rank + 1) % world.size)
    world.barrier()
    assert total == -2
    for call in (lambda: world.allreduce(np.float32(0), total), lambda: world.get(np.float32(0), total, 0)):
        with pytest.raises(TypeError, match="dst must be writable in place, but is a NumPy scalar"):
            call()
    with pytest.raises(TypeError, match="Nothing is cast"):
        world.put(total, np.float64(1), 0)


def capture(stream, work):
    with stream:
        stream.begin_capture()
        try:
            work()
        finally:
            graph = stream.end_capture()
    return graph


@pytest.fixture
def stream(world):
    backend, xp = world.device.backend, world.device.xp
    if backend == "host" or (backend == "hip" and int(xp.__version__.split(".")[0]) < 14):
        pytest.skip("needs CuPy's stream capture")
    return world.device.xp.cuda.Stream(non_blocking=True)


def test_captured_collectives_and_fft_replay_with_fresh_data(world, stream):
    if not world.kernels_can_wait:
        pytest.skip("needs GPU kernels that run side by side")
    src, dst, total = (poisoned(world, (world.size, 20_000), "f4", symmetric=True) for _ in range(3))
    with shmem.fft.Plan(world, (16, 12, 10), "f8") as plan:
        u, spectrum, back = plan.input.zeros("f8"), plan.output.empty("c16"), plan.input.empty("f8")

        def work():
            world.alltoall(dst, src)
            world.allreduce(total, src, "max")
            plan.backward(plan.forward(u, spectrum), back)
            world.sync()

        with stream:
            work()
        graph = capture(stream, work)
        for step in range(3):
            field = pattern((16, 12, 10), "f8", step)
            with stream:
                world.device.copy(src, blocks(world, step))
                world.device.copy(u, field[plan.input.slices])
                delay(world.device, 0.01 * (world.rank == step))
                graph.launch()
                assert_same(world, dst, blocks(world, step, received=True))
                assert_same(world, total, np.max(world.comm.allgather(blocks(world, step)), axis=0))
                np.testing.assert_allclose(spectrum.get(), np.fft.rfftn(field)[plan.output.slices], atol=1e-10)
                np.testing.assert_allclose(back.get(), field[plan.input.slices], atol=1e-12)
                world.barrier()  # ordinary calls and replays take turns


def test_a_captured_overlapping_copy_keeps_its_temporary(world, stream):
    xp = world.device.xp
    with stream:
        a = xp.arange(1000)
    graph = capture(stream, lambda: world.device.copy(a[1:], a[:-1], stream))
    with stream:
        bystanders = [xp.full(999, -1) for _ in range(8)]  # the pool would give them the temporary's block
        graph.launch()
        assert_same(world, a, np.maximum(np.arange(1000) - 1, 0))
        assert all(bool((b == -1).all()) for b in bystanders)


def test_a_graph_keeps_its_arrays_for_as_long_as_it_lives(world, stream):
    if not world.kernels_can_wait:
        pytest.skip("needs GPU kernels that run side by side")
    with world.split(0) as team:
        src, dst = team.full(team.size, 7), team.zeros(team.size, int)
        team.alltoall(dst, src)
        graph = capture(stream, functools.partial(team.alltoall, dst, src, stream))
        team.alltoall(other := team.empty_like(dst), other)  # so that the team holds no earlier call's arrays
        addresses = {src.data.ptr, dst.data.ptr}
        del src, dst
        team.barrier()
        bystanders = [team.full(team.size, -1) for _ in range(4)]
        assert not addresses & {b.data.ptr for b in bystanders}
        graph.launch(stream)
        team.barrier(stream)
        for b in bystanders:
            assert_same(team, b, np.full(team.size, -1))

        del graph
        for _ in range(100):  # the runtime tells of a graph's end in a thread of its own
            time.sleep(0.01)
            team.barrier()
            bystanders.append(team.empty_like(other))
            if is_reused := bystanders[-1].data.ptr in addresses:
                break
        assert is_reused == (world.device.backend == "cuda")


@pytest.mark.parametrize("call", ["allreduce", "halo", "FFT", "get", "put", "wait_until"])
def test_a_call_on_pinned_arrays_is_over_when_it_returns(world, call):
    """They are NumPy's, which waits for no stream."""
    layout, left = shmem.Layout(world, (2 * world.size, 4), (0, 1)), (world.rank - 1) % world.size
    with shmem.Halo(layout, (1, 0), "c16") as halo, shmem.fft.Plan(world, layout.global_shape, "c16") as plan:
        ones, zeros = (world.full(halo.shape, value, "c16", kind="pinned") for value in (1, 0))
        flag, spectrum = (
            world.zeros(1, "i8", kind="pinned"),
            world.device.empty(plan.output.shape, "c16", kind="pinned"),
        )
        ones[0], spectrum[...] = 0, np.nan
        world.barrier()
        delay(world.device, 0.03 * (1 + (world.rank == 0)))
        if call == "allreduce":
            world.allreduce(zeros, ones)
            assert (zeros[1:] == world.size).all()
        elif call == "halo":
            halo.update(ones)
            assert (ones == 1).all()
        elif call == "FFT":
            plan.forward(ones[1:-1], spectrum)
            assert not np.isnan(spectrum).any()
        elif call == "get":
            world.get(zeros, ones, left)
            assert (zeros[1:] == 1).all()
        elif call == "put":
            world.put(zeros, ones, left)
            ones[...] = 2
            world.barrier()
            assert (zeros[1:] == 1).all()
        else:
            world.put_signal(zeros, world.device.xp.ones(halo.shape, "c16"), flag, 1, left)
            world.wait_until(flag, "==", 1)
            assert (zeros == 1).all()
        world.barrier()


def test_what_cannot_be_captured_says_why(open_world, stream):
    with open_world() as world:
        a, local = world.zeros(world.size), world.device.xp.zeros(world.size)
        reason = "one earlier call" if world.kernels_can_wait else "all-direct team"
        with pytest.raises(shmem.UnsupportedError, match=reason):
            capture(stream, lambda: world.alltoall(a, a))
        world.alltoall(a, a)
        if world.kernels_can_wait:
            with pytest.raises(shmem.UnsupportedError, match="symmetric arrays"):
                capture(stream, lambda: world.alltoall(a, local))
            with pytest.raises(shmem.UnsupportedError, match="cannot be captured"):
                capture(stream, lambda: world.empty(1))
        world.barrier()


RING = """
#include "shmem_device.h"
extern "C" __global__ void pass_on(const shmem::Address* data, const shmem::Address* flags, const float* src,
                                   int count, int me, int right, float* seen) {
  shmem::put_signal_block(shmem::peer<float>(data, right), src, count, shmem::peer<int>(flags, right), 1);
  __shared__ bool arrived;
  if (threadIdx.x == 0) arrived = shmem::wait_until(shmem::peer<int>(flags, me), shmem::EQ, 1, 20.0);
  __syncthreads();
  for (int i = threadIdx.x; arrived && i < count; i += blockDim.x) seen[i] = shmem::peer<float>(data, me)[i];
}
"""


@pytest.mark.gpu
def test_a_user_s_kernel_puts_signals_and_waits(team):
    if not (all_direct(team) and team.kernels_can_wait):
        pytest.skip("needs GPU kernels that run side by side")
    kernel = team.device.xp.RawKernel(RING, "pass_on", options=(f"-I{shmem.get_include()}",))
    data, flag, seen = team.zeros(5000, "f4"), team.zeros(1, "i4"), poisoned(team, 5000, "f4")
    numbers = map(np.int32, (5000, team.rank, (team.rank + 1) % team.size))
    src = upload(team, pattern(5000, "f4", team.rank))
    kernel((1,), (256,), (team.peer_table(data), team.peer_table(flag), src, *numbers, seen))
    assert_same(team, seen, pattern(5000, "f4", (team.rank - 1) % team.size))
