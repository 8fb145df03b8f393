"""shmem.torch's particles: against dense B-splines on all particles, and against finite differences."""

import math

import numpy as np
import pytest
from fft_reference import block
from support import need_ranks
from torch_support import hear_of_faults, inner, load_torch, place, random

import shmem


@pytest.fixture(autouse=True)
def _import_torch():
    global torch
    torch = load_torch()


def shares(x, length, is_periodic, order):
    """`cloud_reference.shares`, for autograd."""
    distance = x[:, None] - torch.arange(length)
    if is_periodic:
        distance = distance + length * torch.arange(-3, 4)[:, None, None]
    knots = [(-1) ** k * math.comb(order, k) * (distance + order / 2 - k >= 0) for k in range(order + 1)]
    total = sum(sign * (distance + order / 2 - k) ** (order - 1) for k, sign in enumerate(knots))
    total = total * (distance < order / 2) / math.factorial(order - 1)
    return total.sum(0) if is_periodic else total


def clouds(halo, x, order):
    """Of shape `(n, *global_shape)`, in two dimensions."""
    rows, columns = (shares(x[:, k].double(), halo.layout.global_shape[k], halo.periodic[k], order) for k in (0, 1))
    return rows[:, :, None] * columns[:, None, :]


def scattered(layout, count, dtype="float64"):
    """The positions of all particles, and which of them are this rank's."""
    x = np.random.default_rng(count).uniform(0, layout.global_shape, (count, 2)).astype(dtype)
    return torch.from_numpy(x), torch.from_numpy(layout.team.device.to_host(layout.locate(x)) == layout.team.rank)


def derivatives(function, arguments, weight, directions):
    """The value, the gradients of a quadratic loss, its Hessian's product with `directions`, and their tangent."""
    leaves = [a.clone().requires_grad_() for a in arguments]
    y = function(*leaves)
    gradients = torch.autograd.grad(inner(weight, y) + inner(y, y), leaves, create_graph=True)
    products = torch.autograd.grad(sum(map(inner, directions, gradients)), leaves)
    return y, torch.func.jvp(function, tuple(arguments), tuple(directions))[1], *gradients, *products


def compare(team, ours, reference, arguments, parts, result_part):
    result = reference(*arguments)
    weight = random(result.shape, result.numpy().dtype, 1)
    directions = [random(a.shape, a.numpy().dtype, 2) for a in arguments]

    def own(wholes):
        return [part(whole).to(place(team)) for whole, part in zip(wholes, parts, strict=True)]

    expected = derivatives(reference, arguments, weight, directions)
    found = derivatives(ours, own(arguments), result_part(weight).to(place(team)), own(directions))
    eps = max(torch.finfo(a.dtype).eps for a in arguments)
    for mine, whole, part in zip(found, expected, (result_part, result_part, *parts, *parts), strict=True):
        tolerance = 1000 * eps * (1 + float(whole.detach().abs().max()))
        torch.testing.assert_close(mine.cpu(), part(whole), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("shape", "periodic", "order", "batch", "dtype", "precision"),
    [
        ((7, 6), True, 2, (), "float64", "float64"),
        ((7, 6), (False, True), 3, (2,), "complex128", "float64"),
        ((2, 5), (True, False), 4, (2, 1), "float64", "float32"),
        ((7, 6), True, 1, (), "float32", "float64"),
    ],
)
def test_torch_deposit_and_interpolate(world, shape, periodic, order, batch, dtype, precision):
    layout = shmem.Layout(world, shape, (0, 1))
    x, is_mine = scattered(layout, 12, precision)
    rows, cells = (lambda a: a[is_mine]), (lambda a: block(a, layout))
    with shmem.Halo(layout, 2, dtype, periodic=periodic) as halo:
        compare(
            world,
            lambda weights, x: shmem.torch.deposit(halo, x, weights, order),
            lambda weights, x: torch.einsum("p...,pij->...ij", weights, clouds(halo, x, order).to(weights.dtype)),
            (random((len(x), *batch), dtype), x),
            (rows, rows),
            cells,
        )
        compare(
            world,
            lambda field, x: shmem.torch.interpolate(halo, field, x, order),
            lambda field, x: torch.einsum("...ij,pij->p...", field, clouds(halo, x, order).to(field.dtype)),
            (random((*batch, *shape), dtype), x),
            (cells, rows),
            rows,
        )


@pytest.fixture
def halo(world):
    with shmem.Halo(shmem.Layout(world, (2 * world.size + 1, 6), (0, 1)), 2, "float64") as halo:
        yield halo


@pytest.fixture
def x(world, halo):
    whole, is_mine = scattered(halo.layout, 20)
    return whole[is_mine].to(place(world))


def test_torch_deposit_takes_one_weight_for_all(halo, x):
    plain, weight = shmem.torch.deposit(halo, x, x.new_ones(len(x))), torch.tensor(0.1, dtype=x.dtype)
    torch.testing.assert_close(shmem.torch.deposit(halo, x), plain)
    for same in (0.1, np.float64(0.1), weight.requires_grad_()):
        torch.testing.assert_close(density := shmem.torch.deposit(halo, x, same), 0.1 * plain, rtol=0, atol=1e-14)
    density.mul_(3).sum().backward()
    assert weight.grad.item() == pytest.approx(3 * len(x))


def test_torch_func_transforms_of_particles(world, halo, x):
    def energy(weights, x):
        return shmem.torch.interpolate(halo, shmem.torch.deposit(halo, x, weights, 3), x).square().sum()

    def by_autograd(*arguments):
        leaves = [a.clone().requires_grad_() for a in arguments]
        return torch.autograd.grad(energy(*leaves), leaves)

    samples = random((2, len(x)), "float64").to(x.device), torch.stack([x, x + x.new_tensor([0, 0.3])])
    for axes in [(0, None), (None, 0), (0, 0)]:
        both = [a if axis == 0 else a[:1].expand_as(a) for a, axis in zip(samples, axes, strict=True)]
        expected = [torch.stack(each) for each in zip(*map(by_autograd, *both), strict=True)]
        arguments = [a if axis == 0 else a[0] for a, axis in zip(samples, axes, strict=True)]
        torch.testing.assert_close(torch.func.vmap(torch.func.grad(energy, (0, 1)), axes)(*arguments), expected)
    value, pull_back = torch.func.vjp(energy, samples[0][0], x)
    torch.testing.assert_close(pull_back(torch.ones_like(value)), by_autograd(samples[0][0], x))


def test_torch_bad_particles_raise_on_every_rank(world, halo, x):
    deposit, interpolate, migrate = shmem.torch.deposit, shmem.torch.interpolate, shmem.torch.migrate
    field, ranks = deposit(halo, x), [0] * len(x)
    good = {deposit: (halo, x), interpolate: (halo, field, x), migrate: (world, ranks, x)}
    for function, bad, kind, words in [
        (deposit, (halo, x.tolist()), TypeError, "x must be a torch.Tensor"),
        (deposit, (halo, x, "heavy"), TypeError, "weights must be a torch.Tensor"),
        (deposit, (halo, x, 1j), TypeError, "Nothing is cast"),
        (deposit, (halo, x, x[:, 0].float()), TypeError, "Nothing is cast"),
        (deposit, (halo, x, x.new_ones(len(x) + 1)), ValueError, "weights has shape"),
        (deposit, (halo, x.new_full((1, 2), math.nan)), ValueError, "row 0|x\\[0\\]"),
        (interpolate, (halo, field, x, 5), ValueError, "order 5"),
        (interpolate, (halo, field, x, [2]), TypeError, "order must be an integer"),
        (interpolate, (halo, field, x[:, :1]), ValueError, "a row for each particle"),
        (interpolate, (halo, field[1:], x), ValueError, "field has shape"),
        (migrate, (world, None, x), TypeError, "ranks must be"),
        (migrate, (world, ranks, ranks), TypeError, r"xs\[0\] must be a torch.Tensor"),
        (migrate, (world, [*ranks, 0], x), ValueError, "a row for each"),
    ]:
        with pytest.raises(shmem.MismatchError if world.rank else kind, match=None if world.rank else words):
            function(*(good[function] if world.rank else bad))
            hear_of_faults(world)
        torch.testing.assert_close(deposit(halo, x), field)


def trips(team):
    """For each rank, where its rows go. Rank 1 has none."""
    return [torch.arange(0 if rank == 1 else 5 + rank) * (rank + 2) % 7 % team.size for rank in range(team.size)]


def test_torch_migrate(team):
    everyone = trips(team)
    ranks, sources = torch.cat(everyone), torch.cat([torch.full_like(each, i) for i, each in enumerate(everyone)])
    sent, arrived = (lambda a: a[sources == team.rank]), (lambda a: a[ranks == team.rank])
    compare(
        team,
        lambda a, b: torch.mul(*shmem.torch.migrate(team, everyone[team.rank].tolist(), a, b)),
        torch.mul,
        (random((len(ranks), 3), "complex128"), random((len(ranks), 1), "float64")),
        (sent, sent),
        arrived,
    )


def test_torch_migrate_takes_any_dtype_along(world):
    ranks = trips(world)[world.rank].to(place(world))
    ids = torch.cat([(16 * i + torch.arange(len(each)))[each == world.rank] for i, each in enumerate(trips(world))])
    own = 16 * world.rank + torch.arange(len(ranks), device=place(world))
    kinds = [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.int16, torch.float64]
    first, *others = (own.to(kind) for kind in kinds)
    found = shmem.torch.migrate(world, ranks, first.requires_grad_(), *others)
    assert [(y.dtype, y.device, y.tolist()) for y in found] == [(k, own.device, ids.to(k).tolist()) for k in kinds]
    assert [y.requires_grad for y in found] == [True, False, False, False, False]
    targets = ranks.tolist()
    ranks.zero_()
    found[0].mul_(world.rank).sum().backward()
    assert first.grad.tolist() == targets


def test_torch_vmap_of_migrate(world):
    ranks = trips(world)[world.rank]
    samples = random((3, len(ranks), 2), "float64", world.rank).to(place(world))
    expected = torch.stack([shmem.torch.migrate(world, ranks, sample)[0] for sample in samples])
    found, _ = torch.func.vmap(lambda x: shmem.torch.migrate(world, ranks, x, ranks))(samples)
    torch.testing.assert_close(found, expected)
    with pytest.raises(ValueError, match="must share ranks"):
        torch.func.vmap(lambda ranks: shmem.torch.migrate(world, ranks, samples[0]))(torch.stack([ranks, ranks]))


def test_torch_ranks_that_differentiate_other_tensors_of_a_migration_are_reported(world):
    need_ranks(world, 2)
    xs = [torch.ones(2, device=place(world), requires_grad=i == bool(world.rank)) for i in range(2)]
    loss = sum(shmem.torch.migrate(world, [0, 1], *xs)).sum()
    with pytest.raises(shmem.MismatchError):
        loss.backward()
        hear_of_faults(world)
    world.barrier()


def test_torch_gradient_of_a_particle_mesh_run_agrees_with_finite_differences(world):
    with (
        shmem.fft.Plan(world, (8, 6), "float64") as plan,
        shmem.Halo(plan.input, 2, "float64") as halo,
    ):
        k = torch.stack(torch.broadcast_tensors(*map(torch.from_dlpack, plan.wavenumbers("float64"))))
        green = 1j * k / k.square().sum(0).clamp(min=1)

        def loss(x, v, mass):
            for _ in range(3):
                x, v, mass = shmem.torch.migrate(world, plan.input.locate(x.detach()), x, v, mass)
                density = shmem.torch.deposit(halo, x, mass, 4)
                force = shmem.torch.backward(plan, green * shmem.torch.forward(plan, density))
                v = v + shmem.torch.interpolate(halo, force, x, 4)
                x = x + v
            return shmem.torch.allreduce(world, density.square().sum() + v.square().sum())

        whole, is_mine = scattered(plan.input, 30)
        start = [a[is_mine].to(place(world)) for a in (whole, random((30, 2), "f8"), 1 + random((30,), "f8"))]
        leaves = [a.clone().requires_grad_() for a in start]
        for i, gradient in enumerate(torch.autograd.grad(loss(*leaves) / world.size, leaves)):
            step = 1e-6 * random(gradient.shape, "float64", i, world.rank).to(place(world))
            ahead, behind = (loss(*start[:i], start[i] + sign * step, *start[i + 1 :]).item() for sign in (1, -1))
            change = shmem.torch.allreduce(world, inner(gradient, step)).item()
            assert abs(change) > 1e-8 and change == pytest.approx((ahead - behind) / 2, rel=1e-5)
