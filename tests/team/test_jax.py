"""shmem.jax: values and derivatives against JAX's own operations on the whole array, order, and errors."""

import math
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cloud_reference import deposited, interpolated
from fft_reference import block, noise
from support import need_ranks

import shmem


@pytest.fixture(autouse=True)
def _import_jax(world):
    """Not during collection, where it would cost every other run some seconds."""
    global jax, jnp, sj
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax, jnp, sj = map(pytest.importorskip, ("jax", "jax.numpy", "shmem.jax"))
    with jax.enable_x64(True), jax.default_device(sj.device(world)):
        yield


def inner(a, b):
    return (a.conj() * b).real.sum()


def assert_close(found, expected, scale=None):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    tolerance = 300 * np.finfo(found.dtype).eps * (scale or abs(np.asarray(expected)).max(initial=1))
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, equal_nan=False)


def compare(ours, reference, whole, source, target):
    """The value, a tangent, the gradient of a quartic loss, a product with its Hessian, and a batch."""
    form = jax.eval_shape(reference, whole)
    weight, direction = noise(form.shape, form.dtype, 1), noise(whole.shape, whole.dtype, 2)

    def derivatives(function, x, weight, direction):
        def loss(x):
            y = function(x)
            return inner(weight, y) + inner(y * y, y * y) / whole.size**2

        samples = jax.vmap(function, -1)(jnp.stack([x, direction, -x], -1))
        return *jax.jvp(function, (x,), (direction,)), *jax.jvp(jax.grad(loss), (x,), (direction,)), *samples

    jitted = jax.jit(derivatives, static_argnums=0)
    expected = jitted(reference, whole, weight, direction)
    found = jitted(ours, source(whole), target(weight), source(direction))
    for mine, theirs, part in zip(found, expected, (target, target, source, source, *[target] * 3), strict=True):
        assert_close(mine, part(np.asarray(theirs)), abs(np.asarray(theirs)).max())


def part_of(layout):
    return lambda whole: block(whole, layout)


@pytest.mark.parametrize(
    ("shape", "dtype", "norm", "batch"),
    [
        ((6, 5, 8), "float32", "backward", ()),
        ((2, 7), "float64", "ortho", (2,)),
        ((4, 1, 3), "complex128", "forward", ()),
    ],
)
def test_jax_gradients_are_those_of_fftn(world, shape, dtype, norm, batch):
    name, axes = "rfftn" if dtype.startswith("float") else "fftn", tuple(range(-len(shape), 0))
    with shmem.fft.Plan(world, shape, dtype, norm=norm) as plan:
        physical, spectral = part_of(plan.input), part_of(plan.output)
        u = noise((*batch, *shape), dtype)
        compare(
            lambda x: sj.forward(plan, x), lambda x: getattr(jnp.fft, name)(x, shape, axes, norm), u, physical, spectral
        )

        def inverse(x):
            """One axis at a time: cuFFT's real transform of several is undefined for a spectrum of no real field."""
            x = jnp.fft.ifftn(x, axes=axes[:-1], norm=norm)
            return getattr(jnp.fft, f"i{name[:-1]}")(x * 1, shape[-1], norm=norm) if name == "fftn" else irfft(x)

        def irfft(x):
            k, n = np.arange(x.shape[-1]), shape[-1]
            waves = np.exp(2j * np.pi * np.outer(k, np.arange(n)) / n) * np.where(2 * k % n, 2, 1)[:, None]
            return jnp.matmul(x, waves / {"backward": n, "ortho": n**0.5}[norm], precision="highest").real.astype(dtype)

        spectrum = noise((*batch, *plan.output.global_shape), plan.output_dtype)
        compare(lambda x: sj.backward(plan, x), inverse, spectrum, spectral, physical)


def test_jax_transposes_any_plan(world):
    options = {"kinds": ("dct1", "dst3", "fft"), "modes": (4, 4, 3), "support": (3, 4, 5)}
    with shmem.fft.Plan(world, (5, 6, 8), "float64", **options) as plan:
        u, spectrum = noise(plan.input.shape, "f8", world.rank), noise(plan.output.shape, "c16", world.rank)
        for function, plain, x, y in (sj.forward, plan.forward, u, spectrum), (sj.backward, plan.backward, spectrum, u):
            value, pull_back = jax.vjp(lambda x, function=function: function(plan, x), x)
            assert_close(value, world.device.to_host(plain(x)))
            sums = (np.asarray(value) * y).real.sum(), (np.asarray(pull_back(jnp.asarray(y))[0]) * x).real.sum()
            assert world.comm.allreduce(sums[0]) == pytest.approx(world.comm.allreduce(sums[1]), rel=1e-11)


def test_jax_transpose(team):
    rows, columns = (shmem.Layout(team, (7, 2), grid) for grid in [(0, 1), (1, 0)])
    with shmem.Transpose(rows, columns, "complex64") as move:
        compare(lambda x: sj.transpose(move, x), lambda x: x, noise((2, 7, 2), "c8"), part_of(rows), part_of(columns))


def test_jax_alltoall_and_allreduce(world):
    whole, mine = noise((world.size, world.size, 3), "f4"), lambda a: a[world.rank]
    compare(lambda x: sj.alltoall(world, x), lambda x: x.swapaxes(0, 1), whole, mine, mine)
    compare(lambda x: sj.allreduce(world, x), lambda x: x.sum(0) + 0 * x, whole, mine, mine)


def test_jax_a_maximum_has_no_derivative(world):
    def scaled(x, stop):
        return x / sj.allreduce(world, stop(x), "max")

    assert jax.jit(jax.grad(lambda x: scaled(x, jax.lax.stop_gradient)))(1.0 + world.rank) == 1 / world.size
    with pytest.raises(TypeError, match="no derivative"):
        jax.jit(lambda x: jax.jvp(lambda x: scaled(x, abs), (x,), (x,)))(1.0)


def test_jax_tracers_in_plain_calls_are_sent_to_the_adapter(world):
    with shmem.fft.Plan(world, (4, 4), "float32") as plan, pytest.raises(TypeError, match=r"shmem\.jax"):
        jax.jit(plan.forward)(jnp.ones(plan.input.shape, "float32"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "bool", "int8"])
def test_jax_moves_any_dtype(world, dtype):
    whole = (np.arange(world.size**2).reshape(world.size, -1) % 7).astype(jnp.dtype(dtype))
    found = jax.jit(lambda x: sj.alltoall(world, x))(whole[world.rank])
    assert found.dtype == whole.dtype and found.tolist() == whole[:, world.rank].tolist()


def test_jax_adds_bfloat16_in_single_precision(world):
    found = sj.allreduce(world, jnp.full(2, 1 if world.rank else 256, "bfloat16"))
    assert found.tolist() == jnp.full(2, 255.0 + world.size, "float32").astype("bfloat16").tolist()


def test_jax_pad(world):
    layout = shmem.Layout(world, (7, 2), (0, 0))

    def windows(x):
        padded = jnp.pad(jnp.pad(x, [(2, 2), (0, 0)]), [(0, 0), (1, 1)], "wrap")
        own = map(layout.slices_of, range(world.size))
        return [padded[rows.start : rows.stop + 4, columns.start : columns.stop + 2] for rows, columns in own]

    with shmem.Halo(layout, (2, 1), "float64", periodic=(False, True)) as halo:
        ends = np.cumsum([window.size for window in windows(np.zeros((7, 2)))])
        compare(
            lambda x: sj.pad(halo, x),
            lambda x: jnp.concatenate([window.ravel() for window in windows(x)]),
            noise((7, 2), "f8"),
            part_of(layout),
            lambda a: np.split(a, ends)[world.rank].reshape(halo.shape),
        )


def particles(layout, rank):
    """Inside that rank's block, and away from the knots of every spline. Rank 1 has none."""
    own, rng = layout.slices_of(rank), np.random.default_rng(rank)
    count = 5 * (rank != 1 and all(cut.stop > cut.start for cut in own))
    cells = np.stack([rng.integers(cut.start, max(cut.stop, cut.start + 1), count) for cut in own], 1)
    return cells + rng.uniform(0.1, 0.4, cells.shape)


def test_jax_deposit_and_interpolate_with_batches(world):
    shape, periodic = (6, 5), (True, False)
    layout = shmem.Layout(world, shape, (0, 1))
    xs = [particles(layout, rank) for rank in range(world.size)]
    weights, field = [noise((len(x), 2), "c16", rank) for rank, x in enumerate(xs)], noise((2, *shape), "c16")
    with shmem.Halo(layout, 2, "complex128", periodic=periodic) as halo:

        @jax.jit
        def all_forms(x, weights, field):
            spread, read = (lambda x, w: sj.deposit(halo, x, w, 3)), (lambda f, x: sj.interpolate(halo, f, x, 3))
            both = jnp.stack([x, x + 0.05])
            meshes = (
                spread(x, weights),
                jax.vmap(spread, (None, 1))(x, weights),
                jax.vmap(spread, (0, 1))(both, weights),
            )
            values = read(field, x), jax.vmap(read, (0, None), 1)(field, x), jax.vmap(read, (None, 0))(field, both)
            return *meshes, spread(x, 2), *values

        found = all_forms(xs[world.rank], weights[world.rank], block(field, layout))
    x, weights = np.concatenate(xs), np.concatenate(weights)
    mesh, moved = (deposited(x + shift, weights, shape, periodic, 3) for shift in (0, 0.05))
    meshes = mesh, mesh, np.stack([mesh[0], moved[1]]), deposited(x, np.full(len(x), 2 + 0j), shape, periodic, 3)
    values = [interpolated(xs[world.rank] + shift, field, shape, periodic, 3, (0, 0)) for shift in (0, 0.05)]
    expected = [*map(part_of(layout), meshes), values[0], values[0], np.stack(values)]
    for mine, theirs in zip(found, expected, strict=True):
        assert_close(mine, theirs)


@pytest.mark.parametrize("order", [2, 4])
def test_jax_particle_mesh_run_against_finite_differences(world, order):
    """With order 4 the forces are themselves gradients, so that the run's derivative is a second one of the clouds."""
    with shmem.fft.Plan(world, (6, 8), "float64") as plan, shmem.Halo(plan.input, 2, "float64") as halo:
        k = [world.device.to_host(each) for each in plan.wavenumbers("float64")]
        green = 1 / (1 + k[0] ** 2 + k[1] ** 2)

        def forces(x, mass):
            def energy(x):
                potential = sj.backward(plan, green * sj.forward(plan, sj.deposit(halo, x, mass, order)))
                return (mass * sj.interpolate(halo, potential, x, order)).sum()

            if order == 4:
                return -jax.grad(energy)(x)
            spectrum = green * sj.forward(plan, sj.deposit(halo, x, mass))
            return sj.interpolate(halo, sj.backward(plan, jnp.stack([1j * each * spectrum for each in k])), x)

        def loss(x, mass):
            @jax.checkpoint
            def step(state, _):
                velocity = state[1] + 0.1 * forces(state[0], mass)
                return (state[0] + 0.1 * velocity, velocity), None

            (x, velocity), _ = jax.lax.scan(step, (x, jnp.zeros_like(x)), length=3)
            return (sj.deposit(halo, x, mass, order) ** 2).sum() + (velocity**2).sum()

        x = particles(plan.input, world.rank)
        point, shift = (x, 1 + x[:, 0] / 9), (noise(x.shape, "f8", world.rank), noise(x.shape[:1], "f8", world.rank))
        jitted = jax.jit(loss)
        ends = [float(jitted(*(a + h * da for a, da in zip(point, shift, strict=True)))) for h in (1e-6, -1e-6)]
        reverse = sum(map(np.vdot, jax.jit(jax.grad(loss, (0, 1)))(*point), shift))
        forward = jax.jit(lambda *arguments: jax.jvp(loss, *arguments))(point, shift)[1]
    expected, *found = (world.comm.allreduce(float(each)) for each in ((ends[0] - ends[1]) / 2e-6, reverse, forward))
    assert abs(expected) > 0.1 and found == pytest.approx([expected] * 2, rel=1e-6)


def busy(x, turns):
    """Returns `x`, late. JAX would run a loop without a product in the calling thread."""
    spun = jax.lax.fori_loop(0, turns, lambda _, y: jnp.sin(y @ y), jnp.ones((64, 64)) + x.sum().real)
    return x + jnp.where(spun[0, 0] > 2, 1, 0).astype(x.dtype)


def test_jax_independent_calls_keep_their_order(world):
    """Each rank has another input late, and ignores another result. Some calls are in loops and inner functions."""
    whole = noise((4, 12, 10), "c16")
    with shmem.fft.Plan(world, whole.shape[1:], "complex128") as plan:
        once = jax.jit(lambda x: sj.forward(plan, x))

        @jax.jit
        def four(xs):
            xs = [busy(x, 50) if i == world.rank % 4 else x for i, x in enumerate(xs)]
            results = sj.forward(plan, xs[0]), jax.lax.map(once, xs[1][None])[0], once(xs[2]), sj.forward(plan, xs[3])
            return {i: result for i, result in enumerate(results) if i != (world.rank + 1) % 4}

        for _ in range(5):
            for i, result in four(list(block(whole, plan.input))).items():
                assert_close(result, block(np.fft.fftn(whole[i]), plan.output))


def test_jax_plain_calls_and_closing_wait_for_queued_computations(world):
    """By itself, JAX returns at once from a function whose input is not ready."""
    late, ranks = jax.jit(lambda x: busy(x, 200 * (1 + world.rank % 2))), np.arange(world.size)
    exchange = jax.jit(lambda x: sj.alltoall(world, x))
    for _ in range(3):
        first, second = exchange(late(ranks + 10 * world.rank)), exchange(ranks + 100 * world.rank)
        world.alltoall(third := np.zeros_like(ranks), ranks + 1000 * world.rank)
        assert [each.tolist() for each in (first, second, third)] == [
            list(n * ranks + world.rank) for n in (10, 100, 1000)
        ]
    layout = shmem.Layout(world, (world.size,), (0,))
    with shmem.Halo(layout, 1, "int64") as halo:
        pad = jax.jit(lambda x: sj.pad(halo, x))
        padded = [pad(late(ranks[world.rank :][:1])) for _ in range(2)][-1]
    assert padded.tolist() == [(world.rank + i) % world.size for i in (-1, 0, 1)]


def test_jax_calls_take_slices_and_fill_them(world):
    """XLA's GPU compiler treats slices of whole multiples of 256 bytes in a way of its own."""
    whole, layout = noise((3, 8 * world.size, 32), "c8"), shmem.Layout(world, (8 * world.size, 32), (0, 1))
    with shmem.fft.Plan(world, whole.shape[1:], "c8", grid=layout, output_grid=layout) as plan:
        halo = shmem.Halo(layout, (1, 0), "c8")

        @jax.jit
        def sliced(xs):
            spectra = jax.lax.map(lambda x: sj.forward(plan, x), xs)
            stored = xs.at[2].set(sj.forward(plan, xs[1]))
            inner = jax.lax.map(lambda x: jax.vjp(lambda x: sj.pad(halo, x), x[1:-1])[1](x)[0], padded(xs))
            return spectra, stored[2], inner[:, 1:-1]

        def padded(xs):
            return jax.lax.map(lambda x: sj.pad(halo, x), xs)

        found = sliced(mine := block(whole, layout))
    spectra = block(np.fft.fft2(whole).astype("c8"), layout)
    for each, expected in zip(found, (spectra, spectra[1], mine[:, 1:-1]), strict=True):
        assert_close(each, expected)


def test_jax_calls_of_one_thread_precede_those_of_the_next(world):
    late, total = jax.jit(lambda x: busy(x, 1000 * (world.rank % 2))), jax.jit(lambda x: sj.allreduce(world, x))
    x = jax.device_put(np.ones(1, "f4"), sj.device(world))
    with ThreadPoolExecutor(1) as other:
        for _ in range(2):
            first, second = other.submit(lambda: total(late(x))).result(), total(100 * x)
            assert (first.tolist(), second.tolist()) == ([world.size], [100 * world.size])


@pytest.mark.parametrize("wrapper", ["jit", "checkpoint"])
def test_jax_calls_stay_in_a_loop_that_is_differentiated(world, wrapper):
    """Each rank's argument is the same in every turn for some of the calls."""

    def loss(a):
        def step(product, t):
            first, last = (sj.allreduce(world, k * t if world.rank == rank else 0.0) for k, rank in [(1, 0), (100, 1)])
            return product * a * first, (first, last)

        return jax.lax.scan(step, a, jnp.arange(1.0, 4))

    need_ranks(world, 2)
    gradient, seen = jax.jit(jax.grad(getattr(jax, wrapper)(loss), has_aux=True))(1.0)
    assert (gradient, *(each.tolist() for each in seen)) == (24, [1, 2, 3], [100, 200, 300])


def test_jax_a_bad_argument_does_not_wait_for_ranks_in_an_earlier_call(world):
    need_ranks(world, 2)
    with world.split(0) as team:
        if world.rank == 0:
            with pytest.raises(TypeError, match="not str"):
                jax.jit(lambda x: (sj.allreduce(world, x), sj.allreduce(team, "x")))(1.0)
        world.barrier()
        if world.rank:
            with pytest.raises((jax.errors.JaxRuntimeError, shmem.MismatchError), match="rank 0"):
                sj.allreduce(team, 1.0).block_until_ready()
                team.barrier()
        team.barrier()


def test_jax_a_loss_may_ignore_a_result_on_some_ranks(world):
    def loss(x):
        first, second = sj.alltoall(world, x), sj.alltoall(world, 2 * x)
        return (second if world.rank else first).sum()

    for gradient in jax.grad(loss), jax.jit(jax.grad(loss)):
        assert gradient(jnp.ones(world.size)).tolist() == [1] + [2] * (world.size - 1)


def test_jax_ranks_that_differentiate_other_calls_are_reported(world):
    need_ranks(world, 2)

    def loss(x):
        fixed = jnp.ones(world.size)
        return sum(sj.alltoall(world, each).sum() for each in ((x, fixed) if world.rank else (fixed, x)))

    with pytest.raises((jax.errors.JaxRuntimeError, shmem.MismatchError), match="same calls"):
        jax.block_until_ready(jax.jit(jax.grad(loss))(jnp.ones(world.size)))
        world.barrier()
    world.barrier()
    assert sj.allreduce(world, 1) == world.size


def test_jax_bad_arguments_raise_on_every_rank(world):
    layout, culprit = shmem.Layout(world, (2 * world.size, 4), (0, 1)), world.rank == 0
    x, positions = jnp.ones(layout.shape, "float32"), jnp.full((1, 2), 2.0 * world.rank)
    with shmem.fft.Plan(world, layout.global_shape, "f4", grid=layout) as plan, shmem.Halo(layout, 1, "f4") as halo:
        for call, good, bad, words in [
            (lambda x: sj.forward(plan, x), x, x.astype("float64"), "float64, but float32"),
            (lambda x: sj.forward(plan, x), x, x[:1], r"must end in \(2, 4\)"),
            (lambda x: sj.pad(halo, x), x, [1.0], "not list"),
            (lambda x: sj.allreduce(world, x), x, x.astype("int4"), "packs several elements"),
            (lambda x: sj.allreduce(world, x), x, jax.random.key(0), "key_data"),
            (lambda x: sj.deposit(halo, x), positions, positions[0], r"\(n, 2\) is expected"),
            (lambda weights: sj.deposit(halo, positions, weights), 1.0, 1j, "weights has dtype complex"),
            (lambda y: sj.interpolate(halo, x, y), positions, positions * math.nan, r"x\[0\] is .* not finite"),
        ]:
            kinds = TypeError, ValueError, jax.errors.JaxRuntimeError
            with pytest.raises(kinds, match=words if culprit else "rank 0"):
                jax.block_until_ready(jax.jit(call)(bad if culprit else good))
                world.barrier()  # where a rank hears of it that is no neighbour, or whose kernel has met it
            world.barrier()
        assert float(sj.allreduce(world, sj.deposit(halo, positions).sum())) == world.size
    with pytest.raises(TypeError, match="must be a Plan"):
        sj.forward(x, plan)
    with pytest.raises(jax.errors.JaxRuntimeError, match="closed"):
        sj.forward(plan, x).block_until_ready()
    world.barrier()


def test_jax_goes_on_after_an_error_in_a_queued_computation(world):
    need_ranks(world, 2)
    late, total = jax.jit(lambda x: busy(x, 400)), jax.jit(lambda x: sj.allreduce(world, x))
    for _ in range(2):
        with pytest.raises((jax.errors.JaxRuntimeError, shmem.MismatchError), match="allreduce"):
            total(late(jnp.ones(1 + (world.rank == 0)))).block_until_ready()
            world.barrier()
        world.barrier()
        assert total(jnp.ones(1)).tolist() == [world.size]


def test_jax_refuses_double_precision_where_it_would_round(world):
    with shmem.fft.Plan(world, (4, 4), "float64") as plan, jax.enable_x64(False):
        for call in lambda: sj.forward(plan, jnp.ones(plan.input.shape)), lambda: sj.allreduce(world, np.ones(2)):
            with pytest.raises(TypeError, match="jax_enable_x64"):
                call()
            world.barrier()


def test_jax_keeps_the_token_inside_a_gpu_s_computation(world, monkeypatch):
    """Otherwise JAX dispatches from Python. The CPU takes that lowering here. Other effects keep their tokens."""
    if world.device.backend == "host":
        monkeypatch.setattr("shmem.jax._order.runs_in_caller", lambda _: True)
    seen, x = [], jnp.full(world.size, float(world.rank))

    def function(x, reports):
        if reports:
            jax.debug.callback(seen.append, x[0], ordered=True)
        return jax.lax.scan(lambda x, _: (sj.alltoall(world, x) + np.ones(x.shape), None), 2 * x, length=3)[0]

    jitted = jax.jit(function, static_argnums=1)
    for reports in False, True:
        assert jitted(x, reports).tolist() == [2 * rank + 3 for rank in range(world.size)]
        assert ("token" in jitted.lower(x, reports).as_text().partition("@main")[2].splitlines()[0]) == reports
    jax.effects_barrier()
    assert seen == [world.rank]


@pytest.mark.gpu
def test_jax_calls_follow_transfers_and_precede_plain_calls(world):
    """A large argument is still on its way to the GPU when the function is called."""
    exchange, ranks = jax.jit(lambda x: sj.alltoall(world, x)[:, -1]), np.arange(world.size)
    for turn in range(4):
        large = np.full((world.size, 1 << 23), world.rank + turn, "f4")
        first = exchange(jax.device_put(large) if turn % 2 else large)
        world.alltoall(second := np.zeros_like(ranks), ranks + 10 * world.rank)
        assert (first.tolist(), second.tolist()) == (list(ranks + turn), list(10 * ranks + world.rank))


@pytest.mark.gpu
def test_jax_cpu_arrays_stay_on_the_cpu(world):
    cpu = jax.devices("cpu")[0]
    for place in cpu, sj.device(world), cpu:
        found = sj.allreduce(world, jax.device_put(np.ones(3), place))
        assert found.devices() == {place} and found.tolist() == [world.size] * 3
