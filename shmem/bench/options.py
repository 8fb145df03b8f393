"""The command line."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")

SUITES = (
    *("alltoall", "collectives", "one-sided", "transpose", "fft", "overlap", "scaling", "startup"),
    *("scale", "spectral", "sweep", "round-trip", "solver", "files", "halo", "migrate", "particles"),
    *("frameworks", "fluidsim"),
)
"""Each is a module of this package with a function `suite(run)`."""
OPERATIONS = ("barrier", "alltoall", "allreduce", "broadcast", "allgather", "reduce_scatter", "alltoallv")
CASES = {
    "particles": ("lattice", "clustered", "shuffled", "step"),
    "solver": ("first-call", "repeated-call", "navier-stokes", "mhd", "gross-pitaevskii", "vorticity"),
    "spectral": ("dealiased", "cosine", "plain", "support", "wire"),
}
CONTENDERS = {
    "routes": "shmem with the mpi and staged routes forced",
    "tuned": "shmem's FFT with tune=True",
    "library": "shmem's FFT on a GPU without generated kernels",
    "plain": "shmem into an array that is not symmetric",
    "jax": "shmem's FFT in a jitted JAX function, where JAX is installed",
    "torch": "shmem's FFT in a compiled PyTorch function, where PyTorch is installed",
    "transforms": "for a solver, its transforms with no work between them",
    "by-hand": "for particles, a kernel with a thread for each; on the host, NumPy's expressions",
    "mpi": "MPI on the arrays themselves; for transposes and FFTs, with a pack and an unpack",
    "pinned": "copy out, MPI, copy in, through pinned memory",
    "limit": "a plain copy of the same bytes; for FFTs and solvers, the whole array in one process",
    "fftw": "FFTW-MPI, on the host, where it is installed",
    "mpi4py-fft": "on the host, where it is installed",
    "fluidfft": "for fluidsim, fluidfft's other MPI plugins, where they are installed",
    "shmem4py": "on the host; needs the launcher of the OpenSHMEM that it was built with",
    "nvshmem": "through nvshmem4py's bindings; may hang where ranks share a GPU",
}
_THREE_AXES = ("transpose", "scaling", "solver", "files", "halo", "particles", "fluidsim")
"""The suites that refuse a shape with two axes."""
_OPT_IN = {"plain", "shmem4py", "nvshmem"}
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
DTYPES = ("float32", "float64", "complex64", "complex128")


class Grid(NamedTuple):
    """An array with two or three axes, and how it is cut."""

    shape: tuple[int, ...]
    dtype: str
    pencils: bool = False

    def ranks(self, size: int) -> tuple[int, int]:
        """Return the numbers of ranks along the first two axes. Pencils are as square as `size` ranks allow."""
        q = max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0) if self.pencils else 1
        return size // q, q

    def plan_grid(self, size: int) -> tuple[int, ...] | None:
        """Return the `grid` of a plan on `size` ranks. Unless pencils were asked for, the plan chooses."""
        return (*self.ranks(size), 1) if self.pencils else None

    def label(self, size: int) -> str:
        """Describe the case on `size` ranks."""
        p, q = self.ranks(size)
        return f"{'x'.join(map(str, self.shape))} {self.dtype}, " + (f"{p}x{q} pencils" if q > 1 else "slabs")


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+)([KMG]?)(?:i?B)?", text, re.IGNORECASE)
    nbytes = int(match[1]) * _UNITS[match[2].upper()] if match else 0
    if not nbytes or nbytes % 4:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive multiple of 4 bytes, such as 8, 4K or 16M")
    return nbytes


def _grid(text: str) -> Grid:
    match = re.fullmatch(rf"([1-9]\d*)((?:x[1-9]\d*){{0,2}})(?::({'|'.join(DTYPES)}))?(:pencils)?", text)
    if not match:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not N, NxN or NxNxN, then optionally :DTYPE ({', '.join(DTYPES)}) and :pencils"
        )
    lengths = (match[1] + match[2]).split("x") if match[2] else [match[1]] * 3
    if match[4] and len(lengths) == 2:
        raise argparse.ArgumentTypeError(f"{text!r} has two axes, and pencils need three")
    return Grid(tuple(map(int, lengths)), match[3] or "complex64", bool(match[4]))


def _one_of(names: Collection[str]) -> Callable[[str], str]:
    def check(text: str) -> str:
        if text not in names:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(names)}")
        return text

    return check


def _list_of(item: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: [item(part) for part in text.split(",")]


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return kind(text)

    return number


def _output(text: str) -> Path:
    if not Path(text).parent.is_dir() or Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} must name a file in a folder that exists")
    return Path(text)


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} must name a folder that exists")
    return Path(text)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    """Parse the command line. The result's `contenders` is the set of those that are to run."""
    parser = argparse.ArgumentParser(
        prog="python -m shmem.bench",
        description="Times shmem and its peers alternately, and checks every result. Run it under mpirun.",
        epilog="contenders (* only on request):\n"
        + "\n".join(f"  {name + '*' * (name in _OPT_IN):12}{text}" for name, text in CONTENDERS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, names = parser.add_argument, _list_of(_one_of(CONTENDERS))
    add("suites", nargs="*", type=_one_of(SUITES), metavar="SUITE", help=f"{', '.join(SUITES)} (alltoall)")
    add("--sizes", type=_list_of(_size), help="bytes per peer, or for allreduce and broadcast in all, such as 8,4K,16M")
    operations = _list_of(_one_of(OPERATIONS))
    add("--operations", type=operations, default=OPERATIONS, help=f"for collectives: some of {', '.join(OPERATIONS)}")
    cases = [name for own in CASES.values() for name in own]
    help_text = "; ".join(f"for {suite}: some of {', '.join(own)}" for suite, own in CASES.items())
    add("--cases", type=_list_of(_one_of(cases)), default=cases, help=help_text)
    add(
        "--shapes",
        type=_list_of(_grid),
        help="such as 512,256:float64:pencils,500x384x270; for the FFT's suites also 8192x8192:float32",
    )
    add("--count", type=_positive(int), default=60, metavar="N", help="for sweep: random shapes (%(default)s)")
    add("--seed", type=int, default=0, metavar="N", help="for sweep: which random shapes (%(default)s)")
    add(
        "--particles",
        type=_positive(int),
        metavar="N",
        help="for migrate: particles on each rank, and the most rows of a round trip",
    )
    add("--budget", type=_positive(float), metavar="SECONDS", help="timing per case (1; for sweep 0.2)")
    add("--samples", type=_positive(int), default=7, metavar="N", help="samples per contender (%(default)s)")
    add("--with", dest="added", type=names, default=[], metavar="NAMES", help="contenders to add")
    add("--without", type=names, default=[], metavar="NAMES", help="contenders to leave out")
    add("--only", type=names, metavar="NAMES", help="the only contenders beside shmem's plain call")
    add("--wisdom", type=_folder, metavar="FOLDER", help="keep FFTW's measured plans there, for later runs")
    add("--json", type=_output, metavar="FILE", help="save the results")
    add("--plot", type=_output, metavar="FILE", help="draw the results; needs the extra shmem[plot]")
    add("--load", type=Path, nargs="+", metavar="FILE", help="print and plot saved results, and measure nothing")
    options = parser.parse_intermixed_args(arguments)
    if options.load and (options.suites or options.json):
        parser.error("--load measures nothing, so it takes neither suites nor --json")
    options.suites = list(dict.fromkeys(options.suites or ["alltoall"]))
    for name in options.suites:
        if name in _THREE_AXES and any(len(grid.shape) == 2 for grid in options.shapes or ()):
            parser.error(f"{name} needs shapes with three axes. fft, spectral, sweep and round-trip also take two")
        if name in CASES and not set(CASES[name]) & set(options.cases):
            parser.error(f"--cases names no case of {name}: {', '.join(CASES[name])}")
    options.contenders = {*(options.only or CONTENDERS.keys() - _OPT_IN), *options.added} - set(options.without)
    return options
