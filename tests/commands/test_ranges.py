"""Profiler ranges: their names and nesting, and that nothing is wrapped while they are off."""

import json

import pytest
from support import run_job

# The host has no NVTX, so there the recorder is switched on directly. On a GPU it listens to CuPy's functions.
RECORD = """
import json, sys, types
import shmem
from shmem._device import ranges

methods = lambda: [dict(vars(owner)) for owner in ranges.classes]
before, stack, found = methods(), [], []
with shmem.init() as world, shmem.init():
    nvtx = types.SimpleNamespace(RangePush=len, RangePop=list)
    if sys.argv[2] == "directly":
        ranges.switch_on(nvtx)
    elif world.device.backend != "host":
        nvtx = world.device.xp.cuda.nvtx
    push, pop = nvtx.RangePush, nvtx.RangePop
    nvtx.RangePush = lambda name: (push(name), stack.append(name), found.append(" > ".join(stack)))
    nvtx.RangePop = lambda: (pop(), stack.pop())

    a = world.zeros((world.size, 2))
    for _ in range(3):  # later calls come from the native cache
        world.alltoall(a, a)
    try:
        world.alltoall(a, None)
    except TypeError:
        pass
    request = world.ialltoall(a, a)
    request.test()
    request.wait()
    plan = shmem.fft.Plan(world, (4, 6), "float64")
    plan.forward(world.device.xp.zeros(plan.input.shape))
    split = shmem.fft.Plan(world, (4, 6), "complex64", axes=(0,))  # no transform can do its first transpose
    split.backward(world.device.xp.zeros(split.output.shape, "complex64"))
    shmem.Transpose(plan.input, plan.input, "float64")(plan.input.empty(), plan.input.zeros())
    halo = shmem.Halo(plan.input, 1, "float64")
    halo.update(halo.zeros())
    try:
        for number, _ in enumerate(ranges.each("ABC") if ranges.are_on() else ()):
            assert number != 1
    except AssertionError:
        pass
    if world.rank == 0:
        with open(sys.argv[1], "w") as file:
            json.dump([found, stack, methods() != before], file)
"""


def record(tmp_path, how, setting):
    status, output = run_job(2, "-c", RECORD, tmp_path / "ranges.json", how, SHMEM_RANGES=setting)
    assert status == 0, output
    return json.loads((tmp_path / "ranges.json").read_text())


@pytest.mark.parametrize("how", ["directly", pytest.param("by the setting", marks=pytest.mark.gpu)])
def test_calls_are_ranges_that_close_after_errors_too(tmp_path, how):
    found, still_open, wrapped = record(tmp_path, how, int(how != "directly"))
    assert wrapped and not still_open
    assert found[:7] == [
        *("shmem.Team.zeros", *["shmem.Team.alltoall"] * 4),
        *("shmem.Team.ialltoall", "shmem.Request.wait"),
    ]
    assert {"shmem.Plan.forward", "shmem.Transpose.__call__", "shmem.Halo.update"} <= set(found)
    assert "shmem.Halo.zeros > shmem.Team.zeros" in found
    stages = [name.removeprefix("shmem.Plan.forward > ") for name in found if name.startswith("shmem.Plan.forward > ")]
    work = [name for name in stages if not name.endswith(": wait")]
    assert (work[0], work[-1]) == ("stage 0: rfft on axis 1", "stage 1: fft on axis 0")
    assert {"stage 0: transpose", "stage 0: wait"} & set(stages[stages.index(work[0]) :])
    assert "shmem.Plan.backward > stage 0: transpose" in found
    assert found[-2:] == ["A", "B"]


def test_by_default_nothing_is_wrapped(tmp_path):
    assert record(tmp_path, "by the setting", "") == [[], [], False]
