"""What the tests of shmem.torch share."""

import functools
import importlib

import pytest
from fft_reference import noise


@functools.cache
def load_torch():
    """Not during collection, where it would cost every other run some seconds."""
    torch = pytest.importorskip("torch")
    torch.set_num_threads(1)
    importlib.import_module("shmem.torch")
    return torch


def place(team):
    return load_torch().device("cpu" if team.device.backend == "host" else f"cuda:{team.device.index}")


def random(shape, dtype, *origin):
    return load_torch().from_numpy(noise(shape, dtype, *origin))


def inner(a, b):
    return (a.conj() * b).real.sum()


def hear_of_faults(team):
    """A rank whose calls are only queued, or that is no neighbour, raises here."""
    team.device.synchronize()
    team.barrier()
