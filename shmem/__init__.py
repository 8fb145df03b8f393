"""Symmetric GPU memory, all-to-all and distributed FFT for Python MPI programs.

>>> with shmem.init() as world:
...     src = world.full((world.size, 1024), world.rank, "float32")
...     dst = world.empty_like(src)
...     world.alltoall(dst, src)  # row i now holds i

Importing starts neither MPI nor a GPU.
"""

import importlib.util
import os
import pkgutil

# Run from a checkout, Python finds these sources first; the compiled modules are where pip put them.
__path__ = pkgutil.extend_path(__path__, __name__)
if importlib.util.find_spec("shmem._host") is None:
    raise ImportError(
        f"shmem's native module has not been built for this Python (the sources are in {__path__[0]}). "
        "In the checkout run `pip install .`, or scripts/demo, which makes an environment and builds it."
    )

from shmem import fft, system
from shmem._device import ranges as _ranges
from shmem._device.arrays import Array
from shmem._engine.request import Request
from shmem.device import Device
from shmem.errors import (
    ClosedError,
    DeviceError,
    Error,
    MismatchError,
    OutOfMemoryError,
    UnsupportedError,
    WaitTimeoutError,
)
from shmem.halo import Halo
from shmem.layout import Layout, Transpose
from shmem.mapping import Mapping
from shmem.migration import Migration
from shmem.streams import Event, Stream
from shmem.team import Team, init, is_initialized

__version__ = "0.1.0"
__all__ = [
    "Array",
    "ClosedError",
    "Device",
    "DeviceError",
    "Error",
    "Event",
    "Halo",
    "Layout",
    "Mapping",
    "Migration",
    "MismatchError",
    "OutOfMemoryError",
    "Request",
    "Stream",
    "Team",
    "Transpose",
    "UnsupportedError",
    "WaitTimeoutError",
    "fft",
    "get_include",
    "init",
    "is_initialized",
    "system",
]
_ranges.classes += [Team, Request, Layout, Transpose, Halo, Migration, fft.Plan, fft.Fused]


def get_include() -> str:
    """The folder of `shmem_device.h`, the header for your own kernels."""
    return os.path.join(os.path.dirname(__file__), "include")
