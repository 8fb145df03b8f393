"""Finding the GPU module and CuPy, or the reason why not. The one place that asks CuPy's version."""

from __future__ import annotations

import importlib
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shmem.errors import DeviceError, UnsupportedError

_DRIVER_FILES = {"hip": ("/dev/kfd",), "cuda": ("/dev/nvidiactl", "/dev/dxg")}
_CUPY_EXTRAS = {"hip": "rocm7 or rocm5, or on ROCm 6 a build of 'cupy<14'", "cuda": "cuda13 or cuda12"}
_HIP_LIBRARY = re.compile(r" (/.*/libamdhip64(?:-\w+)?\.so[.\d]*)$", re.MULTILINE)
_cleared: set[type] = set()


def installed_gpus() -> list[str]:
    """The backends whose driver this machine has, whether or not we can use it."""
    return [name for name, files in _DRIVER_FILES.items() if any(map(os.path.exists, files))]


def load(wanted: str = "auto") -> tuple[Any, Any]:
    """The GPU module and CuPy. `UnsupportedError` says what is missing, and the remedy."""
    native = _native(wanted)
    try:
        if native.device_count() == 0:
            raise DeviceError("it counts 0 devices")
    except DeviceError as error:
        advice = "Check the driver, and that the job was given a GPU (CUDA_VISIBLE_DEVICES, ROCR_VISIBLE_DEVICES)."
        if problem := two_runtimes():
            advice = f"The likely cause: {problem}"
        raise UnsupportedError(f"the {native.BACKEND} runtime finds no device ({error}). {advice}") from error
    return native, _cupy(native.BACKEND)


def _native(wanted: str) -> Any:
    likely = wanted if wanted != "auto" else next(iter(installed_gpus()), "hip (or cuda)")
    remedy = f"Reinstall with SHMEM_GPU={likely} and that compiler (hipcc or nvcc) on PATH."
    try:
        native = importlib.import_module("shmem._gpu")
    except ModuleNotFoundError as error:
        raise UnsupportedError(f"shmem was built without its GPU module. {remedy}") from error
    except ImportError as error:
        raise UnsupportedError(
            f"shmem's GPU module does not load ({error}). Load the ROCm or CUDA that it was built with."
        ) from error
    expected = installed_gpus() if wanted == "auto" else [wanted]
    if expected and native.BACKEND not in expected:
        raise UnsupportedError(f"shmem's GPU module was built for {native.BACKEND}, not {likely}. {remedy}")
    return native


def _cupy(backend: str) -> Any:
    remedy = f"Install one CuPy only, the one for your toolkit: shmem's extra {_CUPY_EXTRAS[backend]}."
    try:
        cupy = importlib.import_module("cupy")
        is_hip = cupy.cuda.runtime.is_hip
        if is_hip == (backend == "hip"):
            cupy.cuda.runtime.getDeviceCount()
            return cupy
    except Exception as error:  # CuPy reports a missing toolkit library in several ways
        absent = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        problem = "is not installed" if absent else f"does not work ({' '.join(str(error).split())[:300]})"
        raise UnsupportedError(f"CuPy {problem}. {remedy}") from error
    raise UnsupportedError(f"CuPy was built for {'ROCm' if is_hip else 'CUDA'}, but the GPU is {backend}. {remedy}")


def two_runtimes() -> str | None:
    """What is wrong and the remedy, if this process has loaded more than one HIP runtime."""
    paths = sorted(set(_HIP_LIBRARY.findall(Path("/proc/self/maps").read_text())))
    if len(paths) < 2:
        return None
    return (
        f"this process has loaded {len(paths)} HIP runtimes ({', '.join(paths)}), which share neither streams nor "
        "memory, and the one that starts later may find no GPU. PyTorch's wheels bring their own: import torch "
        "before cupy, mpi4py.MPI and shmem.init, and take a wheel for the major version of your ROCm."
    )


def check_same_runtime(kind: type) -> None:
    """Raise if a stream or GPU array of that type is PyTorch's, and may belong to another runtime than ours."""
    if kind in _cleared:
        return
    if any(base.__module__.startswith("torch") for base in kind.__mro__) and (problem := two_runtimes()):
        raise UnsupportedError(f"PyTorch's {kind.__name__} cannot be used: {problem}")
    _cleared.add(kind)


def _major(cupy: Any) -> int:
    return int(cupy.__version__.split(".")[0])


def lacks_hipcc(cupy: Any) -> bool:
    """From 14.1, CuPy on ROCm asks the `hipcc` on PATH for its headers, even before it loads a cached kernel."""
    version = tuple(map(int, cupy.__version__.split(".")[:2]))
    return bool(cupy.cuda.runtime.is_hip) and version >= (14, 1) and shutil.which("hipcc") is None


def current_stream_finder(cupy: Any) -> Callable[[int], Any]:
    """From a device's index to CuPy's current stream there. CuPy 12, which Frontier's guide pins, takes no index."""
    find: Callable[..., Any] = cupy.cuda.get_current_stream

    def on_device(index: int) -> Any:
        with cupy.cuda.Device(index):
            return find()

    return find if _major(cupy) >= 13 else on_device


class _Offered:
    """A stream's address in the form that CuPy 14 takes."""

    def __init__(self, ptr: int) -> None:
        self._ptr = ptr

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._ptr


def cupy_stream(cupy: Any, ptr: int, index: int, owner: object) -> Any:
    """CuPy's view of a stream that is not its own. It keeps the owner alive."""
    if _major(cupy) >= 14:
        stream = cupy.cuda.Stream.from_external(_Offered(ptr))
    else:
        stream = cupy.cuda.ExternalStream(ptr, index)
    stream.shmem_owner = owner
    return stream
