"""On the stand-in: each scenario is right as shmem stands, and gives wrong data once a safeguard is taken out."""

import functools
import sys
from unittest import mock

import numpy as np

import shmem
from shmem import _gpu
from shmem._protocol.verdict import CAPACITY
from shmem.fft import _tuning


def exchanged(world, temporary_on=None, count=CAPACITY // 4):
    """Whether an all-to-all is right. With a stream, it runs there, and its source is dropped at once.

    By default its blocks are too large to ride with the verdict.
    """
    values = np.arange(2 * count).reshape(2, -1)
    xp, dst = world.device.xp, world.zeros(values.shape, np.int64)
    src = xp.asarray(values + world.rank)
    if temporary_on:
        world.device.synchronize()
    world.alltoall(dst, src, temporary_on)
    del src
    world.device.synchronize()
    return np.array_equal(world.device.to_host(dst), values[world.rank] + np.arange(2)[:, None])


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


class HastyEvent(_gpu.Event):
    def done(self):
        return True


def hold_nothing(gpu, stream, objects, hold=_gpu.Gpu.hold):
    hold(gpu, stream, ())


HASTY_MARKS = _gpu.Gpu, "new_marker", lambda gpu: HastyEvent(0)


SCENARIOS = {
    "sending_before_the_packing": ("staged", exchanged, HASTY_MARKS),
    "voting_before_the_loading": ("staged", functools.partial(exchanged, count=8), HASTY_MARKS),
    "computing_before_the_unpacking": ("auto", transformed, (_gpu.Gpu, "is_idle", lambda gpu, stream: True)),
    "freeing_a_temporary_early": ("auto", on_another_stream, (_gpu.Gpu, "hold", hold_nothing)),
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
