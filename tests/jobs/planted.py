"""On the stand-in: each scenario is right as shmem stands, and gives wrong data once a safeguard is taken out."""

import sys
from unittest import mock

import numpy as np

import shmem
from shmem import _gpu
from shmem._device.backends import GpuBackend
from shmem._engine.exchange import Exchange
from shmem.fft import _tuning

VALUES = np.arange(4096).reshape(2, -1)


def exchanged(world, temporary_on=None):
    """Whether an all-to-all is right. With a stream, it runs there, and its source is dropped at once."""
    xp, dst = world.device.xp, world.zeros(VALUES.shape, np.int64)
    src = xp.asarray(VALUES + world.rank)
    if temporary_on:
        world.device.synchronize()
    world.alltoall(dst, src, temporary_on)
    del src
    world.device.synchronize()
    return np.array_equal(world.device.to_host(dst), VALUES[world.rank] + np.arange(2)[:, None])


def transformed(world):
    """Whether a plan is right whose transposes go through MPI in chunks, as tuning may choose."""
    whole, usual = np.random.default_rng(0).random((8, 6, 4)) + 0j, _tuning.default_recipe
    choices = {"via": "staged", "chunks": 2, "smallest_message": 1}
    with (
        mock.patch.object(_tuning, "default_recipe", lambda *a: usual(*a)._replace(**choices)),
        shmem.fft.Plan(world, whole.shape, whole.dtype) as plan,
    ):
        found = plan.forward(world.device.xp.asarray(whole[plan.input.slices]))
        return np.allclose(world.device.to_host(found), np.fft.fftn(whole)[plan.output.slices])


def on_another_stream(world):
    return exchanged(world, world.device.low)


def hold_nothing(holds, stream, *objects, add=_gpu.Holds.add):
    add(holds, stream)


SCENARIOS = {
    "sending_before_the_packing": ("staged", exchanged, (GpuBackend, "when_idle", lambda backend, stream: None)),
    "computing_before_the_unpacking": ("auto", transformed, (Exchange, "_settled", lambda self, wait, context: wait)),
    "freeing_a_temporary_early": ("auto", on_another_stream, (_gpu.Holds, "add", hold_nothing)),
}

for name in sys.argv[1:]:
    transport, is_right, fault = SCENARIOS[name]
    with shmem.init(transport=transport, timeout=100) as world:
        sound = world.comm.allgather(is_right(world))
    with (
        mock.patch.object(*fault),
        mock.patch("standin.device.lag", 2),
        shmem.init(transport=transport, timeout=100) as world,
    ):
        faulty = world.comm.allgather(is_right(world))
        if world.rank == 0:
            print(f"[outcome] {name}: {all(sound)} without the fault, {all(faulty)} with it", flush=True)
