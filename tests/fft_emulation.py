"""The GPU's local transforms on the host, so that their planning and their kernels are tested without a GPU.

The kernels are compiled as plain C++. NumPy stands in for the FFT library, and takes every liberty that one may.
"""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from shmem._device.arrays import Buffer, host_view
from shmem.fft import _implementation
from shmem.fft._fused import host
from shmem.fft._local import runtime
from shmem.fft._local.generated.lines import Target
from shmem.fft._local.gpu import GpuLibrary

H100 = Target("cuda", 227 << 10, 50 << 20, 132)
TURING = Target("cuda", 64 << 10, 4 << 20, 40)
MI250X = Target("hip", 64 << 10, 8 << 20, 110)

PRELUDE = """
#define __device__
#define __global__
#define __launch_bounds__(n)
struct Triple { int x, y; };
static Triple gridDim, blockDim, blockIdx, threadIdx;
union Word { long long number; double real; };
template <class T> T take(Word w) { return (T)w.number; }
template <> double take(Word w) { return w.real; }
template <class... A> void launch(void (*kernel)(A...), Triple grid, Triple block, const Word* words) {
  gridDim = grid, blockDim = block;
  const Word* next = words;
  auto run = [&](A... arguments) {
    for (int n = 0; blockIdx = {n % grid.x, n / grid.x}, n < grid.x * grid.y; ++n)
      for (threadIdx.y = 0; threadIdx.y < block.y; ++threadIdx.y)
        for (threadIdx.x = 0; threadIdx.x < block.x; ++threadIdx.x) kernel(arguments...);
  };
  struct InOrder { InOrder(decltype(run) f, A... arguments) { f(arguments...); } };
  InOrder{run, take<A>(*next++)...};
}
"""


@functools.cache
def compiled_kernel(source, name):
    text = PRELUDE + source + 'extern "C" void run(int m, int n, int x, int y, const Word* words) '
    text += f"{{ launch({name}, {{m, n}}, {{x, y}}, words); }}\n"
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    path = Path(tempfile.gettempdir()) / f"shmem-fft-kernels-{os.getuid()}-{digest}.so"
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}")
        command = [
            "c++",
            "-std=c++17",
            "-fsanitize=alignment",
            "-fsanitize-undefined-trap-on-error",
            "-shared",
            "-fPIC",
        ]
        subprocess.run([*command, "-xc++", "-", "-o", draft], input=text, text=True, check=True)
        draft.replace(path)
    return ctypes.CDLL(str(path)).run


class EmulatedPlan:
    nbytes = 0

    def __init__(self, batch, quirks):
        self.batch, self.quirks = batch, quirks
        self.is_real = batch.src.dtype != batch.dst.dtype
        assert 1 <= len(batch.lengths) <= (1 if self.is_real and quirks.real_plans_in_one_axis else 3)
        assert min(batch.repeats, batch.src.stride, batch.src.distance, batch.dst.stride, batch.dst.distance) >= 1

    def _array(self, address, side):
        assert address % np.promote_types(side.dtype, np.complex64).itemsize == 0, "real data must align like complex"
        steps = [side.stride * int(np.prod(side.embed[axis + 1 :])) for axis in range(len(side.embed))]
        strides = [step * side.dtype.itemsize for step in (side.distance, *steps)]
        return host_view(address, (self.batch.repeats, *side.embed), side.dtype, strides, None)

    def _scribble(self, address, side, array):
        if self.quirks.fills_gaps:
            array = host_view(address, (self.batch.span(side),), side.dtype, None, None)
        array[...] = np.nan

    def __call__(self, dst, src, inverse):
        batch, quirks = self.batch, self.quirks
        result, source = self._array(dst, batch.dst), self._array(src, batch.src)
        assert (dst == src and batch.dst == batch.src) or not np.shares_memory(result, source)
        options = {"axes": range(1, source.ndim), "s": batch.lengths, "norm": "forward" if inverse else "backward"}
        functions = (np.fft.rfftn, np.fft.irfftn) if self.is_real else (np.fft.fftn, np.fft.ifftn)
        values = functions[inverse](source.astype(np.result_type(source, float)), **options)
        even = batch.lengths[-1] % 2 == 0
        if self.is_real and inverse:
            ends = np.fft.ifftn(source[..., [0, -1]], axes=range(1, source.ndim - 1), norm="forward").imag
            values += ends[..., :1] + even * ends[..., 1:]
        if self.is_real and (inverse or quirks.overwrites_real_input):
            self._scribble(src, batch.src, source)
        self._scribble(dst, batch.dst, result)
        result[...] = values


class EmulatedRuntime:
    vendor = "cuda"

    def __init__(self, quirks):
        self.quirks = quirks

    def plan(self, batch):
        return EmulatedPlan(batch, self.quirks)

    def load(self, source, name):
        function = compiled_kernel(source, name)

        def launch(grid, block, arguments, shared_bytes):
            assert 0 < block[0] * block[1] <= 256 and grid[0] > 0 and {*map(type, arguments)} <= {int, float}
            function(*grid[:2], *block[:2], b"".join(np.array(number).tobytes() for number in arguments))

        return launch

    def upload(self, table):
        return Buffer(np.frombuffer(table.tobytes(), np.uint8).copy())


def emulate_gpu(monkeypatch, team, quirks, small_bytes=0):
    """Makes later plans use the GPU's local transforms. On a GPU they are real, and only the quirks are forced."""
    on_host = team.device.backend == "host"
    if on_host and not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")

    def make_library(state, norm, recipe):
        made = EmulatedRuntime(quirks) if on_host else runtime.Runtime(state.backend)
        if not on_host and quirks != runtime.Quirks():
            made.quirks = quirks
        library = GpuLibrary(made, norm)
        library.small_bytes = small_bytes or 1
        return library

    def setting_of(state, recipe, plain=_implementation.setting_of):
        setting = plain(state, recipe)
        return setting._replace(pushes=False, queues=setting.pushes) if on_host else setting

    def pointwise(turn, source, *others, plain=host.pointwise):
        """A GPU's pointwise kernels apply the norm that its library leaves out. The host's own passes leave none."""
        run = plain(turn, source, *others)

        def scale_and_run(values):
            values.array(source)[...] *= turn.scale
            run(values)

        return scale_and_run if turn.incoming else run

    monkeypatch.setattr(host, "pointwise", pointwise)
    monkeypatch.setattr("shmem.fft._local.vendor.gather._MAX_BLOCKS", 7)
    monkeypatch.setattr(_implementation, "make_library", make_library)
    monkeypatch.setattr(_implementation, "setting_of", setting_of)
