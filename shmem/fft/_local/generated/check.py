"""Compares a generated kernel with the FFT library on a few lines, before a plan trusts it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmem.fft._local.generated.kernels import Pace
from shmem.fft._local.generated.launches import GeneratedPass
from shmem.fft._local.runtime import Runtime
from shmem.fft._planning import routing
from shmem.fft._planning.passes import Library, Pass, chain
from shmem.fft._planning.problem import Form, transformed
from shmem.fft._planning.routing import Routing
from shmem.fft._planning.transposes import Parcel
from shmem.fft._planning.views import INPUT, OUTPUT, WORKSPACE, Memory, dense

_LINES = 19  # more than a tile of strided ones, and no multiple of it
_LAG = 1  # the shortest, at which blocks wait for each other most
_PLANES = 4 * _LAG  # twice the ring, so that every slot is used again
_WIDTH = 3  # lines of a slice, which likewise makes twice as many slices as slots
_TOLERANCE = 64  # in units of the precision's epsilon, where rounding gives about 2


def difference(runtime: Runtime, work: GeneratedPass, library: Library) -> str | None:
    """What is wrong with the pass's kernel, if anything. `library` has no generator."""
    kernel, first = work.kernel, work.kernel.lines[0]
    shape = [1] * -min(work.axes)
    for transform in work.transforms:
        shape[transform.axis] = transform.compact if transform.inverse else transform.support
    if kernel.kind == "two_axes":
        shape = [_PLANES, *shape]
    else:
        shape = [*shape[:-1], _LINES] if first.is_strided else [_LINES, *shape]
    source = Form(tuple(shape), first.stored[0])
    result, values = work.result(source), _noise(np.random.default_rng(0), source)
    precise = transformed(Form(source.shape, first.dtype), work.transforms)
    passes = library.passes(work.transforms, first.dtype)
    expected = _run(runtime, library, passes, values.astype(first.dtype), precise).reshape(precise.shape)

    loads, values = _in_pieces(values, work.axes[0], kernel.pieces[0])
    stores, expected = _in_pieces(expected.astype(result.dtype), work.axes[-1], kernel.pieces[1])
    for lag in {"one_axis": [0], "two_axes": [_LAG], "split": [0, _LAG]}[kernel.kind]:
        found = _run(runtime, library, [work.anew(Pace(lag, _WIDTH)).routed(loads, stores)], values, result)
        error = math.sqrt((abs(found - expected.ravel()) ** 2).sum() / (abs(expected) ** 2).sum())
        if not error <= _TOLERANCE * np.finfo(result.dtype).eps:
            return f"differs from the FFT library by {error:.1e} of the result"
    return None


def _in_pieces(array: Any, axis: int, count: int) -> tuple[Routing | None, Any]:
    """The array cut along an axis, with one piece behind the other as in a send buffer."""
    if not count:
        return None, array
    parts, parcels, corner = np.array_split(array, count, axis), [], [0] * array.ndim
    for part in parts:
        parcels.append(Parcel(0, part.shape, tuple(corner)))
        corner[axis] += part.shape[axis]
    buffer = dense(OUTPUT, 0, Form(array.shape, array.dtype))
    packed = np.concatenate([part.ravel() for part in parts]).reshape(array.shape)
    return routing.to_send_buffer(parcels, axis, buffer, (), (0,) * array.ndim), packed


def _noise(rng: np.random.Generator, form: Form) -> Any:
    numbers = rng.random(form.nbytes // np.finfo(form.dtype).dtype.itemsize, np.finfo(form.dtype).dtype) - 0.5
    return numbers.view(form.dtype).reshape(form.shape)


def _run(runtime: Runtime, library: Library, passes: Sequence[Pass], values: Any, form: Form) -> Any:
    src, dst = dense(INPUT, 0, Form(values.shape, values.dtype)), dense(OUTPUT, 0, form)
    where = (slice(None),) * values.ndim
    steps = chain(library, passes, dst, src, (), where, (WORKSPACE, 0), 1 << 40)
    room = max((step.dst.end for step in steps if step.dst.area == WORKSPACE), default=0)
    areas = runtime.upload(values), runtime.upload(np.full(form.shape, np.nan, form.dtype)), runtime.allocate(room)
    memory = Memory([*(area.address for area in areas), 0, 0, 0])
    actions = [action for step in steps for action in step.work.compile(step.dst, step.src, step.where)]
    with runtime.aside():
        for action in actions:
            assert callable(action)
            action(memory)
    return runtime.download(areas[OUTPUT]).view(form.dtype)
