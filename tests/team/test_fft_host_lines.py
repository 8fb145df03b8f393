"""The host's native transforms on one rank, against SciPy, with each instruction set."""

import itertools

import numpy as np
import pytest
from fft_reference import assert_close, backward, check, forward, noise
from host_fft import (
    AVAILABLE,
    DTYPES,
    INSTRUCTION_SETS,
    NORMS,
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
from support import poisoned

from shmem.fft import Plan
from shmem.fft._local.host import routines
from shmem.fft._local.host.library import LONGEST
from shmem.fft._planning.problem import KINDS

pytestmark = [pytest.mark.one_rank, pytest.mark.any_route]

LINES = 35  # full tiles and a partial one, with any number of lanes


@pytest.fixture(autouse=True)
def on_the_host(world):
    need_host(world)


@pytest.fixture(params=INSTRUCTION_SETS)
def vectors(request, monkeypatch):
    return use_vectors(monkeypatch, request.param)


@pytest.fixture
def recorded(monkeypatch):
    return record_passes(monkeypatch)


@pytest.fixture
def check_lines(world, vectors):
    """Along a strided axis, whose lines lie side by side, and along a contiguous one."""

    def run(length, dtype, lines=LINES, **options):
        for axis, shape in enumerate([(length, lines), (lines, length)]):
            check_native(world, vectors, shape, dtype, axes=(axis,), **options)

    return run


def radices_in(recorded):
    """For each phase, those of its butterflies."""
    routines = (phase._routine for phases in recorded for phase in phases)
    return {tuple(step.radix for step in routine.steps if step.radix) for routine in routines}


def test_the_widest_instruction_set_is_the_default(world, monkeypatch):
    monkeypatch.delenv("SHMEM_FFT_VECTORS", raising=False)
    check_native(world, AVAILABLE[0], (6, 5), "c8")
    monkeypatch.setenv("SHMEM_FFT_VECTORS", "auto")
    check_native(world, AVAILABLE[0], (6, 5), "c8")


def test_a_plan_keeps_the_instruction_set_that_it_was_made_with(world, monkeypatch, vectors, recorded):
    with Plan(world, (6, 5), "c8") as plan:
        monkeypatch.setenv("SHMEM_FFT_VECTORS", "no longer read")
        check(plan, rounds=1, batch=(2,))
        assert_native(plan, vectors)
    lanes = {phase._lanes for phases in recorded for phase in phases}
    assert lanes == {{"avx512": 16, "avx2": 8, "portable": 4}[vectors]}


@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize("place", [0, 1, 2], ids=["first", "middle", "last"])
def test_every_radix_in_every_place(world, monkeypatch, vectors, recorded, place, dtype):
    """Full tiles have their first and last butterflies in the moves, and the partial one does not.

    The choice of the radices is forced, since their costs keep some out of some places at every length.
    """
    monkeypatch.setattr(routines, "compiled", routines.compiled.__wrapped__)
    for radix in range(2, 15):
        radices = tuple(np.insert([3, 4], place, radix).tolist())
        monkeypatch.setattr(routines, "_radices", lambda _, radices=radices: (0, radices))
        recorded.clear()
        check_native(world, vectors, (12 * radix, LINES), dtype, axes=(0,))
        assert radices_in(recorded) == {radices}
        assert all(side.end.steps for side in (*sources_of(recorded), *results_of(recorded)))


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_lengths_of_one_step(world, vectors, dtype):
    for length in range(1, 18):
        check_native(world, vectors, (length, LINES), dtype, axes=(0,))


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_generic_primes(check_lines, recorded, dtype):
    for length in 19, 127, 17 * 19, 23 * 23, 31 * 6:
        check_lines(length, dtype)
    assert radices_in(recorded) == {(19,), (127,), (19, 17), (23, 23), (31, 6)}


@pytest.mark.parametrize("dtype", DTYPES)
def test_lengths_with_a_large_prime_factor_are_convolutions(check_lines, recorded, dtype):
    """Of 320, 384 and 512 points for the first three. 257 needs one more than 512."""
    for length in 131, 191, 251, 257, 2 * 131, 3 * 137:
        check_lines(length, dtype)
    assert max(map(max, radices_in(recorded))) <= 14


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_longest_lines(check_lines, dtype):
    check_lines(LONGEST, dtype, lines=17)
    check_lines(32749, dtype, lines=2)  # the largest prime


@pytest.mark.sampled(36)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_and_norm(check_lines, kind, dtype):
    """An even and an odd length with each norm, the shortest lengths, and one that is a convolution."""
    shortest = [2, 3] if kind == "dct1" else [1, 2, 3]
    rough = {"dct1": 132, "dst1": 130}.get(kind, 131)
    for length, norm in [*itertools.product([20, 21], NORMS), *itertools.product([*shortest, rough], ["ortho"])]:
        check_lines(length, dtype, kinds=[kind], norm=norm, in_place=length == 20)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_real_lines_of_even_and_odd_length(world, vectors, check_lines, dtype):
    for length in *range(1, 11), 30, 33, 34, 64:
        check_lines(length, dtype)
    for shape in (18, 20, 19), (21, 20, 19):  # the halved axis is strided, and a complex transform follows
        for axes in (1, 0), (2, 0), (1, 2, 0):
            check_native(world, vectors, shape, dtype, axes=axes, in_place=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_number_of_lines_in_a_tile(check_lines, dtype):
    """The last counts take several groups of tiles."""
    for lines in *range(1, 18), 32, 33, 1024, 1501:
        check_lines(24, dtype, lines=lines)


@pytest.mark.parametrize("dtype", DTYPES)
def test_short_last_axes(world, vectors, recorded, dtype):
    """Their numbers move one by one, whether that axis is transformed or not."""
    for last, axes in itertools.product([1, 2, 3, 7], [(0,), (1,), (2,), None]):
        check_native(world, vectors, (18, 20, last), dtype, axes=axes)
    assert any(not side.has_rows for side in sources_of(recorded))


@pytest.mark.sampled(6)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("streamed", [False, True], ids=["cached", "streamed"])
def test_modes_and_support(check_lines, monkeypatch, recorded, streamed, dtype):
    """An even number of modes has a Nyquist mode, which must be stored as zero and never be read."""
    if streamed:
        stream_small_arrays(monkeypatch)
    for length in 12, 60, 17 * 4, 131:  # one step, two, a generic one first, and a convolution
        for modes, support in (8, None), (7, None), (None, 5), (2, 1), (1, 11), (length - 1, length - 1):
            check_lines(length, dtype, modes=[modes], support=[support], norm="ortho")
    for sides in sources_of(recorded), results_of(recorded):
        assert any(side.end.steps for side in sides) == (dtype[0] == "c")
    assert any(side.is_streamed for side in results_of(recorded)) == streamed


@pytest.mark.sampled(6)
@pytest.mark.parametrize("kind", KINDS[1:])
def test_modes_and_support_of_cosines_and_sines(check_lines, kind):
    for dtype, (length, modes, support) in itertools.product(["f4", "c16"], [(20, 13, 7), (21, 8, 20)]):
        check_lines(length, dtype, kinds=[kind], modes=[modes], support=[support], norm="ortho")


@pytest.mark.parametrize("dtype", DTYPES)
def test_two_axes_in_one_pass(world, vectors, recorded, dtype):
    for shape, options in [
        ((1, 36, 35), {"axes": (1, 2)}),
        ((3, 20, 38), {"axes": (1, 2), "norm": "forward"}),
        ((33, 3, 40), {"axes": (0, 2), "norm": "ortho"}),
        ((2, 40, 2, 33), {"axes": (3, 1)}),
        ((17, 18, 34), {}),
        ((3, 48, 60), {"axes": (1, 2), "modes": (32, 41), "support": (25, 33)}),
        ((2, 131, 34), {"axes": (1, 2), "kinds": ("dct2", "fft")}),
        ((2, 19, 34), {"axes": (1, 2), "kinds": ("dst1", "dct4")}),
    ]:
        recorded.clear()
        check_native(world, vectors, shape, dtype, in_place=True, **options)
        assert any(len(phases) == 2 for phases in recorded), (shape, options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("streamed", [False, True], ids=["cached", "streamed"])
def test_arrays_at_any_address(world, monkeypatch, vectors, recorded, streamed, dtype):
    """Rows of whole cache lines begin with a shorter group if they are streamed, and others begin anywhere."""
    if streamed:
        stream_small_arrays(monkeypatch)
    cases = [((60, 1024), (0,)), ((18, 301), (0,)), ((LINES, 50), (1,)), ((2, 20, 38), (1, 2))]
    for offset, (shape, axes) in itertools.product([0, 1, 4, 16, 56], cases):
        check_native(world, vectors, shape, dtype, axes=axes, offset=offset)
    manners = {side.has_rows for side in results_of(recorded) if side.is_streamed}
    assert manners == ({False, True} if streamed else set())


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("dtype", "axis", "offset"), [("c8", 0, 24), ("f8", 1, 3)])
def test_large_results_are_streamed(world, vectors, recorded, dtype, axis, offset):
    check_native(world, vectors, (1040, 1032), dtype, axes=(axis,), offset=offset)
    assert all(side.is_streamed and side.has_rows == (axis == 0) for side in results_of(recorded))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_nan_or_an_infinity_stays_in_its_line(world, vectors, axis, dtype):
    """Nor does it stay in a tile, for the lines that come later or for the next call."""
    lines, bad = 150, {0: np.nan, 5: np.inf, 31: -np.inf, 149: np.nan}
    good = np.setdiff1d(np.arange(lines), list(bad))
    cases = [(n, {}) for n in (3, 21, 60, 131)] + [(20 + n % 2, {"kinds": [kind]}) for n, kind in enumerate(KINDS[1:])]
    for length, options in [*cases, (60, {"modes": [40], "support": [31]}), (262, {"modes": [9], "support": [9]})]:
        with Plan(world, np.roll((length, lines), axis), dtype, axes=(axis,), norm="ortho", **options) as plan:
            assert_native(plan, vectors)
            ends = (plan.forward, plan.input, plan.input_dtype), (plan.backward, plan.output, plan.output_dtype)
            for call, layout, its_dtype in ends:
                clean = noise(layout.shape, its_dtype)
                spoiled, expected = clean.copy(), call(clean)
                for line, value in bad.items():
                    np.moveaxis(spoiled, axis, -1)[line] = value
                found = call(spoiled)
                assert np.isfinite(expected).all()
                np.testing.assert_array_equal(found.take(good, 1 - axis), expected.take(good, 1 - axis), repr(plan))
                assert not np.isfinite(found.take(list(bad), 1 - axis)).all(axis).any()
                np.testing.assert_array_equal(call(clean), expected, repr(plan))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("axis", [0, 1])
def test_the_dropped_nyquist_mode_is_zero_and_is_not_read(world, vectors, axis, dtype):
    for length in 12, 60, 131:
        with Plan(world, np.roll((length, LINES), axis), dtype, axes=(axis,), modes=[8]) as plan:
            spectrum = poisoned(world, plan.output.shape, plan.output_dtype)
            plan.forward(noise(plan.input.shape, dtype), spectrum)
            assert not spectrum.take(4, axis).any()
            expected = backward(plan, spectrum)
            np.moveaxis(spectrum, axis, 0)[4] = complex(np.nan, np.inf)
            assert_close(plan, plan.backward(spectrum), expected, plan.input)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("dtype", ["f4", "c16"])
@pytest.mark.parametrize("kind", KINDS)
def test_scipy_takes_longer_lines(world, kind, dtype):
    length = {"dct1": 32805 + 1, "dst1": 32805 - 1}.get(kind, 32805)  # the first smooth one
    for axis, options in (0, {"norm": "ortho"}), (1, {"modes": [1000], "support": [20001], "norm": "forward"}):
        guards = Guards(offset=1 + axis)
        with Plan(world, np.roll((length, 5), axis), dtype, axes=(axis,), kinds=[kind], **options) as plan:
            assert computed_by(plan) == {"SciPy"}
            check(plan, rounds=1, prepare=guards)
            check(plan, rounds=1, in_place=True)
        guards.assert_intact()


def test_a_nan_in_a_long_line_raises_nothing(world):
    with Plan(world, (2, LONGEST + 1), "f4", axes=(1,)) as plan, np.errstate(all="raise"):
        u = noise(plan.input.shape, "f4")
        expected = forward(plan, u)
        u[0, :2] = np.inf, np.nan
        np.testing.assert_allclose(plan.forward(u)[1], expected[1], atol=1e-3)
