"""The host's transforms between ranks, and in fused functions. test_fft_host_lines.py has what one rank can show."""

import numpy as np
import pytest
import scipy.fft
from fft_reference import assert_close, block, check, check_convolve, forward, noise
from fused_reference import Checked, as_if_large, field, spectrum
from host_fft import (
    AVAILABLE,
    INSTRUCTION_SETS,
    Guards,
    assert_native,
    check_native,
    computed_by,
    need_host,
    record_passes,
    results_of,
    sources_of,
    stream_small_arrays,
    use_vectors,
)
from support import all_direct, need_ranks, scatter_strides

import shmem
from shmem import _host
from shmem.fft import Plan

pytestmark = pytest.mark.sampled(2)

NO_PASS = "with no pass for the transpose"
LONG = 32805  # the first smooth length that SciPy takes


@pytest.fixture(autouse=True)
def on_the_host(world):
    need_host(world)


@pytest.fixture(params=INSTRUCTION_SETS)
def vectors(request, monkeypatch):
    return use_vectors(monkeypatch, request.param)


def in_peers(sides):
    return [side for side in sides if any(piece.base for piece in side.pieces)]


@pytest.mark.parametrize("streamed", [False, True], ids=["cached", "streamed"])
@pytest.mark.parametrize(("dtype", "wire"), [("c8", None), ("f8", None), ("c16", "f4")])
def test_slabs_store_uneven_pieces_into_their_peers(team, monkeypatch, vectors, dtype, wire, streamed):
    """The first plan cuts rows among the peers, and the second cuts contiguous lines."""
    recorded, is_direct = record_passes(monkeypatch), team.size > 1 and all_direct(team)
    if streamed:
        stream_small_arrays(monkeypatch)
    for shape, options in ((25, 35, 70), {"modes": (16, 22, 69), "support": (13, 34, 70)}), ((55, 77), {}):
        grid = (0, 1, 1)[: len(shape)]
        report = check_native(team, vectors, shape, dtype, offset=4, in_place=True, grid=grid, wire=wire, **options)
        assert (NO_PASS in report) == is_direct, report
    manners = {side.has_rows for side in in_peers(results_of(recorded)) if side.is_streamed == streamed}
    assert manners == ({False, True} if is_direct else set())


@pytest.mark.parametrize(("dtype", "options"), [("c8", {}), ("f8", {"modes": (12, 14, 50), "wire": "f4"})])
def test_pencils_load_from_their_peers(world, monkeypatch, vectors, dtype, options):
    if world.size not in (4, 6):
        pytest.skip("needs a grid of ranks")
    recorded = record_passes(monkeypatch)
    report = check_native(world, vectors, (21, 20, 75), dtype, in_place=True, grid=(2, 0, 1), **options)
    if all_direct(world):
        assert report.count(NO_PASS) == 2 and in_peers(sources_of(recorded)), report


@pytest.mark.any_route
def test_ranks_with_different_instruction_sets_work_together(world, monkeypatch):
    vectors = use_vectors(monkeypatch, AVAILABLE[world.rank % len(AVAILABLE)])
    with Plan(world, (18, 35, 38), "f4", norm="ortho") as plan:
        assert_native(plan, vectors)
        check(plan, rounds=1)
        Checked(plan, lambda plan, u: plan.forward(plan.backward(u) ** 2))(spectrum(plan))


@pytest.mark.any_route
@pytest.mark.parametrize(
    ("value", "kind", "text"),
    [
        ("sse9", ValueError, "SHMEM_FFT_VECTORS.*auto, avx512, avx2, portable"),
        ("avx512", shmem.UnsupportedError, "SHMEM_FFT_VECTORS is avx512, but this processor has only portable"),
    ],
)
def test_an_instruction_set_that_one_rank_lacks_raises_everywhere(world, monkeypatch, value, kind, text):
    for is_odd in world.rank == 0, True:
        with monkeypatch.context() as patch, pytest.raises(kind if is_odd else shmem.Error, match=text):
            if is_odd:
                patch.setenv("SHMEM_FFT_VECTORS", value)
                patch.setattr(_host, "vector_sizes", lambda: [16])
            Plan(world, (8, 8), "c8")
    with Plan(world, (8, 8), "c8") as plan:
        check(plan, rounds=1)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((6, LONG), "f8", {"wire": "f4"}),
        ((LONG, 6), "c8", {"norm": "ortho"}),
        ((LONG, 6), "f8", {"kinds": ("dct2", "fft"), "modes": (99, 4), "support": (500, 5), "wire": "f4"}),
        ((4, LONG, 3), "c16", {"kinds": ("dst3", "fft", "fft"), "modes": (3, 100, 3), "support": (4, 77, 2)}),
    ],
)
def test_long_lines_beside_native_ones(world, monkeypatch, shape, dtype, options):
    vectors = use_vectors(monkeypatch, AVAILABLE[0])
    with Plan(world, shape, dtype, **options) as plan:
        assert computed_by(plan) == {"SciPy", f"native {vectors} kernels"}
        check(plan, rounds=1)
        check(plan, rounds=1, in_place=True)
        check_convolve(plan)
        Checked(plan, lambda plan, u: plan.backward(2 * plan.forward(u * u)), size=1)(field(plan))


@pytest.mark.parametrize("is_fused", [False, True], ids=["plain", "fused"])
def test_a_long_line_that_fails_on_one_rank_raises_everywhere(world, monkeypatch, is_fused):
    """In a later call with the same arrays, which would have no closing verdict if native code repeated it."""

    def run_out(*_, **__):
        raise MemoryError("no room for a line")

    whole = noise((world.size, LONG), "c8")
    with Plan(world, whole.shape, "c8", grid=(0, 1)) as plan:
        u, out = block(whole, plan.input), plan.output.empty("c8")
        call = plan.fuse(lambda u, out: plan.forward(u, out)) if is_fused else plan.forward
        call(u, out)
        with monkeypatch.context() as patch, pytest.raises((MemoryError, shmem.Error), match="no room for a line"):
            if world.rank == 0:
                patch.setattr(scipy.fft, "fft", run_out)
            call(u, out)
        out[...] = np.nan
        call(u, out)
        assert_close(plan, out, forward(plan, whole), plan.output)


def swap(plan, u, v):
    u[...], v[...] = v.copy(), u.copy()


def rotate(plan, u, v):
    """Each store is followed by one that needs what it overwrote."""
    u[...], v[...] = u + v, u - v
    return u * v


def total_and_assign(plan, u, v):
    before = u.sum(), u.max(), (u * v).sum()
    u[...] = v
    v *= 2
    return *before, u.sum(), v.min()


def choose_and_cast(plan, u, v):
    """Python does both, and each is the only one to read its array."""
    u[...] = np.where(u > 0, u, 1)
    v += v.astype("f4")
    return v.astype("c16")


def parts_and_transforms(plan, u, v):
    """The parts of a complex array lie between each other."""
    modes = plan.forward(u)
    v += plan.backward(modes.imag + 1j * modes.real) * u
    u -= v
    return modes.real


@pytest.mark.any_route
@pytest.mark.sampled(5)
@pytest.mark.parametrize("function", [swap, rotate, total_and_assign, choose_and_cast, parts_and_transforms])
def test_strips_read_arrays_where_they_lie(world, function):
    """Or else copy them, and one program may meet either kind. A block has several strips, and the last is short."""
    rng, guards = np.random.default_rng(world.rank), [Guards(offset) for offset in (0, 8, 3)]
    aligned, shifted, odd = guards
    with Plan(world, (5 * world.size, 30, 33), "f8", norm="ortho", grid=(0, 1, 1)) as plan:
        checked = Checked(plan, function, precision="f4" if function is choose_and_cast else None, size=1)
        pairs = (aligned, shifted), (odd, aligned), (shifted, lambda a: scatter_strides(a, rng)), (aligned, aligned)
        for seed, (first, second) in enumerate(pairs):
            checked(first(field(plan, seed=seed)), second(field(plan, seed=seed + 7)))
        assert "strip by strip" in checked.fused.report()
    for each in guards:
        each.assert_intact()


@pytest.mark.parametrize("sliced", [False, True], ids=["whole", "sliced"])
@pytest.mark.parametrize(("dtype", "options"), [("c8", {}), ("f8", {"modes": (16, 14, 24), "wire": "f4"})])
def test_fused_transforms_reach_the_landings_without_copies(world, monkeypatch, vectors, dtype, options, sliced):
    need_ranks(world, 2)
    recorded = record_passes(monkeypatch)
    if sliced:
        as_if_large(monkeypatch, rings=False)
        stream_small_arrays(monkeypatch)

    def step(plan, u):
        a, b = plan.backward(u)
        u += plan.forward(np.stack([a * b, a - b]))

    with Plan(world, (25, 21, 38), dtype, norm="ortho", grid=(0, 1, 1), **options) as plan:
        recorded.clear()
        checked = Checked(plan, step)
        checked.fused(spectrum(plan, 2))
        in_parts = [side for side in (*sources_of(recorded), *results_of(recorded)) if len(side.pieces) == world.size]
        checked(spectrum(plan, 2, seed=1))
        report = checked.fused.report()
    assert f"transforms by native {vectors} kernels" in report
    assert in_parts and "copies" not in report, report


@pytest.mark.any_route
def test_a_repeated_call_in_place_refuses_a_read_only_input(world):
    with Plan(world, (8 * world.size, 8), "c16") as plan:
        u, out = plan.empty_in_place()
        u[...] = 1
        plan.forward(u, out)
        u[...], frozen = 2, u.view()
        frozen.flags.writeable = False
        with pytest.raises(ValueError, match="read-only"):
            plan.forward(frozen, out)
        assert (u == 2).all()


@pytest.mark.any_route
@pytest.mark.parametrize("shape", [(12, 5, 6), (12, 17, 32)], ids=["two passes", "one pass"])
@pytest.mark.parametrize("dtype", ["f8", "c16"])
def test_fused_transforms_reach_the_arrays_themselves_and_keep_their_source(world, shape, dtype):
    with Plan(world, shape, dtype, modes=(12, 4, None)) as plan:

        @plan.fuse
        def there(u, out):
            out[::-1] = plan.forward(u[::2])

        back = plan.fuse(lambda modes: plan.backward(modes))
        u = block(noise((5, *shape), dtype), plan.input).copy()
        before, out = u.copy(), np.full((3, *plan.output.shape), np.nan, "c16")
        there(u, out)
        np.testing.assert_allclose(out[::-1], plan.forward(before[::2]), atol=1e-11)
        modes = out.copy()
        np.testing.assert_allclose(back(modes), plan.backward(out), atol=1e-13)
        assert (u == before).all() and (modes == out).all()
        assert "pointwise" not in there.report() + back.report()


@pytest.mark.any_route
def test_a_transform_that_needs_no_transpose_may_be_assigned_to_other_fields_of_its_source(world):
    with Plan(world, (64 * world.size, 40), "c16", axes=(1,), grid=(0, 1)) as plan:

        @plan.fuse
        def shift(u):
            u[1:] = plan.forward(u[:-1])

        u = block(noise((3, *plan.shape), "c16"), plan.input).copy()
        expected = scipy.fft.fft(u[:-1])
        shift(u)
        np.testing.assert_allclose(u[1:], expected, atol=1e-12)
