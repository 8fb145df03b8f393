"""shmem.torch: values and gradients against PyTorch's own operations on the whole array."""

import gc
import math
import weakref

import numpy as np
import pytest
import scipy.fft
from fft_reference import block
from support import need_ranks
from torch_support import hear_of_faults, inner, load_torch, place, random

import shmem

NORMS = ["backward", "ortho", "forward"]
R2R = [f"{family}{number}" for family in ("dct", "dst") for number in (1, 2, 3, 4)]


@pytest.fixture(autouse=True)
def _import_torch():
    global torch
    torch = load_torch()


def part_of(layout):
    return lambda whole: block(whole, layout)


def assert_close(found, whole, part, eps=0):
    expected = part(whole.detach())
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    tolerance = 200 * max(torch.finfo(whole.dtype).eps, eps) * float(whole.detach().abs().max())
    np.testing.assert_allclose(*(a.detach().cpu().resolve_conj() for a in (found, expected)), rtol=0, atol=tolerance)


def compare(team, ours, reference, whole, source, target, device=None, eps=0):
    """The value, the gradient of a quartic loss, and a product with its Hessian. `source` and `target` cut blocks."""
    device, dtype = device or place(team), whole.numpy().dtype
    result = reference(whole)
    weight, direction = random(result.shape, result.numpy().dtype, 1), random(whole.shape, dtype, 2)

    def derivatives(function, x, weight, direction):
        x = x.clone().requires_grad_()
        y = function(x)
        loss = inner(weight, y) + inner(y * y, y * y) / float(result.abs().max()) ** 3
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        return y, gradient, torch.autograd.grad(inner(direction, gradient), x)[0]

    expected = derivatives(reference, whole, weight, direction)
    found = derivatives(ours, *(a.to(device) for a in (source(whole), target(weight), source(direction))))
    assert {a.device for a in found} == {device}
    for mine, theirs, part in zip(found, expected, (target, source, source), strict=True):
        assert_close(mine, theirs, part, eps)


def axes_of(plan):
    """The halved axis first: each with its kind, its length, and the matrix that picks its kept modes."""
    periodic = [axis for axis, kind in zip(plan.axes, plan.kinds, strict=True) if kind == "fft"]
    found, shape = [], plan.shape
    for axis, kind, m in zip(plan.axes, plan.kinds, plan.modes, strict=True):
        n, k = shape[axis], np.arange(m)
        if kind == "fft":
            kind = "rfft" if axis == periodic[-1] and plan.input_dtype.kind == "f" else kind
            k = np.rint(getattr(np.fft, f"{kind}freq")(m) * m).astype(int)
        kept = (2 * abs(k) != m) | (m == n) | ("fft" not in kind)
        found.append((axis - len(shape), kind, n, np.eye(n // 2 + 1 if kind == "rfft" else n)[k] * kept[:, None]))
    return sorted(found, key=lambda entry: entry[1] != "rfft")


def times(matrix, x, axis):
    return (x.movedim(axis, -1) @ torch.tensor(matrix.T).to(x.dtype)).movedim(-1, axis)


def along(name, x, n, axis, norm):
    """By torch.fft. That has no cosine and sine transforms, so those are SciPy's matrices."""
    if "fft" in name:
        return getattr(torch.fft, name)(x, n, axis, norm)
    return times(getattr(scipy.fft, name[:-1])(np.eye(n), int(name[-1]), axis=0, norm=norm), x, axis)


def whole_forward(plan, x):
    for axis, kind, n, pick in axes_of(plan):
        x = times(np.eye(n, x.shape[axis]), x, axis)
        x = times(pick, along(kind, x, n, axis, plan.norm), axis)
    return x


def whole_backward(plan, x):
    for axis, kind, n, pick in reversed(axes_of(plan)):
        x = along("i" + kind, times(pick.T, x, axis), n, axis, plan.norm)
    return x[(..., *map(slice, plan.input.global_shape))]


def check_plan(plan, batch=(), device=None, references=(whole_forward, whole_backward)):
    ends = [(plan.input, plan.input_dtype), (plan.output, plan.output_dtype)]
    for inverse, function in enumerate([shmem.torch.forward, shmem.torch.backward]):
        (source, dtype), (target, _) = ends[inverse], ends[1 - inverse]
        compare(
            plan.team,
            lambda x, function=function: function(plan, x),
            lambda x, inverse=inverse: references[inverse](plan, x),
            random((*batch, *source.global_shape), dtype, inverse),
            part_of(source),
            part_of(target),
            device,
            float(np.finfo(plan.wire).eps),
        )


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("shape", [(6, 5, 8), (4, 7)])
def test_torch_gradients_are_those_of_fftn(world, shape, dtype, norm):
    name, axes = "rfftn" if dtype.startswith("float") else "fftn", tuple(range(-len(shape), 0))
    references = [lambda _, x, n=n: getattr(torch.fft, n)(x, shape, axes, norm) for n in (name, "i" + name)]
    with shmem.fft.Plan(world, shape, dtype, norm=norm) as plan:
        check_plan(plan, references=references)
        check_plan(plan, batch=(2, 3), references=references)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
@pytest.mark.parametrize("modes", [(4, 6, 4), (5, 3, 7), (6, 9, 8), (1, 2, 1)])
def test_torch_gradients_of_truncated_plans(world, modes, dtype, norm):
    with shmem.fft.Plan(world, (6, 9, 8), dtype, modes=modes, norm=norm) as plan:
        check_plan(plan, batch=(2,))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("kind", R2R)
def test_torch_gradients_of_cosine_and_sine_plans(world, kind, norm):
    other = R2R[(R2R.index(kind) + 3) % len(R2R)]
    for dtype, kinds, modes in [
        ("float64", (kind, other, kind), None),
        ("float64", (kind, "fft", kind), (4, 4, 3)),
        ("complex128", ("fft", kind, "fft"), None),
    ]:
        with shmem.fft.Plan(world, (5, 6, 4), dtype, kinds=kinds, modes=modes, norm=norm) as plan:
            check_plan(plan)


@pytest.mark.parametrize(("norm", "wire"), [("backward", "float32"), ("ortho", None), ("forward", None)])
def test_torch_gradients_with_a_support(world, norm, wire):
    """The points on a wall, which count half, lie inside the support for "dct3" and outside it for "dst3"."""
    for dtype, kinds, modes in (
        ("float64", ("dct1", "dst3", "fft"), None),
        ("complex128", ("fft", "dct3", "fft"), (4, 4, 3)),
    ):
        with shmem.fft.Plan(
            world, (5, 6, 8), dtype, kinds=kinds, modes=modes, support=(3, 4, 5), norm=norm, wire=wire
        ) as plan:
            check_plan(plan)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 2, 6), {"grid": (0, 1, 1)}),
        ((2, 1, 3), {"grid": (0, 0, 1), "kinds": ("dct1", "dst3", "fft")}),
        ((6, 5, 8), {"grid": (1, 0, 0), "output_grid": (1, 1, 0)}),
        ((6, 5, 8), {"axes": (2, 0)}),
        ((6, 5, 8), {"axes": (1,), "kinds": ("dct2",)}),
    ],
)
def test_torch_gradients_with_empty_ranks_and_other_grids_and_axes(team, shape, options):
    if "grid" in options:  # a layout's zeros give pencils
        options = options | {"grid": shmem.Layout(team, shape, options["grid"])}
    with shmem.fft.Plan(team, shape, "float64", **options) as plan:
        check_plan(plan, batch=(2,))


def transposes(team, shape, dtype):
    rows, columns = (shmem.Layout(team, shape, grid) for grid in [(0, 1), (1, 0)])
    return shmem.Transpose(rows, columns, dtype)


@pytest.mark.parametrize(("shape", "batch", "dtype"), [((7, 5), (), "float32"), ((1, 2), (2, 3), "complex128")])
def test_torch_transpose(team, shape, batch, dtype):
    with transposes(team, shape, dtype) as move:
        whole, parts = random((*batch, *shape), dtype), (part_of(move.source), part_of(move.target))
        compare(team, lambda x: shmem.torch.transpose(move, x), lambda x: x + 0, whole, *parts)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_torch_alltoall(team, dtype):
    whole, mine = random((team.size, team.size, 3), dtype), lambda a: a[team.rank]
    compare(team, lambda x: shmem.torch.alltoall(team, x), lambda x: x.transpose(0, 1), whole, mine, mine)


@pytest.mark.parametrize("dtype", ["bfloat16", "int32"])
def test_torch_alltoall_moves_any_dtype(world, dtype):
    ranks = torch.arange(world.size, device=place(world))
    found = shmem.torch.alltoall(world, (10 * world.rank + ranks).to(getattr(torch, dtype)))
    assert found.dtype == getattr(torch, dtype) and found.tolist() == (10 * ranks + world.rank).tolist()


@pytest.mark.parametrize(("shape", "dtype"), [((), "float32"), ((2, 3), "complex128")])
def test_torch_allreduce(team, shape, dtype):
    whole, mine = random((team.size, *shape), dtype), lambda a: a[team.rank]
    compare(team, lambda x: shmem.torch.allreduce(team, x), lambda x: x.sum(0) + 0 * x, whole, mine, mine)


def test_torch_allreduce_takes_bfloat16(world):
    x = torch.full((3,), 1.5 * world.rank, dtype=torch.bfloat16, device=place(world), requires_grad=True)
    total = shmem.torch.allreduce(world, x)
    total.sum().backward()
    assert total.dtype == torch.bfloat16 and total.tolist() == [1.5 * sum(range(world.size))] * 3
    assert x.grad.tolist() == [world.size] * 3


@pytest.mark.filterwarnings("ignore")
def test_torch_tracers_of_real_tensors_record_the_call(world):
    from torch.fx.experimental.proxy_tensor import make_fx

    def function(x):
        return shmem.torch.alltoall(world, x) + 1

    x, mine = (torch.full((world.size,), value, device=place(world)) for value in (-5.0, float(world.rank)))
    for traced in make_fx(function)(x), torch.jit.trace(function, x, check_trace=False):
        assert traced(mine).tolist() == list(range(1, world.size + 1))
    assert torch.func.linearize(function, x)[1](mine).tolist() == list(range(world.size))


def test_torch_forward_mode_twice_by_the_positions(world):
    layout = shmem.Layout(world, (8 * world.size,), (0,))
    field = torch.arange(layout.global_shape[0], dtype=torch.float64, device=place(world))[layout.slices] ** 2
    with shmem.Halo(layout, 2, "float64") as halo:
        slope = torch.func.jacfwd(lambda x: shmem.torch.interpolate(halo, field, x.reshape(1, 1), 4).sum())
        assert torch.func.jacfwd(slope)(field.new_tensor(8 * world.rank + 3.3)).item() == pytest.approx(2)


def test_torch_pads_bfloat16(world):
    layout, dtype = shmem.Layout(world, (world.size,), (0,)), pytest.importorskip("ml_dtypes").bfloat16
    with shmem.Halo(layout, 1, dtype) as halo:
        padded = shmem.torch.pad(halo, torch.full((1,), world.rank, dtype=torch.bfloat16, device=place(world)))
    assert padded.dtype == torch.bfloat16 and padded.tolist() == [(world.rank + i) % world.size for i in (-1, 0, 1)]


def test_torch_a_maximum_has_no_derivative(world):
    x = torch.tensor(1.0 + world.rank, device=place(world), requires_grad=True)
    scaled = torch.compile(
        lambda x: x / shmem.torch.allreduce(world, x.detach(), "max"), backend="aot_eager", fullgraph=True
    )
    assert torch.autograd.grad(scaled(x), x)[0].item() == pytest.approx(1 / world.size)
    with pytest.raises(TypeError, match="no derivative"):
        shmem.torch.allreduce(world, x, "max").backward()


def windows(halo, x):
    """Every rank's padded block, as one vector."""
    for axis, width, periodic in zip((-2, -1), halo.width, halo.periodic, strict=True):
        n = x.shape[axis]
        index = np.arange(-width, n + width)
        x = times(np.eye(n)[index % n] * (periodic | (index == index % n))[:, None], x, axis)
    for rank in range(halo.layout.team.size):
        own = zip(halo.layout.slices_of(rank), halo.width, strict=True)
        yield x[(..., *(slice(cut.start, cut.stop + 2 * width) for cut, width in own))]


@pytest.mark.parametrize(
    ("shape", "width", "periodic", "dtype"),
    [
        ((7, 6), 1, True, "float32"),
        ((7, 6), (2, 1), (False, True), "complex128"),
        ((2, 3), (5, 0), True, "float64"),
        ((1, 4), 2, False, "float64"),
    ],
)
def test_torch_pad(team, shape, width, periodic, dtype):
    with shmem.Halo(shmem.Layout(team, shape, (0, 0)), width, dtype, periodic=periodic) as halo:
        whole = random((2, *shape), dtype)
        sizes = [window.numel() for window in windows(halo, whole)]
        compare(
            team,
            lambda x: shmem.torch.pad(halo, x),
            lambda x: torch.cat([window.flatten() for window in windows(halo, x)]),
            whole,
            part_of(halo.layout),
            lambda a: a.split(sizes)[team.rank].reshape(2, *halo.shape),
        )


@pytest.fixture(params=["forward", "backward", "transpose", "alltoall", "allreduce", "pad"])
def case(request, world):
    """One of the functions, and a complex argument for it."""
    with (
        shmem.fft.Plan(world, (6, 5), "complex128", norm="ortho") as plan,
        transposes(world, (6, 5), "complex128") as move,
        shmem.Halo(plan.input, 1, "complex128") as halo,
    ):
        subject, shape = {
            "forward": (plan, plan.input.shape),
            "backward": (plan, plan.output.shape),
            "transpose": (move, move.source.shape),
            "alltoall": (world, (world.size, 3)),
            "allreduce": (world, (2, 3)),
            "pad": (halo, plan.input.shape),
        }[request.param]
        function = getattr(shmem.torch, request.param)
        yield (lambda x: function(subject, x)), random(shape, "complex128", world.rank).to(place(world))


def disguises(a):
    """Tensors that are not plain, and each has the values of its `clone`."""
    yield a.mT.contiguous().mT
    yield torch.stack([a, -a], -1)[..., 0]
    yield a.conj()
    yield torch._neg_view(a)
    yield a.new_full((), 2 + 1j).expand(a.shape)
    yield torch._efficientzerotensor(a.shape, dtype=a.dtype, device=a.device)


def test_torch_arguments_and_gradients_may_be_strided_or_lazy(case):
    function, x = case
    for odd in disguises(x):
        torch.testing.assert_close(function(odd), function(torch.empty_like(x).copy_(odd)))
    y = function(x.requires_grad_())
    for odd in disguises(y.detach() + 1j):
        plain = torch.empty_like(y).copy_(odd)
        found, expected = (torch.autograd.grad(y, x, each, retain_graph=True)[0] for each in (odd, plain))
        torch.testing.assert_close(found, expected)
        assert torch.equal(odd, plain)


def test_torch_results_may_be_changed_in_place(case):
    function, x = case
    (expected,) = torch.autograd.grad((3 * function(x.requires_grad_())).real.sum(), x)
    torch.testing.assert_close(torch.autograd.grad(function(x).mul_(3).real.sum(), x)[0], expected)


def test_torch_func_transforms(case):
    function, x = case
    samples = torch.stack([x, 2j * x, x.conj()], 1)
    expected = torch.stack([function(sample) for sample in samples.unbind(1)])
    torch.testing.assert_close(torch.func.vmap(function, 1)(samples), expected)
    torch.testing.assert_close(torch.func.jvp(function, (x,), (2j * x,))[1], expected[1])

    def loss(x):
        return function(x).abs().square().sum()

    found = torch.func.vmap(torch.func.grad(loss), 1)(samples)[0]
    torch.testing.assert_close(found, torch.autograd.grad(loss(x.requires_grad_()), x)[0])


def test_torch_bad_arguments_raise_on_every_rank(world, case):
    function, x = case
    expected, culprit = function(x), world.rank == 0
    huge = x.new_zeros(()).expand(1 << 44, *x.shape)
    for bad, kind, words in [
        (x.cpu().numpy(), TypeError, "must be a torch.Tensor, not ndarray"),
        (x.to_sparse(), TypeError, "must be dense"),
        (x.to("meta"), TypeError, "on meta"),
        (huge, shmem.OutOfMemoryError, "allocate"),
    ]:
        with pytest.raises(kind if culprit or bad is huge else shmem.MismatchError, match=words if culprit else None):
            function(bad if culprit else x)
            hear_of_faults(world)
        torch.testing.assert_close(function(x), expected)


def test_torch_nothing_is_cast_or_broadcast(world):
    layout, culprit = shmem.Layout(world, (2 * world.size, 4), (0, 1)), world.rank == 0
    x = torch.ones(layout.shape, device=place(world))
    with (
        shmem.Halo(layout, 1, "float32") as halo,
        shmem.fft.Plan(world, layout.global_shape, "f4", grid=layout) as plan,
    ):
        for call in (lambda x: shmem.torch.pad(halo, x), lambda x: shmem.torch.forward(plan, x)):
            for bad, words in [(x.double(), "torch.float64, but torch.float32"), (x[:1], r"must end in \(2, 4\)")]:
                with pytest.raises((TypeError, ValueError), match=words if culprit else "rank 0"):
                    call(bad if culprit else x)
                    hear_of_faults(world)
        with pytest.raises(ValueError, match="must end in"):
            torch.func.vmap(lambda row: shmem.torch.forward(plan, row))(x)
    with pytest.raises(TypeError, match="must be a Plan, not Tensor"):
        shmem.torch.forward(x, plan)
    with pytest.raises(shmem.ClosedError):
        shmem.torch.forward(plan, x)


def test_torch_nothing_is_cast_under_autocast(world):
    with shmem.fft.Plan(world, (6, 8), "float32") as plan, torch.autocast(place(world).type, torch.bfloat16):
        x = torch.ones(plan.input.shape, device=place(world))
        torch.testing.assert_close(shmem.torch.backward(plan, shmem.torch.forward(plan, x)), x)


def test_torch_a_rank_that_skips_the_gradient_is_reported(world):
    need_ranks(world, 2)
    y = shmem.torch.alltoall(world, torch.ones(world.size, device=place(world), requires_grad=True))
    with pytest.raises(shmem.MismatchError, match="alltoall"):
        y.sum().backward() if world.rank else world.barrier()
        world.device.synchronize()
    assert shmem.torch.alltoall(world, y).tolist() == [1] * world.size


@pytest.mark.parametrize("slip", ["skipped", "another result", "another pass"])
def test_torch_a_gradient_pairs_only_with_that_of_the_same_call(world, case, slip):
    """An adjoint is a call of the same kind as some forward call, and as the gradient of any other result."""
    need_ranks(world, 2)
    function, x = case
    leaves = [x.clone().requires_grad_() for _ in range(2)]
    first, second = losses = [function(leaf).real.sum() for leaf in leaves]
    (right,) = torch.autograd.grad(first, leaves[0], retain_graph=True)  # which also makes a reverse transpose
    (gradient,) = torch.autograd.grad(second.square(), leaves[1], create_graph=True)
    hears_rank_0 = world.rank in (0, 1, world.size - 1)  # in a halo call, the others only hear of an error
    with pytest.raises(shmem.MismatchError, match="backpropagate through the same calls" if hears_rank_0 else None):
        if slip == "skipped":
            function(x) if world.rank else first.backward(retain_graph=True)
        elif slip == "another result":
            losses[world.rank > 0].backward(retain_graph=True)
        else:
            (gradient.real.sum() if world.rank else second).backward(retain_graph=True)
        world.barrier()
    world.barrier()
    leaf = x.clone().requires_grad_()
    function(leaf).real.sum().backward()
    assert torch.equal(leaf.grad, right)


def test_torch_keeps_no_plan_or_transpose_alive(world):
    with shmem.fft.Plan(world, (6, 4), "float64") as plan, transposes(world, (6, 4), "float64") as move:
        for function, subject, layout in [("forward", plan, plan.input), ("transpose", move, move.source)]:
            x = torch.ones(layout.shape, dtype=torch.float64, device=place(world), requires_grad=True)
            getattr(shmem.torch, function)(subject, x).real.sum().backward()
    references = weakref.ref(plan), weakref.ref(move)
    del plan, move, subject
    world.barrier()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.gpu
def test_torch_cpu_tensors_stay_on_the_cpu(world):
    with shmem.fft.Plan(world, (6, 8), "float64") as plan:
        check_plan(plan, device=torch.device("cpu"))


@pytest.mark.gpu
def test_torch_work_follows_the_current_stream(world, case):
    function, x = case
    expected = function(x.requires_grad_())
    (gradient,) = torch.autograd.grad(expected, x, expected)
    late, stream = torch.full_like(x, math.nan), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        y = function(late.copy_(x.detach()).requires_grad_())
        torch.cuda._sleep(100_000_000)
        (found,) = torch.autograd.grad(y, late, y + 0)
        y, found = y.cpu(), found.cpu()
    torch.testing.assert_close((y, found), (expected.cpu(), gradient.cpu()))


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_torch_calls_are_captured_in_a_graph(world, compiled):
    if not world.kernels_can_wait:
        pytest.skip("needs GPU kernels that run side by side")
    with shmem.fft.Plan(world, (16, 16), "float32") as plan:

        def work(x):
            return shmem.torch.backward(plan, 2 * shmem.torch.forward(plan, x))

        work = torch.compile(work, backend="aot_eager", fullgraph=True) if compiled else work
        x, graph = torch.zeros(plan.input.shape, device=place(world)), torch.cuda.CUDAGraph()
        work(x)
        world.barrier()
        with torch.cuda.graph(graph):
            doubled = work(x)
        for run in range(3):
            x.copy_(random(x.shape, "float32", world.rank, run))
            graph.replay()
            torch.testing.assert_close(doubled, 2 * x)
        world.barrier()
