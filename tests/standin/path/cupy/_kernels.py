"""Run-time kernels, compiled for the host by the C++ compiler."""

import ctypes
import fcntl
import functools
import hashlib
import itertools
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from standin import device

from cupy import cuda
from cupy._core import ndarray

_PRELUDE = Path(__file__).with_name("kernel.h").read_text()
_C_TYPES = {"?": "bool", "f": "float", "d": "double", "F": "complex<float>", "D": "complex<double>"}


def _compiled(source, options, suffix):
    """The file that the compiler makes of it, once for all ranks and runs. Without the suffix it is the source."""
    headers = [path.read_text() for o in options if o.startswith("-I") for path in sorted(Path(o[2:]).glob("*.h"))]
    folder = Path(tempfile.gettempdir(), f"shmem-standin-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / (hashlib.sha256(repr((source, options, headers)).encode()).hexdigest() + suffix)
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            (text := path.with_suffix("")).write_text(source)
            command = ["c++", "-std=c++17", "-O1", "-fPIC", "-w", *options, text, "-o", f"{path}.new"]
            done = subprocess.run(command, text=True, capture_output=True)
            if done.returncode:
                raise RuntimeError(f"the kernel does not compile:\n{done.stderr}")
            os.rename(f"{path}.new", path)
    return path


@functools.cache
def _library(source, options=(), prelude=None):
    """A prelude is precompiled, since parsing C's headers would take a quarter of each kernel's time."""
    options = [option for option in options if option.startswith(("-I", "-D"))]
    if prelude:
        options += "-include", str(_compiled(prelude, [*options, "-xc++-header"], ".gch").with_suffix(""))
    return ctypes.CDLL(str(_compiled(source, [*options, "-shared", "-xc++"], ".so")))


def _by_value(argument):
    """As CuPy passes it: an int has 64 bits, and a float is a double."""
    if isinstance(argument, ndarray | cuda.MemoryPointer):
        return np.array(getattr(argument, "data", argument).ptr, np.uint64)
    if isinstance(argument, np.ndarray) and argument.size != 1:
        raise TypeError("You are trying to pass a numpy.ndarray as a kernel parameter. Only size 1 goes by value.")
    return np.array(0 if argument is None else argument)


class RawKernel:
    max_dynamic_shared_size_bytes = 48 << 10

    def __init__(self, code, name, options=(), backend="nvrtc"):
        self._has_barriers = "__syncthreads" in code or "shmem_device.h" in code
        self._options = tuple(options)
        code = re.sub(r"extern __shared__ (\w+) (\w+)\[\];", r"#define \2 ((\1*)standin::running->shared)", code)
        self._source = f"""{code}
            static void standin::run_thread() {{ standin::call(::{name}); }}
            extern "C" const int* standin_sizes() {{ return standin::sizes({name}); }}"""

    @property
    def kernel(self):
        self.compile()
        self.ptr = id(self)
        device.kernels[self.ptr] = self
        return self

    def compile(self):
        library = _library(self._source, self._options, _PRELUDE)
        library.standin_sizes.restype, library.standin_begin.restype = ctypes.POINTER(ctypes.c_int), ctypes.c_void_p
        return library

    def argument_bytes(self):
        return list(itertools.takewhile(bool, self.compile().standin_sizes()))

    def __call__(self, grid, block, arguments, shared_mem=0, stream=None):
        with stream or cuda.get_current_stream():
            cuda.current().add(self.bind(grid, block, arguments, shared_mem))

    def bind(self, grid, block, arguments, shared_mem):
        library, values = self.compile(), [_by_value(argument) for argument in arguments]
        expected = self.argument_bytes()
        if [value.nbytes for value in values] != expected:
            raise TypeError(f"the kernel takes arguments of {expected} bytes, not {[v.nbytes for v in values]}")
        sizes = [*(*grid, 1, 1)[:3], *(*block, 1, 1)[:3]]
        if min(sizes) < 1 or np.prod(block) > 1024 or max(sizes[1:3]) > 65535:
            raise RuntimeError(f"invalid launch: grid {grid}, block {block}")
        if shared_mem > (64 << 10 if cuda.runtime.is_hip else self.max_dynamic_shared_size_bytes):
            raise RuntimeError(f"invalid launch: {shared_mem} bytes of shared memory")

        def run():
            pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
            launch = library.standin_begin(
                (ctypes.c_uint * 6)(*sizes), pointers, self._has_barriers, ctypes.c_long(shared_mem)
            )
            while not library.standin_resume(ctypes.c_void_p(launch)):
                yield

        return run


def _c_type(dtype):
    return _C_TYPES.get(dtype.char) or f"std::{dtype.name}_t"


class ElementwiseKernel:
    """Every output must be passed."""

    def __init__(self, in_params, out_params, operation, name="kernel", preamble=""):
        self._inputs = len(in_params.split(","))
        self._parameters = [parameter.split() for parameter in f"{in_params},{out_params}".split(",")]
        self._operation, self._preamble = operation, preamble

    def __call__(self, *arguments, size=None):
        types, lines, arrays, shapes = {}, [], [], []
        for n, ((*raw, kind, name), argument) in enumerate(zip(self._parameters, arguments, strict=True)):
            values = argument.raw if isinstance(argument, ndarray) else np.array(argument, kind if kind[1:] else None)
            if values.ndim and not isinstance(argument, ndarray):
                raise TypeError(f"Unsupported type {type(argument)}")
            if values.dtype != (kind if kind[1:] else types.setdefault(kind, values.dtype)):
                raise TypeError(f"Type is mismatched. {name} {values.dtype} {kind}")
            c_type = _c_type(values.dtype)
            lines.append(f"auto{'*' if raw else '&'} {name} = (({c_type}*)p_[{n}]){'' if raw else '[i]'};")
            arrays.append((values, bool(raw)))
            shapes += [] if raw else [values.shape]
        shape = np.broadcast_shapes(*shapes) if size is None else (size,)
        library = _library(f"""#include <complex>\n#include <cstdint>\nusing std::complex;\n#define __device__
            {"".join(f"typedef {_c_type(dtype)} {name};" for name, dtype in types.items())}\n{self._preamble}
            extern "C" void run(void** p_, long n_) {{
              for (long i = 0; i < n_; ++i) {{ {"".join(lines)} {self._operation}; }}
            }}""")

        def run():
            dense = [np.array(a if raw else np.broadcast_to(a, shape), order="C") for a, raw in arrays]
            library.run(
                (ctypes.c_void_p * len(dense))(*(a.ctypes.data for a in dense)),
                ctypes.c_long(np.prod(shape, dtype=int)),
            )
            for (target, _), values in list(zip(arrays, dense, strict=True))[self._inputs :]:
                target[...] = values

        cuda.current().add(run)
        outputs = arguments[self._inputs :]
        return outputs[0] if len(outputs) == 1 else outputs
