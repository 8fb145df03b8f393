"""The text and the constants of a kernel. Pure arithmetic, so it needs no GPU."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmem.fft._local.generated import tiling
from shmem.fft._local.generated.tiling import Tiling
from shmem.fft._local.vendor import tables
from shmem.fft._planning.problem import Transform, complex_dtype

ENTRY = "shmem_fft"
_TEMPLATES = ("memory.h", "stockham.h", "transform.h", "ring.h")

Kind = Literal["one_axis", "two_axes"]
"""The templates in kernels.h."""


class Target(NamedTuple):
    """What a kernel is made for."""

    vendor: str
    shared_bytes: int
    """The most that one block can have."""
    values: int = 0
    """The most numbers that a thread should hold. With 0 the vendor and the precision decide."""


@dataclass(frozen=True)
class Line:
    """One transform as an FFT, with the mappings of transform.h on either side."""

    transform: Transform
    dtype: np.dtype[Any]
    """Of its input."""
    norm: str

    @property
    def across(self) -> bool:
        return self.transform.axis != -1

    @property
    def is_halved(self) -> bool:
        """Whether pairs of real numbers pass as complex ones."""
        transform = self.transform
        return transform.kind == "rfft" and not self.across and transform.length % 2 == 0

    @property
    def result_dtype(self) -> np.dtype[Any]:
        return self.transform.result_dtype(self.dtype)

    @property
    def length(self) -> int:
        """Of the FFT."""
        kind, length = self.transform.kind, self.transform.length
        return kind.period(length) if kind.number == 1 else length // (1 + self.is_halved)

    @property
    def is_supported(self) -> bool:
        return 1 < self.length <= tiling.MAX_LENGTH and tiling.is_smooth(self.length)

    @property
    def mappings(self) -> tuple[str, str]:
        """Before the FFT and after it."""
        if not self.transform.is_fourier:
            return "kTable", "kTable"
        if self.transform.inverse:
            return "kHalf" if self.is_halved else "kHermitian" if self.transform.kind == "rfft" else "kPlain", "kPlain"
        return "kPlain", "kHalf" if self.is_halved else "kPlain"


class Kernel(NamedTuple):
    kind: Kind
    lines: tuple[Line, ...]
    tilings: tuple[Tiling, ...]
    threads: int
    shared_bytes: int
    resident: int
    """Blocks on a multiprocessor, as a hint to NVIDIA's compiler. 0 leaves it open."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return complex_dtype(self.lines[0].dtype)

    def __str__(self) -> str:
        names = (f"{'i' * t.inverse}{t.kind} of {t.length}" for t in (line.transform for line in self.lines))
        return f"{' and '.join(names)} in {self.lines[0].dtype}"


def usual_values(vendor: str, dtype: np.dtype[Any]) -> int:
    """As many as fill 64 registers. AMD's shared memory holds fewer tiles, so each needs more threads."""
    return (256 if vendor == "cuda" else 128) // complex_dtype(dtype).itemsize


@functools.lru_cache(maxsize=256)
def design(kind: Kind, lines: tuple[Line, ...], target: Target) -> Kernel | None:
    """None if the generator has no kernel for these transforms."""
    if not all(line.is_supported for line in lines):
        return None
    itemsize = complex_dtype(lines[0].dtype).itemsize
    values = target.values or usual_values(target.vendor, lines[0].dtype)

    def choose(line: Line, threads: int = 0) -> Tiling | None:
        can_halve, room = line.mappings[1] == "kPlain", target.shared_bytes
        return tiling.choose(
            line.length, itemsize, values, room, across=line.across, can_halve=can_halve, threads=threads
        )

    leader = max(lines, key=lambda line: line.across)
    if (first := choose(leader)) is None:
        return None
    threads = first.threads * first.lines
    tilings = tuple(filter(None, (first if line is leader else choose(line, threads) for line in lines)))
    if len(tilings) < len(lines):
        return None
    shared_bytes = max(each.shared_bytes(itemsize) for each in tilings)
    most = max(each.values for each in tilings)
    resident = tiling.resident_blocks(threads, tiling.registers(most, itemsize), shared_bytes, target.shared_bytes)
    return Kernel(kind, lines, tilings, threads, shared_bytes, resident * (target.vendor == "cuda"))


def _roots(numerators: Any, denominator: int) -> NDArray[np.complex128]:
    """exp(-2 pi i k / n), correctly rounded where long double is wider than double, and exact on the axes."""
    turns = np.asarray(numerators, np.longdouble) * 4 / denominator
    quarters = np.rint(turns)
    rest = np.exp(-2j * np.arctan(np.longdouble(1)) * (turns - quarters))
    return np.asarray(rest * np.array([1, -1j, -1, 1j])[quarters.astype(int) % 4], np.complex128)


def _twiddles(radices: tuple[int, ...]) -> NDArray[np.complex128]:
    """A stage whose earlier radices multiply to `span` finds that of leg r and butterfly b at `r * span + b`."""
    parts, span = [np.ones(1, complex)], 1
    for radix in radices:
        parts.append(_roots(np.outer(np.arange(1, radix), np.arange(span)).ravel(), span * radix))
        span *= radix
    return np.concatenate(parts)


def _terms(table: tables.Table, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The table as `Terms` of transform.h, each of which is as long as three complex numbers."""
    rows = np.zeros((len(table.to), 3), dtype)
    rows[:, :2] = table.weights
    rows[:, 2:].view(np.int32)[:, :2] = table.sources
    return rows.ravel()


def _describe(number: int, line: Line, tile: Tiling, has_idle_threads: bool, start: int) -> tuple[str, NDArray[Any]]:
    """The struct for one line, and its constants, which begin at `start` among the kernel's."""
    transform, (load, store), dtype = line.transform, line.mappings, complex_dtype(line.dtype)
    dropped, inverse, terms = transform.dropped, transform.inverse, [0, 0]
    before = after = np.zeros(0, dtype)
    if not transform.is_fourier:
        first, fourier, last = tables.detour(transform, line.norm, real=False)
        before, after, inverse = _terms(first, dtype), _terms(last, dtype), fourier.inverse
        terms = [1 + bool((table.sources[:, 1] >= 0).any()) for table in (first, last)]
    elif line.is_halved:
        roots = -1j * _roots(np.arange(line.length + 1), transform.length)
        before, after = (roots.conj().astype(dtype), after) if inverse else (before, roots.astype(dtype))
    if transform.kind == "rfft":
        dropped = range(dropped.start, transform.length + 1)
    twiddles = _twiddles(tile.radices).astype(dtype)

    numbers = {
        "kLength": line.length,
        "kStages": len(tile.radices),
        "kThreads": tile.threads,
        "kLines": tile.lines,
        "kValues": tile.values,
        "kSlots": tile.slots,
        "kResults": transform.length if transform.inverse else transform.compact,
        "kDropFrom": dropped.start,
        "kDropTo": dropped.stop,
        "kShift": transform.wide - transform.compact,
        "kLoadTerms": terms[0],
        "kStoreTerms": terms[1],
        "kTwiddles": start,
        "kLoadTable": start + len(twiddles),
        "kStoreTable": start + len(twiddles) + len(before),
    }
    flags = {
        "kAcross": line.across,
        "kInHalves": tile.in_halves,
        "kHasIdleThreads": has_idle_threads,
        "kInverseFft": inverse,
        "kZeroNyquist": transform.nyquist is not None,
    }
    spans = list(itertools.accumulate(tile.radices[:-1], operator.mul, initial=1))
    every, gaps = zip(*tile.gaps, strict=True)
    source, result = (
        "Real" if side.kind == "f" and not line.is_halved else "Complex" for side in (line.dtype, line.result_dtype)
    )
    members = [
        f"typedef {source} Source",
        f"typedef {result} Result",
        f"static constexpr Mapping kLoad = {load}, kStore = {store}",
        f"static constexpr int kRadices[] = {_braces(tile.radices)}, kSpans[] = {_braces(spans)}",
        f"static constexpr int kGapEvery[] = {_braces(every)}, kGaps[] = {_braces(gaps)}",
        *(f"static constexpr int {name} = {value}" for name, value in numbers.items()),
        *(f"static constexpr bool {name} = {str(bool(value)).lower()}" for name, value in flags.items()),
    ]
    text = f"struct Line{number} {{\n" + "".join(f"  {member};\n" for member in members) + "};\n"
    return text, np.concatenate([twiddles, before, after])


def _braces(items: Any) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _unit_roots(radices: set[int]) -> str:
    text = ""
    for n in sorted({n for radix in radices for n in range(3, radix + 1) if radix % n == 0}):
        roots = _braces(f"{{Real({w.real!r}), Real({w.imag!r})}}" for w in _roots(range(n), n).tolist())
        text += f"template <> DEVICE Complex unit_root<{n}>(int k) {{ constexpr Complex roots[] = {roots}; "
        text += "return roots[k]; }\n"
    return text


@functools.cache
def _template(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


@functools.cache
def _device_header() -> str:
    """The text of `shmem_device.h`. It is not included by name, since CuPy's cache would miss a change to it."""
    return (Path(__file__).parents[3] / "include" / "shmem_device.h").read_text().replace("#pragma once\n", "")


def preamble(dtype: np.dtype[Any], lines: Sequence[tuple[Line, Tiling, bool]]) -> tuple[str, NDArray[Any]]:
    """The templates and the structs `Line0`, `Line1`..., and the array to pass as `constants`.

    Each line comes with its tiling, and with whether some of the block's threads are idle in it.
    """
    real, constants = "float" if dtype.itemsize == 8 else "double", np.zeros(0, dtype)
    text = _device_header() + f"typedef {real} Real;\n#define Vector {real}2\n" + _template("butterflies.h")
    text += _unit_roots({radix for _, tile, _ in lines for radix in tile.radices}) + "".join(map(_template, _TEMPLATES))
    for number, line in enumerate(lines):
        struct, own = _describe(number, *line, len(constants))
        text, constants = text + struct, np.concatenate([constants, own])
    return text, constants


def generate(kernel: Kernel) -> tuple[str, NDArray[Any]]:
    """The source, and the array to pass as `constants`."""
    idle = [tile.threads * tile.lines < kernel.threads for tile in kernel.tilings]
    text, constants = preamble(kernel.dtype, list(zip(kernel.lines, kernel.tilings, idle, strict=True)))
    bounds = f"{kernel.threads}, {kernel.resident}" if kernel.resident else kernel.threads
    lines = ", ".join(f"Line{number}" for number in range(len(kernel.lines)))
    text += f"#define ENTRY {ENTRY}\n#define BOUNDS {bounds}\n#define BODY {kernel.kind}<{lines}>\n"
    return text + _template("kernels.h") + _template("entry.h"), constants
