"""When the memory of garbage is freed. tests/jobs/coexistence.py has the case that needs this, on a GPU."""

import gc
import weakref

import numpy as np
import pytest

from shmem._device.backends.finalizers import Owner


class Device:
    def __init__(self):
        self.busy, self.freed = True, []
        self.idle_checks = [lambda: not self.busy]

    def allocate(self):
        """Like native objects, arrays are unknown to the collector."""
        owner = Owner(np.empty(1), np.empty(1))
        for number, array in enumerate(owner.objects):
            weakref.finalize(array, self.freed.append, number)
        return owner

    def collect_a_cycle(self):
        cycle = [self.allocate()]
        cycle.append(cycle)
        del cycle
        gc.collect()


@pytest.fixture
def device():
    Owner.watch(device := Device())
    yield device
    device.busy = False


def test_the_collector_leaves_memory_until_the_kernels_have_ended(device):
    device.collect_a_cycle()
    Owner.catch_up()
    assert device.freed == []
    device.busy = False
    Owner.catch_up()
    assert device.freed == [0, 1]


def test_lack_of_memory_does_not_wait_for_that(device):
    device.collect_a_cycle()
    Owner.catch_up(even_if_busy=True)
    assert device.freed == [0, 1]


def test_other_frees_happen_at_once(device):
    device.allocate()
    assert device.freed == [0, 1]
    device.busy = False
    device.collect_a_cycle()
    assert device.freed == [0, 1] * 2
