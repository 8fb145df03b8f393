"""The text and the constants of a kernel. Pure arithmetic, so it needs no GPU."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmem.fft._local.generated.kernels import Kernel
from shmem.fft._local.generated.lines import Line
from shmem.fft._local.generated.tiling import Tiling
from shmem.fft._local.vendor import tables
from shmem.fft._planning.problem import complex_dtype

ENTRY = "shmem_fft"
_TEMPLATES = ("memory.h", "stockham.h", "transform.h", "ring.h")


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
    elif "kHalf" in (load, store):
        roots = -1j * _roots(np.arange(line.whole + 1), transform.length)
        before, after = (roots.conj().astype(dtype), after) if inverse else (before, roots.astype(dtype))
    if load == "kBetween":
        roots = _roots(np.outer(np.arange(line.length), np.arange(line.parts)).ravel(), line.whole)
        before = (roots.conj() if inverse else roots).astype(dtype)
    if store == "kBetween":
        after = after[:0]
    points = transform.support // (1 + line.is_halved)
    if transform.kind == "rfft":
        dropped = range(dropped.start, transform.length + 1)
    twiddles = _twiddles(tile.radices).astype(dtype)

    numbers = {
        "kLength": line.length,
        "kWhole": line.whole,
        "kParts": line.parts,
        "kSupport": points,
        "kStages": len(tile.radices),
        "kThreads": tile.threads,
        "kLines": tile.lines,
        "kValues": tile.values,
        "kSlots": tile.slots,
        "kSources": transform.compact if transform.inverse else points,
        "kResults": points if transform.inverse else transform.compact,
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
        "kStrided": line.is_strided,
        "kTurns": line.turns,
        "kInHalves": tile.in_halves,
        "kHasIdleThreads": has_idle_threads,
        "kInverseFft": inverse,
        "kZeroNyquist": transform.nyquist is not None,
    }
    spans = list(itertools.accumulate(tile.radices[:-1], operator.mul, initial=1))
    every, gaps = zip(*tile.gaps, strict=True)
    source, result = (
        element_type(side.kind == "f" and not line.is_halved, is_wired)
        for side, is_wired in zip(line.stored, line.wired, strict=True)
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


def element_type(is_real: bool, is_wired: bool) -> str:
    """Its name in butterflies.h."""
    return ("Wire" if is_wired else "") + ("Real" if is_real else "Complex")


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
    text = _device_header() + f"typedef {real} Real;\n#define Vector {real}2\n"
    text += '#define DEVICE __device__ __forceinline__\n#define UNROLLED _Pragma("unroll")\n' + _template(
        "butterflies.h"
    )
    text += _unit_roots({radix for _, tile, _ in lines for radix in tile.radices}) + "".join(map(_template, _TEMPLATES))
    for number, line in enumerate(lines):
        struct, own = _describe(number, *line, len(constants))
        text, constants = text + struct, np.concatenate([constants, own])
    return text, constants


def generate(kernel: Kernel) -> tuple[str, NDArray[Any]]:
    """The source, and the array to pass as `constants`."""
    idle = [tile.threads * tile.lines < kernel.threads for tile in kernel.tilings]
    text, constants = preamble(kernel.dtype, list(zip(kernel.lines, kernel.tilings, idle, strict=True)))
    bounds = f"{kernel.threads}, {kernel.resident}" if kernel.vendor == "cuda" else kernel.threads
    text += "constexpr unsigned kSourcePieces = {}, kResultPieces = {};\n".format(*kernel.pieces)
    text += f"constexpr bool kOneQueue = {str(kernel.vendor == 'hip').lower()};\n"
    lines = ", ".join(f"Line{number}" for number in range(len(kernel.lines)))
    text += f"#define ENTRY {ENTRY}\n#define BOUNDS {bounds}\n#define BODY {kernel.kind}<{lines}>\n"
    return text + _template("kernels.h") + _template("entry.h"), constants
