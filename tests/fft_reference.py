"""What a plan must compute, by SciPy on the whole array, and the check of a plan against it."""

import re

import numpy as np
import scipy.fft
from support import assert_same, pattern, poisoned


def _halved(plan):
    periodic = [axis for axis, kind in zip(plan.axes, plan.kinds, strict=True) if kind == "fft"]
    return periodic[-1] if periodic and plan.input_dtype.kind == "f" else None


def _axes(plan):
    """The halved one first: each as a negative axis, with its kind, its length, and for each stored mode its index in
    the full spectrum and whether it is kept."""
    shape, found = plan.shape, []
    for axis, kind, m in zip(plan.axes, plan.kinds, plan.modes, strict=True):
        n, k = shape[axis], np.arange(m)
        if kind == "fft":
            kind = "rfft" if axis == _halved(plan) else kind
            k = np.rint(getattr(np.fft, f"{kind}freq")(m) * m).astype(int)
        kept = (2 * abs(k) != m) | (m == n) | ("fft" not in kind)
        found.append((axis - len(shape), kind, n, k, kept))
    return sorted(found, key=lambda entry: entry[1] != "rfft")


def _scipy(kind, inverse, array, n, axis, norm):
    options = {} if "fft" in kind else {"type": int(kind[3])}
    return getattr(scipy.fft, "i" * inverse + kind.rstrip("1234"))(array, n=n, axis=axis, norm=norm, **options)


def forward(plan, whole):
    whole = whole.astype(np.result_type(whole, np.float64))
    for axis, kind, n, k, kept in _axes(plan):
        full = np.moveaxis(_scipy(kind, False, whole, n, axis, plan.norm), axis, -1)
        whole = np.moveaxis(full[..., k] * kept, -1, axis)
    return whole


def backward(plan, spectrum):
    spectrum = spectrum.astype(np.result_type(spectrum, np.float64))
    for axis, kind, n, k, kept in reversed(_axes(plan)):
        stored = np.moveaxis(spectrum, axis, -1)
        full = np.zeros((*stored.shape[:-1], n // 2 + 1 if kind == "rfft" else n), stored.dtype)
        full[..., k[kept]] = stored[..., kept]
        spectrum = _scipy(kind, True, np.moveaxis(full, -1, axis), n, axis, plan.norm)
    return spectrum[(..., *map(slice, plan.input.global_shape))]


def block(whole, layout):
    return whole[(..., *layout.slices)]


def assert_close(plan, found, whole, layout, size=0):
    """`size` is that of the values that rounding errors come from, if `whole` has none as large."""
    found = plan.team.device.to_host(found)
    assert found.shape == block(whole, layout).shape
    tolerance = 40 * np.finfo(plan.wire).eps * max(np.abs(whole).max(initial=0), size)
    np.testing.assert_allclose(found, block(whole, layout), rtol=0, atol=tolerance)


def assert_generated(plan, library_axes=()):
    """Generated kernels have transformed all axes but those. To be asserted after the calls, while the plan is open."""
    stages = re.findall(r"^  (.* on axis \d+): ([\w ]+)", plan.report(), re.MULTILINE)
    assert stages
    for transforms, computed_by in stages:
        axes = {int(axis) for axis in re.findall(r"axis (\d+)", transforms)}
        assert ("generated" in computed_by) == bool(axes - set(library_axes)), plan.report()
        assert ("FFT" in computed_by) == bool(axes & set(library_axes)), plan.report()
    assert library_axes or not plan._implementation.library._plans, "a call has made a plan of the FFT library"


def noise(shape, dtype, *origin):
    """With a mean near zero, or the zero mode alone would set the tolerance."""
    values = pattern(shape, dtype, *origin)
    return values - values.dtype.type(0.75 + 0.5j if values.dtype.kind == "c" else 0.75)


def _gain(plan, inverse):
    """About how much larger a result is than its source."""
    points = np.prod([plan.shape[axis] for axis in plan.axes], dtype=float)
    return 1.0 if plan.norm == "ortho" else points ** (-0.5 if inverse == (plan.norm == "backward") else 0.5)


def check(plan, seed=0, rounds=2, prepare=lambda a: a, batch=(), in_place=False):
    """Each direction against SciPy, on data of its own, with the same arrays in every round."""
    team, ends = plan.team, [(plan.input, plan.input_dtype), (plan.output, plan.output_dtype)]
    if in_place:
        arrays = plan.empty_in_place(batch=batch)
    else:
        arrays = [prepare(poisoned(team, (*batch, *layout.shape), dtype)) for layout, dtype in ends]
    for number in range(rounds):
        for inverse, (call, reference) in enumerate([(plan.forward, forward), (plan.backward, backward)]):
            (layout, dtype), source, target = ends[inverse], arrays[inverse], arrays[1 - inverse]
            whole = noise((*batch, *layout.global_shape), dtype, seed, number, inverse)
            team.device.memset(target, 0xFF)
            team.device.copy(source, block(whole, layout))
            assert call(source, out=target) is target
            if not in_place:
                assert_same(team, source, block(whole, layout))
            assert_close(plan, target, reference(plan, whole), ends[1 - inverse][0], _gain(plan, inverse) / 4)


def check_convolve(plan, seed=0, batch=(), in_place=False):
    team, rng = plan.team, np.random.default_rng(seed)
    shape = [n if rng.random() < 0.7 else 1 for n in (*batch, *plan.output.global_shape)]
    factor = noise(shape, plan.output_dtype if seed % 2 else np.finfo(plan.output_dtype).dtype, seed, 1)
    whole = noise((*batch, *plan.input.global_shape), plan.input_dtype, seed, 2)
    cuts = (cut if n > 1 else slice(None) for cut, n in zip(plan.output.slices, shape[len(batch) :], strict=True))
    u, mine = team.device.xp.array(block(whole, plan.input)), team.device.xp.asarray(factor[(..., *cuts)])
    out = u if in_place else poisoned(team, u.shape, u.dtype)
    assert plan.convolve(u, mine, out) is out
    if not in_place:
        assert_same(team, u, block(whole, plan.input))
    assert_close(plan, out, backward(plan, factor * forward(plan, whole)), plan.input, 0.5)
