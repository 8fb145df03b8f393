"""Transforms with FFTW-MPI, through ctypes. It is only a peer: loaded where it is installed, and never linked."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from shmem import Array, system
from shmem.bench import data, timing
from shmem.bench.fields import Field
from shmem.bench.run import Entry, Run, Unavailable
from shmem.bench.timing import Contender

_MEASURE, _DESTROY_INPUT, _TRANSPOSED_IN, _TRANSPOSED_OUT = 0, 1, 1 << 29, 1 << 30
_FORWARD, _BACKWARD = -1, 1
_OPEN_MPI_SYMBOL = "ompi_mpi_comm_null"


def _open(file: str) -> ctypes.CDLL:
    """Load a library from the loader's search path, or else from this Python's environment."""
    for name in (file, f"{sys.prefix}/lib/{file}"):
        try:
            return ctypes.CDLL(name)
        except OSError as error:
            if "undefined symbol: ompi_" in str(error):
                raise Unavailable(f"{file} was built for Open MPI, and mpi4py has loaded another MPI") from error
            if not str(error).startswith(f"{name}: cannot open"):
                raise Unavailable(str(error)) from error
    raise Unavailable(f"not installed: {file} is neither on the library path nor in {sys.prefix}/lib")


def _load(file: str) -> tuple[ctypes.CDLL, Any]:
    """Load FFTW's MPI library if it fits mpi4py's MPI. Return it, and the C type of a communicator."""
    # conda-forge's builds name no MPI library, and take its symbols from the process.
    mpi = ctypes.CDLL(system.describe_mpi().path, ctypes.RTLD_GLOBAL)
    library = _open(file)
    is_open_mpi = hasattr(mpi, _OPEN_MPI_SYMBOL)
    handle_bytes = system.MPI._sizeof(system.MPI.Comm)  # noqa: SLF001
    if not is_open_mpi and handle_bytes != ctypes.sizeof(ctypes.c_int):
        raise Unavailable("mpi4py has loaded an MPI whose handles are neither MPICH's nor Open MPI's")
    # A build for MPICH loads beside any MPI, and would crash in its first call.
    path = re.findall(rf"/.*/{re.escape(file.removesuffix('.3'))}.*", Path("/proc/self/maps").read_text())[0]
    is_for_open_mpi = _OPEN_MPI_SYMBOL.encode() in Path(path).read_bytes()
    ours, its = (ctypes.cast(getattr(each, "MPI_Init", mpi.MPI_Init), ctypes.c_void_p) for each in (mpi, library))
    if is_for_open_mpi != is_open_mpi or its.value != ours.value:
        raise Unavailable(f"{path} was built for another MPI than mpi4py's {system.describe_mpi().library}")
    return library, ctypes.c_void_p if is_open_mpi else ctypes.c_int


class _Library:
    """FFTW-MPI in one precision, on the run's communicator. Making one is collective."""

    def __init__(self, run: Run, suffix: str) -> None:
        self._run, self._prefix, reason = run, f"fftw{suffix}", ""
        try:
            self._library, handle_type = _load(f"libfftw3{suffix}_mpi.so.3")
        except (Unavailable, OSError) as error:
            reason = str(error)
        if reasons := [text for text in run.comm.allgather(reason) if text]:
            raise Unavailable(reasons[0])
        self.comm = handle_type(run.comm.handle)
        version = ctypes.c_char.in_dll(self._library, f"{self._prefix}_version")
        self.version = ctypes.string_at(ctypes.addressof(version)).decode()
        # No threads are used. But mpi4py-fft would start them later, which resets the planner to one without MPI.
        with contextlib.suppress(Unavailable):
            _open(f"libfftw3{suffix}_threads.so.3")[f"{self._prefix}_init_threads"]()
        self.function("mpi_init")()
        self._wisdom = run.options.wisdom and bytes(run.options.wisdom / f"{self._prefix}-{run.size}-ranks.wisdom")
        if self._wisdom:
            if run.rank == 0:
                self.function("import_wisdom_from_filename")(self._wisdom)  # without a valid file, FFTW plans anew
            self.function("mpi_broadcast_wisdom")(self.comm)

    def function(self, name: str, returns: Any = None) -> Callable[..., Any]:
        """Look up a function by its name without the prefix. It takes ctypes' values, and integers as C's `int`."""
        function = self._library[f"{self._prefix}_{name}"]
        function.restype = returns
        return function

    def save_wisdom(self) -> None:
        """Keep what the planner has measured for later runs, if `--wisdom` asks for that. Collective."""
        if self._wisdom:
            self.function("mpi_gather_wisdom")(self.comm)
            if self._run.rank == 0 and not self.function("export_wisdom_to_filename", ctypes.c_int)(self._wisdom):
                self._run.report.say(f"FFTW could not write {self._wisdom.decode()}")


_library = functools.cache(_Library)


def _lengths(shape: tuple[int, ...]) -> tuple[int, Any]:
    """Return a shape as FFTW takes it: the number of axes, and their lengths."""
    return len(shape), (ctypes.c_ssize_t * len(shape))(*shape)


class _Transform:
    """Measured plans on slabs, with their arrays. The spectrum stays transposed, and nothing is scaled."""

    def __init__(self, library: _Library, field: Field, *, in_place: bool, round_trip: bool) -> None:
        self._library, self._field = library, field
        self.placement = "in place" if in_place else "out of place"
        self._allocate(in_place)
        self._given = field.block("field", self._slices)
        start = time.perf_counter()
        self._plans = [self._plan(_FORWARD)]
        if round_trip:
            self._plans.append(self._plan(_BACKWARD))
        self.planning_seconds = time.perf_counter() - start
        execute = library.function("execute")
        self._forward, self._backward = (functools.partial(execute, self._plans[i]) for i in (0, -1))
        self._points = math.prod(field.grid.shape)
        if round_trip:
            # Each round trip multiplies the field by the number of points. One more factor is spare, for partial sums.
            most = max(int(math.log(np.finfo(field.dtype).max, self._points)) - 1, 1)
            self.contender = Contender(self._round_trip, self._poison, self._count_wrong_after_round_trips)
        else:
            most = 1  # a call overwrites its input
            self.contender = Contender(self._forward, self._poison, self._count_wrong_modes)
        self.contender.most_calls, self.contender.close = most, self.close

    def _allocate(self, in_place: bool) -> None:
        """Make the arrays, and views of this rank's blocks in them with the axes in NumPy's order."""
        field, library = self._field, self._library
        shape, modes = field.grid.shape, field.spectrum_shape
        answers = [ctypes.c_ssize_t() for _ in range(4)]
        local_size = library.function("mpi_local_size_transposed", ctypes.c_ssize_t)
        count = local_size(*_lengths(modes), library.comm, *map(ctypes.byref, answers))
        rows, first_row, columns, first_column = (answer.value for answer in answers)
        self._slices = (slice(first_row, first_row + rows), *(slice(0, n) for n in shape[1:]))
        self._mode_slices = [slice(0, n) for n in modes]
        self._mode_slices[1] = slice(first_column, first_column + columns)

        self._source = data.aligned_empty((max(count, 1),), field.complex_dtype)
        self._target = self._source if in_place else data.aligned_empty(self._source.shape, field.complex_dtype)
        # A real line is padded to the size of its spectrum, out of place too.
        self._u = _start_of(self._source, (rows, *modes[1:])).view(field.dtype)[..., : shape[-1]]
        self._spectrum = _start_of(self._target, (columns, modes[0], *modes[2:])).swapaxes(0, 1)

    def _plan(self, sign: int) -> ctypes.c_void_p:
        library, is_forward = self._library, sign == _FORWARD
        arrays = (self._source, self._target) if is_forward else (self._target, self._source)
        arguments = [
            *_lengths(self._field.grid.shape),
            *(ctypes.c_void_p(data.address(a)) for a in arrays),
            library.comm,
        ]
        if self._field.dtype.kind == "f":
            name = "mpi_plan_dft_r2c" if is_forward else "mpi_plan_dft_c2r"
        else:
            name = "mpi_plan_dft"
            arguments.append(sign)
        flags = _MEASURE | _DESTROY_INPUT | (_TRANSPOSED_OUT if is_forward else _TRANSPOSED_IN)
        plan = library.function(name, ctypes.c_void_p)(*arguments, flags)
        if not plan:  # its planner makes the ranks agree
            raise Unavailable("it has no plan for this shape")
        return ctypes.c_void_p(plan)

    def _round_trip(self) -> None:
        self._forward()
        self._backward()

    def _poison(self) -> None:
        self._target.fill(np.nan)
        self._u[...] = self._given

    def _count_wrong_modes(self) -> int:
        return self._field.count_wrong(self._spectrum, "kept", self._mode_slices)

    def _count_wrong_after_round_trips(self) -> int:
        """Check the field, and then the spectrum of one more forward transform, since the way back overwrites it."""
        rounds = self.contender.calls_made
        self._u /= float(self._points) ** rounds
        wrong = self._field.count_wrong(self._u, "field", self._slices, rounds)
        self._poison()
        self._forward()
        return wrong + self._count_wrong_modes()

    def close(self) -> None:
        """Destroy the plans. Collective."""
        for plan in self._plans:
            self._library.function("destroy_plan")(plan)


def _start_of(array: Array, shape: tuple[int, ...]) -> Array:
    return array[: math.prod(shape)].reshape(shape)


def _at_its_best(run: Run, field: Field, round_trip: bool) -> Contender:
    """Plan in place and out of place, time both briefly, and keep the faster."""
    library = _library(run, "f" if field.complex_dtype == np.complex64 else "")
    if 1 in field.grid.shape:
        raise Unavailable("an axis has length 1")
    both = [_Transform(library, field, in_place=in_place, round_trip=round_trip) for in_place in (True, False)]
    library.save_wisdom()
    seconds = timing.estimate(run.world, [each.contender for each in both], run.budget / 4)
    faster, slower = both if seconds[0] <= seconds[1] else reversed(both)
    slower.close()
    contender = faster.contender
    contender.figures["planning_seconds"] = faster.planning_seconds
    contender.note = (
        f"{library.version}, {faster.placement}; {slower.placement} took {max(seconds) / min(seconds):.2f} times "
        f"as long, and {slower.planning_seconds:.2f} s more to plan"
    )
    return contender


def entries(run: Run, field: Field, *, round_trip: bool) -> list[Entry]:
    """List FFTW-MPI, on the host, for a forward transform of `field` or for one forward and back."""
    if run.on_gpu:
        return []
    return [Entry("FFTW-MPI", functools.partial(_at_its_best, run, field, round_trip), "fftw", "FFTW")]
