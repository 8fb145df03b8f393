"""Fused functions against the same functions run plainly: solvers, kinds of arguments, reductions and graphs."""

import collections
import gc
import re
import weakref
from unittest import mock

import numpy as np
import pytest
from fused_reference import Checked, field, spectrum
from support import assert_same, scatter_strides

import shmem
from shmem.fft import Plan
from shmem.fft._fused import lowering

VISCOSITY = 0.01


@pytest.fixture(params=["auto", pytest.param("generated", marks=pytest.mark.gpu)])
def kernels(request, monkeypatch):
    """By default a small plan on a GPU has the vendor's FFT, and pointwise kernels of their own."""
    monkeypatch.setenv("SHMEM_FFT_KERNELS", request.param)
    return request.param


@pytest.fixture
def plan(world, kernels):
    """No rank's block is empty."""
    with Plan(world, (12, 9, 10), "f8", norm="ortho") as opened:
        yield opened


class Foreign:
    """An array that speaks only DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def stage(plan, u, q, a, b, dt):
    """One stage of low-storage Runge-Kutta for Navier-Stokes."""
    k = np.stack(np.broadcast_arrays(*plan.wavenumbers("float32")))
    k2 = (k * k).sum(axis=0)
    velocity, vorticity = plan.backward(u), plan.backward(1j * np.cross(k, u, axis=0))
    force = plan.forward(np.cross(velocity, vorticity, axis=0))
    q[...] = a * q + dt * (force - k * (k * force).sum(axis=0) / np.maximum(k2, 1) - VISCOSITY * k2 * u)
    u += b * q
    return abs(velocity).max()


def relax(plan, u, v, rate):
    """Reads both arrays before and after it updates the first."""
    u += rate * plan.backward(plan.forward(u * v) / plan.weights())
    return u - 2 * v


@pytest.mark.parametrize("grid", [None, (0, 0, 1)], ids=["slabs", "pencils"])
def test_navier_stokes(world, kernels, grid):
    if grid and world.size not in (4, 6):
        pytest.skip("needs a grid of ranks")
    grid = grid and shmem.Layout(world, (12, 12, 18), grid)
    with Plan(world, (12, 12, 18), "f4", modes=(8, 8, 12), norm="ortho", grid=grid) as plan:
        checked, u, q = Checked(plan, stage), spectrum(plan, 3), spectrum(plan, 3, seed=1)
        for a, b, dt in (0.0, 1 / 3, 0.1), (-5 / 9, 15 / 16, 0.1), (-153 / 128, 8 / 15, 0.05):
            checked(u, q, a, b, dt)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "options"),
    [("f4", {"modes": (2048, 24)}), pytest.param("f8", {"support": (1537, 20), "wire": "f4"}, marks=pytest.mark.slow)],
)
def test_two_dimensional_flow_on_a_long_axis(world, dtype, options):
    def step(plan, w, dt):
        kx, ky = plan.wavenumbers(dtype)
        u, v = plan.backward(np.stack([1j * ky * w, 1j * kx * w]) / 1024)
        w += dt * plan.forward(u * v)
        return plan.backward(w), (abs(w) ** 2).sum()

    with Plan(world, (3072, 36), dtype, norm="ortho", **options) as plan:
        Checked(plan, step)(spectrum(plan), 0.1)
        fused = plan.fuse(lambda u: plan.backward(2 * plan.forward(u)))
        fused(field(plan))
        assert "second pass of fft of 3072 for 1 field, pointwise work in registers, first pass" in fused.report()
        assert ("exchange" in fused.report()) == any(world.route(rank) != "direct" for rank in range(world.size))


def test_magnetohydrodynamics(world, kernels):
    """Twelve fields go back, and six forward."""

    def slopes(plan, state):
        k = np.stack(np.broadcast_arrays(*plan.wavenumbers("float64")))
        curls = [1j * np.cross(k, each, axis=0) for each in state]
        u, b, vorticity, current = plan.backward(np.concatenate([state, np.stack(curls)]))
        force = plan.forward(np.cross(u, vorticity, axis=0) + np.cross(current, b, axis=0))
        induction = 1j * np.cross(k, plan.forward(np.cross(u, b, axis=0)), axis=0)
        force -= k * (k * force).sum(axis=0) / np.maximum((k * k).sum(axis=0), 1)
        return np.stack([force, induction])

    with Plan(world, (12, 12, 12), "f8", modes=(8, 8, 8), norm="forward") as plan:
        Checked(plan, slopes)(spectrum(plan, 2, 3))


def test_a_split_step(world, kernels):
    def step(plan, potential, psi, dt):
        k2 = sum(k * k for k in plan.wavenumbers("float32"))
        psi *= np.exp(-0.5j * dt * (potential + abs(psi) ** 2))
        psi[...] = plan.backward(np.exp(-0.5j * dt * k2) * plan.forward(psi))
        psi *= np.exp(-0.5j * dt * (potential + abs(psi) ** 2))

    with Plan(world, (10, 8, 9), "c8") as plan:
        checked, psi = Checked(plan, step, [field(plan, seed=1).real]), field(plan)
        for dt in 0.1, 0.2:
            assert checked(psi, dt) is None


@pytest.mark.any_route
def test_a_whole_runge_kutta_step(world, kernels):
    """Of the vorticity in two dimensions. Each slope needs the one before."""

    def step(plan, w, dt):
        kx, ky = plan.wavenumbers("float64")
        k2 = kx**2 + ky**2

        def slope(w):
            psi = w / np.where(k2 == 0, 1, k2)
            u, v, wx, wy = (plan.backward(1j * each) for each in (ky * psi, -kx * psi, kx * w, ky * w))
            return -plan.forward(u * wx + v * wy) - VISCOSITY * k2 * w

        a = slope(w)
        b = slope(w + dt / 2 * a)
        c = slope(w + dt / 2 * b)
        w += dt / 6 * (a + 2 * b + 2 * c + slope(w + dt * c))
        return (plan.weights() * abs(w) ** 2).sum()

    with Plan(world, (24, 18), "f8", modes=(16, 12), norm="ortho") as plan:
        checked, w = Checked(plan, step), spectrum(plan)
        for dt in 0.1, 0.05:
            checked(w, dt)


@pytest.mark.any_route
def test_no_transform(plan):
    def function(plan, u, s):
        s[0] *= plan.wavenumbers()[1]
        return np.sin(u) + plan.input.indices()[0], u > 0, s.imag, u

    checked, u = Checked(plan, function), field(plan)
    before = plan.team.device.to_host(u)
    *_, same = checked(u, spectrum(plan, 2))
    same[...] = 0  # a result is a new array
    assert_same(plan.team, u, before)


def test_only_a_forward(plan):
    checked = Checked(plan, lambda plan, u: plan.forward(u))
    first = checked(field(plan))
    kept = plan.team.device.to_host(first)
    checked(field(plan, seed=1))
    assert_same(plan.team, first, kept)


def test_convolve_with_a_factor_of_more_leading_axes(plan):
    def forces(plan, density):
        return plan.convolve(density, 1j * np.stack(np.broadcast_arrays(*plan.wavenumbers("float64"))))

    assert Checked(plan, forces)(field(plan)).shape == (3, *plan.input.shape)


def test_nan_and_infinity(plan):
    """They follow NumPy's rules, and stay in their own field."""

    def function(plan, u, v):
        cleaned = plan.forward(np.where(np.isfinite(u), u, 0))
        spoilt = np.isnan(plan.backward(plan.forward(np.stack([u, v]))))
        pointwise = [np.maximum(u, v), np.minimum(v, u), np.fmax(u, v), np.clip(u, -0.5, 0.5), 0 * u, u - u, 1 / u]
        tests = [u != u, u < v, u >= v, np.isinf(u)]
        infinite = np.where(np.isnan(u), 0, abs(u))
        return cleaned, spoilt, np.stack(pointwise), np.stack(tests), u.max(), u.min(), u.sum(), infinite.max()

    u = plan.team.device.to_host(field(plan))
    if plan.team.rank == plan.team.size - 1:
        u.flat[[1, 17, -1]] = np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):  # the host warns as NumPy does
        Checked(plan, function)(plan.team.device.xp.asarray(u), field(plan, seed=1))


@pytest.mark.any_route
def test_what_it_closes_over_never_goes_stale(plan):
    def function(plan, settings, factor, u):
        smooth = plan.backward(factor * plan.forward(u)) * settings["gain"]
        return smooth + u if settings["adds"] else smooth

    settings, u = {"gain": 2.0, "adds": False}, field(plan)
    checked = Checked(plan, function, [settings, spectrum(plan)])
    checked(u)
    settings["gain"] = -0.5
    checked(u)
    checked.closed[1][...] = spectrum(plan, seed=1)
    checked(u)
    checked.closed[1] = spectrum(plan, seed=2)
    checked(u)
    for settings["adds"] in True, False:
        checked(u)


@pytest.mark.any_route
def test_a_new_scalar_builds_nothing(plan):
    """Kernels are compiled only as a program is lowered."""
    checked, u, v = Checked(plan, relax), field(plan), field(plan, seed=1)
    checked(u, v, 0.5)
    with mock.patch.object(lowering, "lower", wraps=lowering.lower) as lower:
        for rate in 0.25, 0.0, 1.0, -2.0, 3:
            checked(u, v, rate)
        assert not lower.called
        checked(u, v[:1], 0.5)
        assert lower.called


@pytest.mark.any_route
def test_an_exponent_that_is_imaginary_only_in_some_calls(world):
    with Plan(world, (6, 8), "c8") as plan:
        checked = Checked(plan, lambda plan, u, rate, dt: u * np.exp(-(rate * abs(u)) * dt))
        for rate, dt in (2j, 0.5), (0j, 0.0), (1 + 2j, 0.5), (2j, 0.5j), (np.complex64(-3j), np.float32(2)):
            checked(field(plan), rate, dt)


@pytest.mark.any_route
def test_phases_of_angles_of_any_size(world):
    with Plan(world, (256, 64), "c8") as plan:
        bits = np.random.default_rng(world.rank).integers(0, 0x7F800000, plan.input.shape, np.uint32)
        angles = bits.view("f4") * np.resize(np.float32([1, -1]), bits.shape)
        found = world.device.to_host(plan.fuse(lambda x: np.exp(1j * x))(world.device.xp.asarray(angles)))
        assert found.dtype == "c8"
        assert abs(found - np.exp(1j * angles.astype("f8"))).max() < 2e-7


def test_scalars_may_differ_between_ranks(plan):
    checked, rank = Checked(plan, relax), plan.team.rank
    for rate in 0.5 + rank, [2, 0.5][rank % 2], [0.25, 1, 0][rank % 3], [np.float64(3), 0.0][rank % 2]:
        checked(field(plan), field(plan, seed=1), rate)


@pytest.mark.any_route
def test_keywords_and_tuples(plan):
    def function(plan, pair, *, v, rate=0.5, name=None):
        u, w = pair
        return relax(plan, u, v * w, rate)

    checked, (u, v, w) = Checked(plan, function), (field(plan, seed=seed) for seed in range(3))
    checked((u, w), v=v)
    checked(rate=0.25, name="no array", v=u, pair=(w, v))


def test_changes_to_lists_and_dicts_reach_the_caller(plan):
    def step(state, levels, history):
        state["u"] = plan.backward(2 * plan.forward(state["u"]))
        state["time"] += 0.5
        levels.reverse()
        levels[0] += 1
        history.append(levels[0] - 1)

    u, old, new = (field(plan, seed=seed) for seed in range(3))
    state, levels, expected = collections.defaultdict(float, u=u), [old, new], new + 1
    plan.fuse(step)(state, levels, history := [])
    assert_same(plan.team, history[0], plan.team.device.to_host(expected - 1))
    assert state["time"] == 0.5 and np.allclose(*map(plan.team.device.to_host, (state["u"], 2 * u)), atol=1e-5)
    assert levels[0] is new and levels[1] is old
    assert_same(plan.team, new, plan.team.device.to_host(expected))


@pytest.mark.any_route
def test_a_call_keeps_no_argument(plan):
    fused, state = plan.fuse(lambda state: plan.forward(state["u"])), {"u": field(plan)}
    fused(state)
    gc.disable()
    try:
        fused(state)
        plan.team.barrier()
        gone = weakref.ref(state.pop("u"))
        assert gone() is None
    finally:
        gc.enable()


def test_a_total_for_each_component(plan):
    block = tuple(range(1, 1 + len(plan.input.shape)))
    Checked(plan, lambda plan, u: ((u * u).sum(axis=block), u.sum(axis=block, keepdims=True)), size=1)(field(plan, 8))


@pytest.mark.any_route
def test_the_dtype_of_a_ufunc_is_that_of_its_result(plan):
    def function(plan, s):
        return np.abs(s, dtype="f8"), np.less(s.real, 0, dtype=bool), np.multiply(s, 2, dtype="c16")

    Checked(plan, function)(spectrum(plan))


@pytest.mark.any_route
def test_kinds_of_arrays(plan):
    """Each is read and updated. The last round has another kind on each rank."""
    checked, rng = Checked(plan, relax), np.random.default_rng(plan.team.rank)
    kinds = [lambda a: a, lambda a: scatter_strides(a, rng), plan.team.device.to_host, Foreign]
    for convert in [*kinds, kinds[plan.team.rank % len(kinds)]]:
        checked(convert(field(plan)), convert(field(plan, seed=1)), 0.5)


@pytest.mark.parametrize("overlap", ["same", "reversed", "shifted", "part"])
@pytest.mark.any_route
def test_overlapping_arguments(plan, overlap):
    """The result is right, or the call is refused. Before it comes a call with the same shapes and no overlap."""
    views = {
        "same": lambda a: (a[:2],) * 2,
        "reversed": lambda a: (a[:2], a[1::-1]),
        "shifted": lambda a: (a[:2], a[1:]),
        "part": lambda a: (a[:2], a[1]),
    }[overlap]
    checked, whole = Checked(plan, lambda plan, whole: relax(plan, *views(whole), 0.5)), field(plan, 3)
    fused = plan.fuse(lambda u, v: relax(plan, u, v, 0.5))
    fused(views(field(plan, 3))[0], views(field(plan, 3))[1])
    before = plan.team.device.to_host(whole)
    try:
        checked.check(lambda: fused(*views(whole)), whole)
    except ValueError as error:
        assert "overlap" in str(error)
        assert_same(plan.team, whole, before)


def test_an_array_that_is_only_read_may_be_passed_twice(plan):
    checked, u = Checked(plan, lambda plan, u, v: plan.forward(u * np.cos(v))), field(plan)
    checked(u, u)
    checked(u, field(plan, seed=1))


@pytest.mark.any_route
def test_reductions_give_the_same_bits(world, kernels):
    def function(plan, u):
        s = plan.forward(u)
        v = plan.backward(s * s)
        return u.sum(), s.sum(), (v * v).sum(), v.min(), v.max(), (u > 0).sum()

    with Plan(world, (36, 20, 32), "f4", norm="ortho") as plan:
        checked, u = Checked(plan, function, size=1), field(plan, 2)
        first = [world.device.to_host(result) for result in checked(u)]
        for _ in range(3):
            for result, expected in zip(checked.fused(u), first, strict=True):
                assert_same(world, result, expected)


def test_reductions_of_an_empty_block(world, kernels):
    """Rank 0 has the whole input."""
    rows = slice(0, 8) if world.rank == 0 else slice(8, 8)
    with Plan(world, (8, 6), "f8", grid=shmem.Layout.from_slices(world, (8, 6), [rows, slice(0, 6)])) as plan:

        def function(plan, s):
            u = plan.backward(s)
            return u.sum(), u.max(initial=-np.inf), u.min(initial=0.01)

        checked = Checked(plan, function, size=1)
        checked(spectrum(plan))
        if world.size > 1:
            kind, text = (ValueError, "zero-size|empty") if world.rank else (shmem.MismatchError, "ranks? 1")
            with pytest.raises(kind, match=text):
                plan.fuse(lambda s: plan.backward(s).max())(spectrum(plan))
                world.device.synchronize()
            checked(spectrum(plan, seed=1))


@pytest.mark.any_route
def test_one_fused_function_calls_another(plan):
    def twice(inner, u, v):
        return inner(v, inner(u, v, 0.5), rate=0.25) + u

    inner = Checked(plan, relax)
    outer = plan.fuse(lambda u, v: twice(inner.fused, u, v))
    checked = Checked(plan, lambda plan, u, v: twice(lambda u, v, rate: relax(plan, u, v, rate), u, v))
    u, v = field(plan), field(plan, seed=1)
    checked.check(lambda: outer(u, v), u, v)
    inner(u, v, 0.5)


@pytest.mark.any_route
def test_the_report(world, kernels):
    """No generated kernel has the length 17."""
    with Plan(world, (12, 17), "f8") as plan:
        checked = Checked(plan, relax)
        assert isinstance(checked.fused.report(), str)
        checked(field(plan), field(plan, seed=1), 0.5)
        report = checked.fused.report()
    for word in "kernel", "bytes", "workspace":
        assert word in report
    assert re.search(r"\d", report)
    assert "pointwise kernel" in report or world.device.backend == "host"


@pytest.mark.any_route
def test_a_closed_plan(plan):
    checked, u, v = Checked(plan, relax), field(plan), field(plan, seed=1)
    without_transform = plan.fuse(lambda u: u + 1)
    for _ in range(2):
        checked(u, v, 0.5)
    before = plan.team.device.to_host(u)
    plan.close()
    for call in lambda: checked.fused(u, v, 0.5), lambda: without_transform(u):
        with pytest.raises(shmem.ClosedError):
            call()
    assert_same(plan.team, u, before)
    plan.team.barrier()


@pytest.mark.gpu
def test_a_graph_replays_with_new_contents(open_world, kernels):
    """Each replay rewrites the results that the captured call returned. A later plan replaces the workspace."""

    def function(plan, factor, u, v):
        u += plan.convolve(u * v, factor)
        return plan.forward(u * u), abs(u).max()

    with open_world() as world:
        if not world.kernels_can_wait:
            pytest.skip("needs GPU kernels that run side by side")
        xp, stream = world.device.xp, world.device.xp.cuda.Stream(non_blocking=True)
        with Plan(world, (12, 9, 10), "f8", norm="ortho") as plan, stream:
            factor, u, v = spectrum(plan), field(plan, 2), field(plan, seed=1)
            checked = Checked(plan, function, [factor])
            checked(u, v)
            stream.begin_capture()
            results = checked.fused(u, v)
            graph = stream.end_capture()

            def replay():
                graph.launch(stream)
                stream.synchronize()
                return results

            checked.check(replay, u, v)
            with Plan(world, (48, 48, 48), "c16") as larger:
                larger.forward(field(larger))
                others = [xp.full(array.size, 7.0) for array in (u, v, factor) * 3]
                for seed in 2, 3:
                    factor[...], u[...] = spectrum(plan, seed=seed), field(plan, 2, seed=seed)
                    checked.check(replay, u, v)
                assert all(bool((other == 7).all()) for other in others)
