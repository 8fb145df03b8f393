"""Other frameworks' arrays as destinations: immutable ones are refused, and autograd learns of a tensor's change."""

import numpy as np
import pytest
from support import assert_same, pattern

import shmem

pytestmark = pytest.mark.any_route


def into_blocks(call):
    """For a call whose destination has the shape (2, size)."""
    return lambda world, wrap, folder: call(world, wrap(world.zeros((2, world.size), "f4")), ones(world))


def into_word(call):
    return lambda world, wrap, folder: call(world, wrap(world.zeros(1, "i4", kind="pinned")))


def into_pinned(call):
    """One-sided calls reach pinned memory on every route."""
    return lambda world, wrap, folder: call(world, wrap(pinned(world)), pinned(world))


def ones(world):
    return np.ones((2, world.size), "f4")


def pinned(world):
    return world.zeros(4, "f4", kind="pinned")


def rows(world):
    return shmem.Layout(world, (2 * world.size, world.size), (0, 1))


def load(world, wrap, folder):
    path = world.comm.bcast(folder / "field.npy")
    rows(world).save(path, ones(world))
    rows(world).load(path, wrap(rows(world).zeros("f4")))


def broadcast(world, a, _):
    """Each rank but the root is written. In a team of one, nothing is."""
    if world.size == 1:
        world.allreduce(a, a)
    for root in range(world.size):
        world.broadcast(a if root != world.rank else ones(world), root)


def transform(call):
    def run(world, wrap, folder):
        with shmem.fft.Plan(world, (2 * world.size, 2 * world.size), "c8") as plan:
            call(plan, wrap)

    return run


def in_place_input(plan, wrap):
    u, spectrum = plan.empty_in_place()
    u[...] = 0
    plan.forward(wrap(u), spectrum)


WRITES = {
    "alltoall": into_blocks(lambda world, dst, src: world.alltoall(dst, src)),
    "alltoall in place": into_blocks(lambda world, a, _: world.alltoall(a, a)),
    "alltoallv": into_blocks(lambda world, dst, src: world.alltoallv(dst, src, [2] * world.size)),
    "allgather": into_blocks(lambda world, dst, src: world.allgather(dst, src[:, 0])),
    "allreduce in place": into_blocks(lambda world, a, _: world.allreduce(a, a)),
    "reduce_scatter": into_blocks(lambda world, dst, src: world.reduce_scatter(dst, np.stack([src] * world.size))),
    "ialltoall": into_blocks(lambda world, dst, src: world.ialltoall(dst, src).wait()),
    "ialltoallv": into_blocks(lambda world, dst, src: world.ialltoallv(dst, src, [2] * world.size).wait()),
    "iallreduce": into_blocks(lambda world, dst, src: world.iallreduce(dst, src).wait()),
    "transpose": into_blocks(lambda world, dst, src: shmem.Transpose(rows(world), rows(world), "f4")(dst, src)),
    "update": into_blocks(lambda world, a, _: shmem.Halo(rows(world), 0, "f4").update(a)),
    "iupdate": into_blocks(lambda world, a, _: shmem.Halo(rows(world), 0, "f4").iupdate(a).wait()),
    "accumulate": into_blocks(lambda world, a, _: shmem.Halo(rows(world), 0, "f4").accumulate(a)),
    "update of a tuple": into_blocks(lambda world, a, other: shmem.Halo(rows(world), 0, "f4").update((other, a))),
    "copy": into_blocks(lambda world, dst, src: world.device.copy(dst, src)),
    "memset": into_blocks(lambda world, a, _: world.device.memset(a, 1)),
    "put": into_pinned(lambda world, dst, src: world.put(dst, src, world.rank)),
    "get": into_pinned(lambda world, dst, src: world.get(dst, src, world.rank)),
    "signal": into_word(lambda world, a: world.put_signal(pinned(world), pinned(world), a, 1, world.rank)),
    "fetch_add": into_word(lambda world, a: world.fetch_add(a, 1, world.rank)),
    "compare_swap": into_word(lambda world, a: world.compare_swap(a, 0, 1, world.rank)),
    "load": load,
    "forward": transform(lambda plan, wrap: plan.forward(plan.input.zeros("c8"), wrap(plan.output.zeros("c8")))),
    "backward": transform(lambda plan, wrap: plan.backward(plan.output.zeros("c8"), wrap(plan.input.zeros("c8")))),
    "convolve": transform(lambda plan, wrap: plan.convolve(plan.input.zeros("c8"), 2, wrap(plan.input.zeros("c8")))),
    "the input of a transform in place": transform(in_place_input),
}


class Exported:
    """An array that speaks only DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


@pytest.mark.parametrize("call", WRITES)
def test_no_call_writes_an_immutable_array(world, tmp_path, call):
    immutable = type("EagerTensor", (Exported,), {"__module__": "tensorflow.python.framework.ops"})
    with pytest.raises(TypeError, match="TensorFlow's arrays are immutable"):
        WRITES[call](world, type("Subclass", (immutable,), {}), tmp_path)
    world.barrier()


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="needs DLPack 1.0")
def test_what_dlpack_calls_read_only_or_a_copy_is_no_destination(device):
    values = np.zeros(3)

    class ReadOnly(Exported):
        """It has no way to say so under the older protocol, and exports all the same."""

        def __dlpack__(self, **options):
            return (np.broadcast_to(values, 3) if "max_version" in options else values).__dlpack__(**options)

    class Copying(Exported):
        def __dlpack__(self, **options):
            return values.__dlpack__(**options | {"copy": True})

    for wrap, kind, words in (ReadOnly, ValueError, "read-only"), (Copying, TypeError, "only a copy"):
        with pytest.raises(kind, match=words):
            device.copy(wrap(values), np.ones(3))
        assert device.to_host(wrap(values)).tolist() == [0, 0, 0]


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # ranks may share a GPU
    return pytest.importorskip("jax")


def jax_array(jax, world, values):
    """On the GPU if both libraries use one."""
    return jax.device_put(values, jax.devices("cpu" if world.device.backend == "host" else None)[0])


def test_a_jax_array_is_no_destination(world, jax):
    zeros = jax_array(jax, world, np.zeros(world.size, "f4"))
    for write in [
        lambda: world.allreduce(zeros, np.ones(world.size, "f4")),
        lambda: world.ialltoall(zeros, zeros),
        lambda: world.device.memset(zeros, 1),
    ]:
        with pytest.raises(TypeError, match="JAX's arrays are immutable"):
            write()
    world.barrier()
    assert not (zeros + 0).any()


def test_a_jax_source_is_read_once_it_is_computed(world, jax):
    values = jax_array(jax, world, pattern((400, 400), "f4", world.rank))
    slowly = jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda _, y: jax.numpy.roll(y, 1, 0), x))
    dst = world.empty((world.size, 400, 400), "f4")
    for _ in range(3):
        world.device.memset(dst, 0xFF)
        world.allgather(dst, slowly(values))
        expected = [np.roll(pattern((400, 400), "f4", peer), 100, 0) for peer in range(world.size)]
        assert_same(world, dst, np.stack(expected))


def saved_for_backward(torch, tensor):
    """A loss whose gradient needs the tensor's present values."""
    weight = torch.ones((), device=tensor.device, requires_grad=True)
    return (weight * tensor).abs().sum()


@pytest.mark.parametrize("call", [*WRITES, "broadcast"])
def test_torch_notices_that_a_saved_tensor_is_overwritten(world, tmp_path, call):
    torch, losses = pytest.importorskip("torch"), []

    def wrap(array):
        tensor = torch.from_dlpack(array)
        losses.append(saved_for_backward(torch, tensor))
        return tensor

    WRITES.get(call, into_blocks(broadcast))(world, wrap, tmp_path)
    world.barrier()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        losses[0].backward()


def test_torch_keeps_the_version_of_what_is_only_read(world):
    torch = pytest.importorskip("torch")
    src, dst = (torch.from_dlpack(world.full((2, world.size), 3, "f4")) for _ in range(2))
    loss = saved_for_backward(torch, src)
    world.alltoall(dst, src)
    world.broadcast(dst if world.rank else src, 0)
    world.device.to_host(src)
    world.barrier()
    loss.backward()
    assert src._version == 0


def test_torch_may_use_one_part_of_a_tensor_while_a_request_fills_another(world):
    torch = pytest.importorskip("torch")
    buckets = torch.from_dlpack(world.full((2, 5), 1, "f4"))
    first, second = (world.iallreduce(bucket, bucket) for bucket in buckets)
    first.wait()
    loss = saved_for_backward(torch, buckets[0])
    second.wait()
    loss.backward()
    assert loss.item() == 5 * world.size
    world.barrier()


def test_a_torch_inference_tensor_is_a_destination(world):
    torch = pytest.importorskip("torch")
    with torch.inference_mode():
        total = torch.ones(3)
        world.allreduce(total, total)
    world.allreduce(total, total)
    assert total.tolist() == [world.size**2] * 3
