"""shmem.torch under torch.compile, against the same functions without it. Inductor is slow, so few tests use it."""

import gc
import weakref

import pytest
from support import need_ranks
from torch_support import hear_of_faults, inner, load_torch, place, random

import shmem


@pytest.fixture(autouse=True)
def _import_torch():
    global torch
    torch = load_torch()
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def own(team, shape, dtype, *origin):
    return random(shape, dtype, team.rank, *origin).to(place(team))


def outcome(team, function, *arguments):
    """The results, their gradients, and how many calls the team has made for them."""
    leaves = [a.clone().requires_grad_(a.is_floating_point() or a.is_complex()) for a in arguments]
    before, results = shmem.system.latest_call(team), function(*leaves)
    sum(inner(y, y) for y in results if y.requires_grad).backward()
    return results, [leaf.grad for leaf in leaves], shmem.system.latest_call(team) - before


def test_torch_compile_takes_every_function_of_a_field_into_one_graph(world):
    """With more than two ranks, some own nothing."""
    with (
        shmem.fft.Plan(world, (2, 6), "float64") as plan,
        shmem.Transpose(plan.input, shmem.Layout(world, (2, 6), (1, 0)), "float64") as move,
        shmem.Halo(move.target, 1, "float64") as halo,
    ):

        def model(x, y):
            x = shmem.torch.backward(plan, 2j * shmem.torch.forward(plan, x.sin()))
            padded = shmem.torch.pad(halo, shmem.torch.transpose(move, x))
            one = shmem.torch.allreduce(world, torch.tensor(1.0))  # a constant, which a trace would like to fold
            return padded, one * shmem.torch.allreduce(world, padded.sum()) * shmem.torch.alltoall(world, y)

        arguments = own(world, (2, *plan.input.shape), "float64"), own(world, (world.size, 2), "float64")
        outcome(world, model, *arguments)  # makes the reverse transpose
        expected, fast = outcome(world, model, *arguments), compiled(model)
        for _ in range(2):
            torch.testing.assert_close(outcome(world, fast, *arguments), expected)


def test_torch_inductor_neither_swaps_nor_drops_nor_repeats_calls(world):
    """Left to itself, it would save memory by making the small calls first, but not on a rank that owns nothing."""
    with shmem.fft.Plan(world, (2, 2, 64), "complex128") as plan:

        def model(large, small):
            kept = shmem.torch.forward(plan, large)
            shmem.torch.backward(plan, kept)
            twice = [shmem.torch.forward(plan, small).sum() for _ in range(2)]
            return kept, *twice, shmem.torch.forward(plan, large).sum()

        arguments = [own(world, (n, *plan.input.shape), "complex128", n) for n in (4, 2)]
        outcome(world, model, *arguments)
        fast = compiled(model, "inductor")
        torch.testing.assert_close(outcome(world, fast, *arguments), outcome(world, model, *arguments))
        with torch.no_grad():
            torch.testing.assert_close(fast(*arguments), model(*arguments))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_torch_compile_follows_particles_whose_numbers_change(world, backend):
    layout = shmem.Layout(world, (2 * world.size,), (0,))
    with shmem.Halo(layout, 2, "float64") as halo:

        def step(x, mass, ids):
            for _ in range(2):  # the second begins with a size that depends on the data
                x, mass, ids = shmem.torch.migrate(world, (x[:, 0] // 2).long(), x, mass, ids)
            return shmem.torch.interpolate(halo, shmem.torch.deposit(halo, x, mass, 3), x), ids

        fast = compiled(step, backend, dynamic=True)
        for run, (count, reach) in enumerate([(7, world.size), (12, 1), (5, world.size)]):
            x = 2 * reach * (torch.arange(count, device=place(world))[:, None].double() + 0.3) / count
            arguments = x, own(world, (count,), "float64"), torch.arange(count, device=place(world))
            with torch.compiler.set_stance("fail_on_recompile" if run else "default"):
                found = outcome(world, fast, *arguments)
            torch.testing.assert_close(found, outcome(world, step, *arguments))


def test_torch_compile_takes_changing_scalars(world):
    with shmem.Halo(shmem.Layout(world, (2 * world.size,), (0,)), 2, "float64") as halo:
        x = torch.full((3, 1), 2 * world.rank + 0.3, dtype=torch.float64, device=place(world))
        fast = compiled(lambda weight, order: shmem.torch.deposit(halo, x, weight, order))
        for weight, order in [(0.1, 2), (0.7, 3), (0.9, 4)]:
            expected = shmem.torch.deposit(halo, x, weight, order)
            torch.testing.assert_close(fast(weight, order), expected, rtol=0, atol=1e-14)


def test_torch_compile_tells_plans_apart_and_keeps_none_alive(world):
    """The plans have the same shapes, and a later one may get the address of an earlier one."""
    fast = compiled(lambda plan, x: shmem.torch.forward(plan, x))
    with shmem.fft.Plan(world, (6, 4), "float64", norm="forward") as lasting:
        x = own(world, lasting.input.shape, "float64")
        for norm in ("backward", "ortho"):
            with shmem.fft.Plan(world, (6, 4), "float64", norm=norm) as plan:
                for each in (lasting, plan, lasting, plan):
                    torch.testing.assert_close(fast(each, x), shmem.torch.forward(each, x))
            with pytest.raises(shmem.ClosedError):
                fast(plan, x)
            reference = weakref.ref(plan)
            del plan, each
            world.barrier()
            gc.collect()
            assert reference() is None


def test_torch_compiled_calls_with_bad_arguments_raise_on_every_rank(world):
    with shmem.fft.Plan(world, (2 * world.size, 4), "float32") as plan:
        x, weights = own(world, plan.input.shape, "float32"), own(world, plan.output.shape, "complex64")

        def model(x):
            return (weights * shmem.torch.forward(plan, x)).abs()

        fast = compiled(model, dynamic=False)
        for bad, kind, words in [(x.double(), TypeError, "Nothing is cast"), (x[:1], ValueError, "must end in")]:
            with pytest.raises(shmem.MismatchError if world.rank else kind, match=None if world.rank else words):
                fast(x if world.rank else bad.requires_grad_())
                hear_of_faults(world)
            torch.testing.assert_close(fast(x), model(x))
    with pytest.raises(ValueError, match="rank 0" if world.rank else "a row for each"):
        compiled(lambda x: shmem.torch.migrate(world, [0] * (2 if world.rank else 3), x))(x.requires_grad_())
    world.barrier()


def test_torch_a_compiled_gradient_pairs_only_with_that_of_the_same_call(world):
    need_ranks(world, 2)

    def loss(x):
        return shmem.torch.alltoall(world, x).square().sum()

    fast, x = compiled(loss), own(world, (world.size,), "float64").requires_grad_()
    losses = [fast(x) for _ in range(2)]
    with pytest.raises(shmem.MismatchError, match="backpropagate through the same calls"):
        losses[world.rank > 0].backward()
        hear_of_faults(world)
    world.barrier()
    (gradient,) = torch.autograd.grad((fast if world.rank else loss)(x), x)
    torch.testing.assert_close(gradient, 2 * x)


@pytest.mark.parametrize("around", ["checkpoint", "vmap of grad"])
def test_torch_compile_of_checkpoints_and_func_transforms(world, around):
    with shmem.fft.Plan(world, (2, 4), "float64") as plan:

        def loss(x):
            return shmem.torch.backward(plan, shmem.torch.forward(plan, x.sin()).square()).square().sum()

        def model(x):
            if around == "checkpoint":
                return [torch.utils.checkpoint.checkpoint(loss, x, use_reentrant=False)]
            return [torch.func.vmap(torch.func.grad(loss))(x)]

        x = own(world, (2, *plan.input.shape), "float64")
        torch.testing.assert_close(outcome(world, compiled(model), x)[:2], outcome(world, model, x)[:2])


def test_torch_compile_ends_its_graph_at_a_plain_call(world):
    layout = shmem.Layout(world, (4 * world.size,), (0,))

    def step(x):
        total = x.sum().reshape(1) + 1
        world.allreduce(total, total)
        (arrived,) = shmem.torch.migrate(world, layout.locate(x), x)
        return total, arrived * torch.ones(layout.shape, device=x.device).sum()

    x = torch.tensor([[4.0 * ((world.rank + 1) % world.size)]], device=place(world))
    total, arrived = torch.compile(step, backend="aot_eager")(x)
    assert (total.item(), arrived.item()) == (world.size * (2 * world.size - 1), 16 * world.rank)


@pytest.mark.gpu
def test_torch_compile_does_not_capture_the_calls_to_reduce_overhead(world):
    with shmem.fft.Plan(world, (32, 32), "float32") as plan:

        def loss(x):
            return shmem.torch.backward(plan, shmem.torch.forward(plan, x.sin())).square().sum()

        function = compiled(loss, "inductor", mode="reduce-overhead")
        for turn in range(4):  # it would warm up, capture and replay
            x = own(world, plan.input.shape, "float32", turn).requires_grad_()
            torch.testing.assert_close(torch.autograd.grad(function(x), x)[0], (2 * x.detach()).sin())
