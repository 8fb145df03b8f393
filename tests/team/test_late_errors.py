"""What a kernel or a request has found is raised by the next call, and its result never reaches the host."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_same, delay, need_ranks

import shmem

pytestmark = pytest.mark.sampled(4)

MISMATCH = "with op 'max'"


@pytest.fixture
def things(world, tmp_path):
    need_ranks(world, 2)
    layout = shmem.Layout(world, (2 * world.size, 4), (0, 1))
    with world.split(0) as other, shmem.fft.Plan(world, (4, 4), "c16") as plan:
        yield SimpleNamespace(
            world=world,
            other=other,
            plan=plan,
            field=plan.input.zeros("c16"),
            layout=layout,
            halo=shmem.Halo(layout, 0, "f8"),
            path=world.comm.bcast(tmp_path / "state.npy"),
            total=world.full(layout.shape, -1.0),
            ones=world.full(layout.shape, 1.0),
            host=np.zeros(layout.shape),
        )
        world.barrier()


def odd_op(world):
    return "sum" if world.rank else "max"


HANDING = {
    "gather": lambda t: t.layout.gather(t.total),
    "gather to a root": lambda t: t.layout.gather(t.total, root=0),
    "migrate": lambda t: t.world.migrate([0, 1], t.total),
    "save": lambda t: t.layout.save(t.path, t.total),
    "a NumPy destination": lambda t: t.world.allreduce(t.host, t.total),
    "a NumPy destination in another team": lambda t: t.other.allreduce(t.host, t.total),
}
LOCAL_HANDING = {
    "to_host": lambda t: t.world.device.to_host(t.total),
    "copy": lambda t: t.world.device.copy(t.host, t.total),
    "get": lambda t: t.world.get(t.host, t.total, t.world.rank),
    "fetch": lambda t: t.world.fetch(t.total[0, :1], t.world.rank),
    "a request": lambda t: t.world.iallreduce(t.host, t.total).wait(),
}
OTHERS = {
    "a repeated call": lambda t: t.world.allreduce(t.ones, t.ones, "min"),
    "another team": lambda t: t.other.allreduce(t.ones, t.ones, "min"),
    "sync": lambda t: t.world.sync(),
    "halo": lambda t: t.halo.update(t.total),
    "FFT": lambda t: t.plan.forward(t.field),
    "the start of a request": lambda t: t.world.iallreduce(t.total, t.ones),
    "allocation": lambda t: t.world.empty(3),
    "put": lambda t: t.world.put(t.total, t.ones, t.world.rank),
    "quiet": lambda t: t.world.quiet(),
}


def assert_nothing_was_passed_on(things):
    assert not things.host.any()
    assert not things.path.exists()


@pytest.mark.gpu
@pytest.mark.parametrize("call", HANDING | LOCAL_HANDING | OTHERS)
def test_any_call_after_the_failing_kernel_s_end_raises(things, call):
    world, call = things.world, (HANDING | LOCAL_HANDING | OTHERS)[call]
    if not world.kernels_can_wait:
        pytest.skip("needs kernels that wait")
    for repeated in OTHERS["a repeated call"], OTHERS["another team"], OTHERS["halo"]:
        repeated(things)
    world.allreduce(things.total, things.ones, odd_op(world))
    world.device.xp.cuda.get_current_stream().synchronize()  # CuPy's own wait raises nothing
    with pytest.raises(shmem.MismatchError, match=MISMATCH):
        call(things)
    assert_nothing_was_passed_on(things)


@pytest.mark.gpu
@pytest.mark.parametrize("call", HANDING | LOCAL_HANDING)
def test_a_call_that_hands_data_to_the_host_waits_for_the_kernel_s_verdict(things, call):
    world, call = things.world, (HANDING | LOCAL_HANDING)[call]
    if not world.kernels_can_wait:
        pytest.skip("needs kernels that wait")
    delay(world.device, 0.02)
    world.allreduce(things.total, things.ones, odd_op(world))
    with pytest.raises(shmem.MismatchError, match=MISMATCH):
        call(things)
    if call is not LOCAL_HANDING["a request"]:
        assert_nothing_was_passed_on(things)


@pytest.mark.parametrize("call", HANDING)
@pytest.mark.parametrize("kept", [False, True])
def test_a_failed_request_s_result_is_not_passed_on(things, call, kept):
    world = things.world
    request = world.iallreduce(things.total, things.ones, odd_op(world))
    if "another team" in call:  # which does not wait for this team's requests
        while not world.device._backend.alarm.rings():
            shmem._waiting.progress.poll()
            world.device._backend.reap()
    request = request if kept else None
    with pytest.raises(shmem.MismatchError, match=MISMATCH):
        HANDING[call](things)
    assert_nothing_was_passed_on(things)
    if request:
        with pytest.raises(shmem.MismatchError):
            request.wait()


def test_test_raises_what_wait_does_and_nothing_else_raises_it_again(things):
    world = things.world
    request = world.iallreduce(things.total, things.ones, odd_op(world))
    with pytest.raises(shmem.MismatchError, match=MISMATCH):
        while not request.test():
            time.sleep(0.001)
    for again in request.test, request.wait:
        with pytest.raises(shmem.MismatchError, match=MISMATCH):
            again()
    world.allreduce(things.total, things.ones)
    assert_same(world, things.total, np.full(things.layout.shape, float(world.size)))


def test_a_request_that_the_faulty_rank_has_skipped_fails_too(things):
    world = things.world
    if world.rank == 0:
        with pytest.raises(TypeError):
            world.iallreduce(None, things.ones)
        return
    requests = [world.iallreduce(things.total, things.ones) for _ in range(2)]
    for request in requests:
        with pytest.raises(shmem.MismatchError):
            while not request.test():
                time.sleep(0.001)


def test_a_good_request_leaves_a_later_one_s_error_to_that(things):
    world, result = things.world, things.world.device.xp.zeros_like(things.ones)
    good, bad = world.iallreduce(result, things.ones), world.iallreduce(things.total, things.ones, odd_op(world))
    while not world.device._backend.alarm.rings():
        shmem._waiting.progress.poll()
        world.device._backend.reap()
    good.wait()
    with pytest.raises(shmem.MismatchError, match=MISMATCH):
        bad.wait()
    assert_same(world, result, np.full(things.layout.shape, float(world.size)))


def test_a_bad_argument_does_not_hide_an_earlier_failure(things):
    world = things.world
    request = world.iallreduce(things.total, things.ones, odd_op(world))
    with pytest.raises(TypeError, match=f"An earlier call has failed too: .*{MISMATCH}"):
        world.allreduce(None, things.ones)
    with pytest.raises(shmem.MismatchError, match=MISMATCH):
        request.wait()


def test_requests_that_nobody_waits_for_do_not_fail_unnoticed_for_long(things):
    world = things.world
    with pytest.raises(shmem.MismatchError):
        for _ in range(100_000):
            world.iallreduce(things.total, things.ones, odd_op(world))
            time.sleep(0.001)


def test_another_thread_s_wait_does_not_take_the_error_away(things):
    world, seen = things.world, threading.Event()

    def own_the_team():
        world.iallreduce(things.total, things.ones, odd_op(world))
        assert seen.wait(60)
        world.allreduce(things.total, things.ones)

    with ThreadPoolExecutor(1) as pool:
        owner = pool.submit(own_the_team)
        with pytest.raises(shmem.MismatchError, match=MISMATCH):
            for _ in range(60_000):
                shmem._waiting.progress.poll()
                world.device.synchronize()
                time.sleep(0.001)
        seen.set()
        with pytest.raises(shmem.MismatchError, match=MISMATCH):
            owner.result()


@pytest.mark.parametrize("call", ["a repeated call", "halo", "FFT"])
@pytest.mark.parametrize("difference", ["no derivative", "another call", "the other direction"])
def test_a_derivative_matches_only_that_of_the_same_call(things, call, difference):
    world, call = things.world, OTHERS[call]
    things.halo = shmem.Halo(things.layout, (1, 0), "f8")
    things.total = things.halo.zeros()
    call(things)
    number = shmem.system.latest_call(world)
    assert world.comm.allgather(number) == [number] * world.size
    with shmem.system.derivative_of(world, number):
        call(things)
    odd = {
        "no derivative": contextlib.nullcontext(),
        "another call": shmem.system.derivative_of(world, shmem.system.latest_call(world)),
        "the other direction": shmem.system.derivative_of(world, number, forward=True),
    }[difference]
    with pytest.raises(shmem.MismatchError):
        with shmem.system.derivative_of(world, number) if world.rank else odd:
            call(things)
        world.barrier()
