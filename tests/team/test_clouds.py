"""`deposit` and `interpolate`, against dense sums of B-splines."""

import itertools
import tracemalloc

import numpy as np
import pytest
from cloud_reference import deposited, hard_positions, interpolated
from layouts import uneven
from support import ON_STANDIN, assert_same, need_ranks, pattern, scatter_strides, upload

import shmem

# Shape, width, periodic, order, the dtypes of the field and the positions, batch.
CASES = [
    ((6, 5, 7), 1, True, 2, "f4", "f4", (3,)),
    ((9, 4), (2, 3), (False, True), 3, "c16", "f4", (2, 1, 3)),
    ((5, 7, 3), 2, (True, False, True), 4, "f8", "f8", ()),
    ((3,), 1, True, 1, "f4", "f8", (2,)),
    ((1, 2), (2, 5), True, 4, "f4", "f4", ()),
    ((12, 9), (0, 1), (True, False), 2, "c8", "f8", ()),
    ((8, 6, 5), 2, False, 3, "f4", "f4", (4,)),
    ((4, 5, 6), 1, (False, True, True), 1, "f8", "f4", ()),
    ((11,), 3, False, 4, "f8", "f8", (5,)),
]


def assert_close(team, found, expected, scale=None):
    found = team.device.to_host(found)
    assert found.shape == expected.shape
    scale = scale or max(abs(expected).max(initial=0), 1)
    np.testing.assert_allclose(found, expected, rtol=0, atol=100 * np.finfo(found.dtype).eps * scale)


def compare_with_dense_sums(team, layout, width, periodic, order, dtype, position_dtype, batch, prepare):
    """`prepare` makes an argument of a NumPy array."""
    shape = layout.global_shape
    with shmem.Halo(layout, width, dtype, periodic=periodic) as halo:
        rngs = map(np.random.default_rng, range(team.size))
        xs = [hard_positions(halo, r, order, position_dtype, 150 * (r % 3 != 1), rng) for r, rng in enumerate(rngs)]
        weights = [pattern((len(x), *batch), dtype, rank) - 0.5 for rank, x in enumerate(xs)]
        x, before = xs[team.rank], pattern((*batch, *shape), dtype, 7)

        start = np.full((*batch, *halo.shape), np.nan, dtype)
        start[halo.interior] = before[(..., *layout.slices)]
        a = prepare(start)
        halo.deposit(a, prepare(x), prepare(weights[team.rank]), order=order)
        expected = before + deposited(np.concatenate(xs), np.concatenate(weights), shape, halo.periodic, order)
        assert_close(team, a[halo.interior], expected[(..., *layout.slices)], abs(expected).max())

        margins = [0 if wraps else w for w, wraps in zip(halo.width, halo.periodic, strict=True)]
        padded = np.pad(expected, [(0, 0)] * len(batch) + [(m, m) for m in margins])
        at_particles = interpolated(x, padded, shape, halo.periodic, order, margins)
        assert_close(team, halo.interpolate(a, prepare(x), order=order), at_particles, abs(expected).max())

        # Only the ghosts beyond a wall have their values beforehand.
        whole = pattern((*batch, *(n + 2 * m for n, m in zip(shape, margins, strict=True))), dtype, 8)
        cells = [np.arange(s.start - w, s.stop + w) for s, w in zip(layout.slices, halo.width, strict=True)]
        axes = list(zip(cells, shape, margins, halo.periodic, strict=True))
        window = whole[(..., *np.ix_(*(c % n if wraps else c + m for c, n, m, wraps in axes)))]
        start = np.where(
            sum(np.meshgrid(*((c % n != c) & (not wraps) for c, n, _, wraps in axes), indexing="ij")), window, np.nan
        )
        start[halo.interior] = window[halo.interior]
        for gradient in False, True:
            a = prepare(start)
            found = halo.interpolate(a, prepare(x), order=order, gradient=gradient)
            assert isinstance(found, team.device.xp.ndarray) and found.dtype == dtype
            assert_close(team, found, interpolated(x, whole, shape, halo.periodic, order, margins, gradient))
            assert_same(team, a, window)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{len(case[0])}d-order{case[3]}-{case[4]}")
def test_against_dense_sums(team, case):
    shape, *rest = case
    rng = np.random.default_rng(team.rank)
    grid = shmem.Layout(team, shape, [0] * len(shape))
    compare_with_dense_sums(team, grid, *rest, lambda values: upload(team, values))
    compare_with_dense_sums(team, uneven(team, shape), *rest, lambda values: scatter_strides(upload(team, values), rng))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("order", "dtype", "ndim"), [(4, "f8", 2), (3, "c8", 2), (2, "f4", 3), (1, "f8", 1)])
def test_derived_clouds_against_dense_sums(world, order, dtype, ndim):
    shape, periodic = (5, 7, 3)[:ndim], [True] * ndim
    layout = shmem.Layout(world, shape, [0] * ndim)
    with shmem.Halo(layout, 2, dtype) as halo:
        xs = [hard_positions(halo, r, order, "f8", 40, np.random.default_rng(r)) for r in range(world.size)]
        weights, whole = [pattern((len(x), 2), dtype, r) for r, x in enumerate(xs)], pattern((2, *shape), dtype, 9)
        x, mine, a = upload(world, xs[world.rank]), upload(world, weights[world.rank]), halo.zeros(batch=2)
        for derivative in [each[:ndim] for each in [(1, 0, 0), (0, 1, 1), (2, 1, 0), (3, 2, 0), (9, 0, 0)]]:
            a[...] = 0
            halo.deposit(a, x, mine, order=order, derivative=derivative)
            expected = deposited(np.concatenate(xs), np.concatenate(weights), shape, periodic, order, derivative)
            assert_close(world, a[halo.interior], expected[(..., *layout.slices)], 1 + abs(expected).max())
            a[halo.interior] = upload(world, whole[(..., *layout.slices)])
            for gradient, prepare in (False, np.array), (True, lambda values: upload(world, values)[::-1]):
                expected = interpolated(xs[world.rank], whole, shape, periodic, order, [0] * 3, gradient, derivative)
                out = prepare(np.full(expected.shape, np.nan, dtype))
                assert halo.interpolate(a, x, order=order, derivative=derivative, gradient=gradient, out=out) is out
                assert_close(world, out, expected, 30)


def test_numpy_arguments(world):
    shape, *rest = CASES[0]
    compare_with_dense_sums(world, shmem.Layout(world, shape, (0, 1, 1)), *rest, np.array)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(ON_STANDIN, reason="it would fill the memory between the planes")
def test_offsets_past_32_bits(world):
    """The first axis of the mesh runs backwards through 2^31 floats."""
    shape, *rest = CASES[0]

    def far_apart(values):
        if values.ndim < 4:
            return upload(world, values)
        planes, size = values.shape[1], values[:, 0].size
        whole = world.device.xp.empty((planes, 2**31 // (planes - 1) + size), "f4")
        view = whole[::-1, :size].reshape(planes, *values[:, 0].shape).swapaxes(0, 1)
        view[...] = upload(world, values)
        assert view.strides[1] * (1 - planes) > 2**33
        return view

    compare_with_dense_sums(world, shmem.Layout(world, shape, (1, 0, 1)), *rest, far_apart)


def cic(world, shape=(8, 6, 4), **options):
    """A halo whose kernels are those of the first case, and a particle in each cell of this rank."""
    halo = shmem.Halo(shmem.Layout(world, shape, (0, 0, 1)), 1, "f4", **options)
    cells = np.stack(np.meshgrid(*(np.r_[s] for s in halo.layout.slices), indexing="ij"), axis=-1).reshape(-1, 3)
    return halo, (cells + pattern(cells.shape, "f8", world.rank) * 0.75 - 0.1).astype("f4")


def total(world, values):
    return sum(world.comm.allgather(float(world.device.to_host(values).astype("f8").sum())))


def test_they_are_adjoint_and_mass_is_conserved(world):
    halo, x = cic(world)
    x = upload(world, x + np.array([-16, 600, 0], "f4"))
    weights, field, density = upload(world, pattern((len(x), 3), "f4", 1)), halo.zeros(batch=3), halo.zeros(batch=3)
    field[halo.interior] = upload(world, pattern((3, *halo.layout.shape), "f4", 2))
    halo.deposit(density, x, weights)
    assert total(world, density[halo.interior]) == pytest.approx(total(world, weights), rel=1e-6)
    on_mesh, at_particles = (density * field)[halo.interior], weights * halo.interpolate(field, x)
    assert total(world, on_mesh) == pytest.approx(total(world, at_particles), rel=1e-6)


def test_a_crowded_point_keeps_its_mass_in_single_precision(world):
    """Added one by one, each share would be rounded to a multiple of 1/8."""
    halo, x = cic(world)
    count, a = 20_000, halo.zeros()
    a[halo.interior] = 2**20
    halo.deposit(a, upload(world, np.floor(x[:1] + 0.1).repeat(count, axis=0) + np.float32(0.3)))
    owners = world.comm.allreduce(int(len(x) > 0))
    assert total(world, a[halo.interior] - 2**20) == pytest.approx(count * owners, rel=2e-3)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(ON_STANDIN, reason="its threads do not race for the slots")
def test_a_crowded_point_keeps_its_mass_among_scattered_particles(world):
    """Those fill a GPU's table of sums before the others come. Their weights are too small to count."""
    halo = shmem.Halo(shmem.Layout(world, (40 * world.size, 200, 200), (0, 1, 1)), 1, "f4")
    first, a, count = [halo.layout.slices[0].start, 0, 0], halo.zeros(), 2**22
    is_crowded = np.arange(count) % 2
    x = first + np.where(is_crowded[:, None], 1.3, [39, 200, 200] * np.random.default_rng(0).random((count, 3)))
    a[halo.interior] = 2**20
    halo.deposit(a, upload(world, x.astype("f4")), upload(world, (is_crowded * 0.17 + 1e-9).astype("f4")))
    assert float((a[halo.interior] - 2**20).sum()) == pytest.approx(0.17 * count / 2, rel=0.02)


def test_scalar_weights_lists_and_records(world):
    halo, x = cic(world)
    records = np.zeros(len(x), [("tag", "u1"), ("x", ">f4", 3), ("mass", "f4")])
    records["x"], records["mass"] = x, 0.5
    xp, expected = world.device.xp, halo.zeros()
    halo.deposit(expected, x)
    expected = world.device.to_host(expected[halo.interior])
    for weights in 0.5, np.float64(0.5), xp.full((), 0.5, "f4"), records["mass"]:
        halo.deposit(a := halo.zeros(), records["x"], weights)
        assert_close(world, a[halo.interior], expected / 2)
    halo.deposit(a := halo.zeros(batch=3), x, -2)
    halo.deposit(a, [])
    assert_close(world, a[halo.interior], np.stack([-2 * expected] * 3))
    assert halo.interpolate(a, [], gradient=True).shape == (0, 3, 3)
    assert halo.interpolate(a[:0], x).shape == (len(x), 0)
    halo.deposit(a[:0], x)


@pytest.mark.parametrize(
    ("position", "text"),
    [
        ([np.nan, 0, 0], r"\[nan, 0.0, 0.0\], which is not finite"),
        ([0, 0, -np.inf], "not finite"),
        ([0, -1.001, 0], r"Along axis 1 it must lie in \[-1.0, \d.0\)\. Migrate"),
        ([0, 6, 0], "Along axis 1"),
        ([0, 3e38, 0], "Along axis 1"),
        ([-1.5, 0, 0], r"Along axis 0 .* multiples of 8"),
    ],
)
def test_a_particle_that_does_not_fit_changes_nothing(world, position, text):
    need_ranks(world, 2 if "multiples" in text else 1)
    halo, x = cic(world, periodic=(True, False, True))
    bad, before = x.copy(), pattern((3, *halo.shape), "f4", world.rank)
    if world.rank == 0:
        bad[[5, 9]] = position
    a = upload(world, before, symmetric=True)
    kind, text = (
        (ValueError, rf"x\[5\] is .*{text}") if world.rank == 0 else (shmem.MismatchError, "rank 0 passed a bad")
    )
    with pytest.raises(kind, match=text):
        halo.deposit(a, upload(world, bad))
    assert_same(world, a, before)
    with pytest.raises(kind, match=text):
        halo.interpolate(a, upload(world, bad))
    assert_same(world, a[halo.interior], before[halo.interior])
    a[...] = 2
    assert_close(world, halo.interpolate(a, x), np.full((len(x), 3), 2))


def test_bad_arguments_raise_on_every_rank(world):
    halo, x = cic(world)
    a, xp = halo.zeros(batch=3), world.device.xp
    x = upload(world, x)
    cases = [
        ({"x": x[:, :2]}, r"\(n, 3\) is expected"),
        ({"x": x.astype("i4")}, "float32 or float64"),
        ({"x": a.reshape(-1, 3)}, "x and a overlap"),
        ({"a": a.astype("f8")}, "Nothing is cast"),
        ({"a": a[..., 1:]}, "must end in"),
        ({"order": 5}, r"4 \(cubic\)"),
        ({"order": 2.0}, "integer"),
        ({"weights": xp.ones(len(x), "f4")}, r"\(n, \*batch\)"),
        ({"weights": xp.ones((len(x), 3))}, "weights has dtype float64"),
        ({"weights": 1j}, "complex"),
        ({"weights": 1e300}, "too large for float32"),
        ({"weights": 10**400}, "too large for float32"),
        ({"gradient": 1.5}, "True or False"),
        ({"derivative": (1, 0)}, "each of the 3 axes"),
        ({"derivative": (0, -1, 0)}, "0 or more"),
        ({"out": xp.ones((len(x), 3))}, "out has dtype float64"),
        ({"out": xp.ones((len(x), 2), "f4")}, "out has shape"),
        ({"out": x}, "out overlaps"),
    ]
    for change, text in cases:
        call = halo.interpolate if change.keys() & {"gradient", "out"} else halo.deposit
        with pytest.raises((TypeError, ValueError), match=text if world.rank == 0 else "rank 0 passed a bad"):
            call(**{"a": a, "x": x, **(change if world.rank == 0 else {})})
    for shape, width, dtype, text in [
        ((4,), 1, "i4", "need float32"),
        ((4,) * 4, 1, "f4", "1 to 3 dimensions"),
        ((1,), 0, "f4", "shorter than a cloud of order 2"),
    ]:
        other = shmem.Halo(shmem.Layout(world, shape, [0] * len(shape)), width, dtype)
        with pytest.raises((TypeError, ValueError), match=text):
            other.deposit(other.zeros(), np.zeros((1, len(shape))))
    assert not a.any()
    halo.close()
    with pytest.raises(shmem.ClosedError):
        halo.interpolate(a, x)


def test_disagreements_raise_on_every_rank(world):
    need_ranks(world, 2)
    halo, x = cic(world)
    a, is_first = halo.zeros(batch=3), world.rank == 0
    for call in (
        lambda: halo.deposit(a, x[:0], order=2 - is_first),
        lambda: halo.deposit(a, x[:0], derivative=(0, 0, is_first)),
        lambda: halo.deposit(a[0] if is_first else a, x),
        lambda: halo.interpolate(a, x[:0], gradient=is_first),
        lambda: (halo.deposit if is_first else halo.interpolate)(a, x),
    ):
        with pytest.raises(shmem.MismatchError):
            call()
    assert not a.any()


@pytest.mark.slow
@pytest.mark.parametrize("order", ["lattice", "one cell", "shuffled"])
def test_many_particles_need_no_memory(world, transport, order):
    """Enough for long runs and full tables on a GPU, and for several pieces on the host."""
    if transport != "auto":
        pytest.skip("does not depend on the route")
    is_real_gpu = world.device.backend != "host" and not ON_STANDIN
    if not is_real_gpu and (order != "lattice" or world.size != 2):
        pytest.skip("takes long, and only a GPU's way depends on the order")
    layout = shmem.Layout(world, (4 * world.size, 100, 1000), (0, 1, 1))
    halo, rng = shmem.Halo(layout, (3, 1, 1), "f4"), np.random.default_rng(world.rank)
    x = np.indices(layout.shape).reshape(3, -1).T * (order != "one cell") + [layout.slices[0].start, 0, 0]
    x = (x + rng.integers(-4, 4, x.shape) / 2).astype("f4")  # halves, so that all sums are exact
    x = (rng.permutation(x) if order == "shuffled" else x)[:-5]
    copies = 9 if is_real_gpu else 1
    field = np.random.default_rng(0).integers(0, 99, (3, *layout.global_shape)).astype("f4")
    density, values = np.zeros(field[0].size), np.zeros((len(x), 3))
    for corner in itertools.product((0, 1), repeat=3):
        points = np.ravel_multi_index((np.floor(x).astype(int) + corner).T, layout.global_shape, "wrap")
        share = np.where(corner, x % 1, 1 - x % 1).prod(axis=1)
        density += np.bincount(points, share, density.size)
        values += share[:, None] * field.reshape(3, -1).T[points]
    density = copies * world.comm.allreduce(density).reshape(layout.global_shape)

    a, forces, x = halo.zeros(), halo.zeros(batch=3), upload(world, np.tile(x, (copies, 1)))
    forces[halo.interior] = upload(world, field[(..., *layout.slices)])
    tracemalloc.start()
    halo.deposit(a, x)
    found = halo.interpolate(forces, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert world.device.backend != "host" or peak < found.nbytes + 2 * forces.nbytes
    assert_same(world, a[halo.interior], density[layout.slices].astype("f4"))
    assert_same(world, found, np.tile(values.astype("f4"), (copies, 1)))
    x[-7, 2] = x[-3, 0] = np.nan
    for call in halo.deposit, halo.interpolate:
        with pytest.raises(ValueError, match=rf"x\[{len(x) - 7}\]"):
            call(forces, x)
