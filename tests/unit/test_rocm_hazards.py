"""Two HIP runtimes in a process, and float atomics that do nothing, each against a stand-in."""

import contextlib
import mmap
import re
import types

import numpy as np
import pytest

import shmem
from shmem._device import float_atomics
from shmem._device.backends import GpuBackend, HostBackend, runtime
from shmem._device.backends.gpu import Origin


@pytest.fixture
def load(tmp_path):
    """Maps a file of that name, as the loader maps a library."""
    if "libamdhip64" in open("/proc/self/maps").read():  # noqa: SIM115
        pytest.skip("needs a process without a real HIP runtime")
    with contextlib.ExitStack() as mappings:

        def load_one(name):
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"library")
            with path.open("r+b") as file:
                for _ in range(2):  # a library has several segments
                    mappings.enter_context(mmap.mmap(file.fileno(), 0))

        yield load_one


def test_two_runtimes_are_named_with_the_order_that_works(load, monkeypatch):
    idle = types.SimpleNamespace(BACKEND="hip", device_count=lambda: 0)
    monkeypatch.setattr(runtime, "_native", lambda wanted: idle)
    load("rocm/lib/libamdhip64.so.6.3.60300")
    with pytest.raises(shmem.UnsupportedError, match="Check the driver"):
        shmem.Device("hip")
    load("torch/lib/libamdhip64.so")
    with pytest.raises(shmem.UnsupportedError, match=r"2 HIP runtimes .*rocm/lib.*torch/lib.* import torch before"):
        shmem.Device("hip")
    runtime.check_same_runtime(np.ndarray)
    with pytest.raises(shmem.UnsupportedError, match="PyTorch's Stream cannot be used"):
        runtime.check_same_runtime(type("Stream", (), {"__module__": "torch.cuda.streams"}))


class Downloadable(np.ndarray):
    def get(self):
        return np.asarray(self)


class Mi200(HostBackend, GpuBackend):
    """Hardware float atomics, which CuPy uses for the dtypes in `unsafe`, do nothing in fine-grained memory."""

    name = "hip"

    def __init__(self, unsafe):
        self.side, self.properties, self.fine_grained = (
            contextlib.nullcontext(),
            types.SimpleNamespace(name="MI250X"),
            [],
        )

        def add_at(a, indices, values):
            if not (a.dtype.name in unsafe and a.ctypes.data in self.fine_grained):
                np.add.at(a, indices, values)

        self.cupy = types.SimpleNamespace(asarray=np.asarray, add=types.SimpleNamespace(at=add_at))

    current = contextlib.nullcontext

    def buffer(self, value, name):
        return HostBackend().buffer(value, name)

    def allocate(self, kind, nbytes, origin=None):
        block = super().allocate(kind, nbytes)
        self.fine_grained = [block.pointer] if origin == Origin.EXPORTABLE else []
        return block

    def view(self, *arguments):
        return super().view(*arguments).view(Downloadable)


@pytest.mark.filterwarnings("error")
def test_lost_float_atomics_rule_out_the_direct_route_unless_it_is_demanded():
    assert float_atomics.obstacle(Mi200(unsafe=()), "auto") is None
    loss = r"MI250X, float atomics such as cupy\.add\.at lose float64 updates"
    with pytest.warns(RuntimeWarning, match=f"{loss}, so the ranks do without the direct route"):
        assert re.search(loss, float_atomics.obstacle(Mi200(unsafe=("float64",)), "auto"))
    with pytest.warns(RuntimeWarning, match=f"{loss}. Leave the transport at auto"):
        assert float_atomics.obstacle(Mi200(unsafe=("float64",)), "direct") is None
