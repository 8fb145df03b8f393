"""Compares a generated kernel with the FFT library on a few lines, before a plan trusts it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmem.fft._local.generated.launches import GeneratedPass, Pace
from shmem.fft._local.runtime import Runtime
from shmem.fft._planning import routing
from shmem.fft._planning.passes import Library, Pass, chain
from shmem.fft._planning.problem import Form
from shmem.fft._planning.transposes import Parcel
from shmem.fft._planning.views import INPUT, OUTPUT, WORKSPACE, Memory, dense

_LINES = 19  # more than a tile of strided ones, and no multiple of it
_LAG = 1  # the shortest, at which blocks wait for each other most
_PLANES = 4 * _LAG  # twice the ring, so that every slot is used again
_TOLERANCE = 64  # in units of the precision's epsilon, where rounding gives about 2


def difference(runtime: Runtime, work: GeneratedPass, library: Library) -> str | None:
    """What is wrong, if anything. `library` has no generator."""
    kernel, first = work.kernel, work.kernel.lines[0]
    shape = [1] * -min(work.axes)
    for line in reversed(kernel.lines):
        transform = line.transform
        shape[transform.axis] = transform.compact if transform.inverse else transform.length
    if kernel.kind == "two_axes":
        work, shape = work.paced(Pace(_LAG)), [_PLANES, *shape]
    else:
        shape = [*shape[:-1], _LINES] if first.across else [_LINES, *shape]
    form, rng = Form(tuple(shape), first.dtype), np.random.default_rng(0)
    values = _noise(rng, form)

    def result_of(passes: Sequence[Pass]) -> Any:
        return _run(runtime, library, passes, values, work.result(form))

    expected = result_of(library.passes([line.transform for line in kernel.lines], first.dtype))
    variants: list[Pass] = [work]
    if work.store_axis is not None:
        whole = dense(OUTPUT, 0, work.result(form))
        corner = (0,) * len(shape)
        packing = routing.to_send_buffer([Parcel(0, whole.shape, corner)], work.store_axis, whole, (), corner)
        variants.append(work.routed(stores=packing))
    for variant in variants:
        error = math.sqrt((abs(result_of([variant]) - expected) ** 2).sum() / (abs(expected) ** 2).sum())
        if not error <= _TOLERANCE * np.finfo(first.dtype).eps:
            return f"differs from the FFT library by {error:.1e} of the result"
    return None


def _noise(rng: np.random.Generator, form: Form) -> Any:
    numbers = rng.random(form.nbytes // np.finfo(form.dtype).dtype.itemsize, np.finfo(form.dtype).dtype) - 0.5
    return numbers.view(form.dtype).reshape(form.shape)


def _run(runtime: Runtime, library: Library, passes: Sequence[Pass], values: Any, form: Form) -> Any:
    src, dst = dense(INPUT, 0, Form(values.shape, values.dtype)), dense(OUTPUT, 0, form)
    where = (slice(None),) * values.ndim
    steps = chain(library, passes, dst, src, (), where, (WORKSPACE, 0), 1 << 40)
    room = max((step.dst.end for step in steps if step.dst.area == WORKSPACE), default=0)
    areas = runtime.upload(values), runtime.upload(np.full(form.shape, np.nan, form.dtype)), runtime.allocate(room)
    memory = Memory([*(area.address for area in areas), 0, 0, 0], areas)
    actions = [action for step in steps for action in step.work.compile(step.dst, step.src, step.where)]
    with runtime.aside():
        for action in actions:
            action(memory)
    return runtime.download(areas[OUTPUT]).view(form.dtype)
