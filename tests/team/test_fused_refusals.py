"""What a fused function may not do. Each refusal changes no argument, and leaves the team usable."""

import contextlib
import operator
import types
from pathlib import Path

import numpy as np
import pytest
from fused_reference import Checked, field, spectrum
from support import assert_same, need_ranks

import shmem
from shmem.fft import Plan

SHAPE = (12, 12, 8)


@pytest.fixture(scope="module")
def plan(world):
    with Plan(world, SHAPE, "f8") as opened:
        yield opened


@pytest.fixture(scope="module")
def other(world):
    with Plan(world, SHAPE, "f8") as opened:
        yield opened


def allowed(plan, u):
    u += 1
    return plan.forward(u)


@contextlib.contextmanager
def refused(plan, kind, *arrays, match=None):
    """The block raises, which on a GPU may be late. The arrays stay as they are, and the next call works."""
    team = plan.team
    before = [team.device.to_host(array) for array in arrays]
    with pytest.raises(kind, match=match) as caught:
        yield caught
        team.device.synchronize()
    team.barrier()
    Checked(plan, allowed)(field(plan))
    for array, expected in zip(arrays, before, strict=True):
        assert_same(team, array, expected)


def after_an_update(plan, action):
    """A fused function that has updated its argument by the time that it calls `action` on a field."""

    def function(u):
        u += 1
        return action(plan.backward(plan.forward(u)))

    return plan.fuse(function)


def line_of(action):
    """Of a lambda."""
    return f"{Path(__file__).name}:{action.__code__.co_firstlineno}"


# The words of which one must name the operation, and the operation on a field x without leading axes.
OPERATIONS = {
    "bool": ("bool", lambda x: bool(x)),
    "if": ("max", lambda x: x if x.max() > 0 else -x),
    "float": ("float", lambda x: float(x)),
    "float of a reduction": ("float", lambda x: float(x.sum())),
    "asarray": ("asarray|__array__|conver", lambda x: np.asarray(x)),
    "slice": ("slic|index", lambda x: x[1:]),
    "slice of the last axis": ("slic|index", lambda x: x[..., ::2]),
    "index": ("slic|index", lambda x: x[0]),
    "assignment to a slice": ("slic|index|assign", lambda x: operator.setitem(x, (..., 0), 1)),
    "sum along the first axis": ("sum", lambda x: x.sum(axis=0)),
    "sum along the last axis": ("sum", lambda x: np.sum(x, axis=-1)),
    "iteration": ("iter|unpack", lambda x: [row for row in x]),  # noqa: C416 (list() asks for the length first)
    "mask": ("mask|index", lambda x: x[x > 0]),
    "assignment to a mask": ("mask|index", lambda x: operator.setitem(x, x > 0, 0)),
    "reshape": ("reshape", lambda x: x.reshape(-1)),
    "T": (r"\bT\b|transpos", lambda x: x.T),
    "fftn": ("fftn", lambda x: np.fft.fftn(x)),
    "cumsum": ("cumsum", lambda x: np.cumsum(x)),
    "matmul": ("matmul|@", lambda x: x @ x),
    "arithmetic on a reduction": ("sum|reduc", lambda x: x.sum() + 1),
    "a field over a reduction": ("max|reduc", lambda x: x / x.max()),
}


@pytest.mark.any_route
@pytest.mark.sampled(8)
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_that_cannot_be_fused(plan, name):
    (words, action), u = OPERATIONS[name], field(plan)
    with refused(plan, TypeError, u, match=f"(?i){words}") as caught:
        after_an_update(plan, action)(u)
    assert line_of(action) in str(caught.value)


@pytest.mark.any_route
@pytest.mark.parametrize("how", ["=", "+=", "ufunc", "transform"])
def test_assignment_to_a_closed_over_array(plan, how):
    u, kept = field(plan), field(plan, seed=1)
    action = {
        "=": lambda x: operator.setitem(kept, ..., x),
        "+=": lambda x: operator.iadd(kept, x),
        "ufunc": lambda x: np.sin(x, out=kept),
        "transform": lambda x: plan.backward(plan.forward(x), out=kept),
    }[how]
    with refused(plan, TypeError, u, kept) as caught:
        after_an_update(plan, action)(u)
    # CuPy refuses `kept[...] = x` and `kept += x` in its own words.
    if plan.team.device.backend == "host" or how in ("ufunc", "transform"):
        assert line_of(action) in str(caught.value)


@pytest.mark.any_route
def test_changing_a_closed_over_array_after_its_use(plan):
    """The product would see the new values. The array is NumPy's, since a change in GPU memory cannot be seen."""
    u, kept = field(plan), np.ones(plan.input.shape)

    def action(x):
        product = x * kept
        kept[...] = 2
        return product

    with refused(plan, (TypeError, ValueError), u):
        after_an_update(plan, action)(u)
    kept[...] = 3  # it is writable again


@pytest.mark.sampled(3)
@pytest.mark.parametrize("repeated", [False, True])
@pytest.mark.parametrize("name", ["barrier", "allreduce", "forward", "locate", "select", "normal"])
def test_another_call_of_the_team(world, plan, other, name, repeated):
    """A call that has been made before takes a shorter path."""
    xp, u = world.device.xp, field(plan)
    total, ones, source, out = xp.zeros(4), xp.ones(4), field(other), spectrum(other)
    action = {
        "barrier": lambda x: world.barrier(),
        "allreduce": lambda x: world.allreduce(total, ones),
        "forward": lambda x: other.forward(source, out),
        "locate": lambda x: plan.input.locate([]),
        "select": lambda x: plan.input.select(...),
        "normal": lambda x: plan.input.normal(0),
    }[name]
    for _ in range(3 * repeated):
        action(None)
    total[...], out[...] = 0, 0
    with refused(plan, TypeError, u, total, out, match=name) as caught:
        after_an_update(plan, action)(u)
    assert line_of(action) in str(caught.value)


@pytest.mark.any_route
@pytest.mark.parametrize("name", ["forward", "convolve", "allreduce", "fused"])
def test_a_stand_in_goes_to_another_plan_or_to_the_team(world, plan, other, name):
    u, fused = field(plan), other.fuse(lambda x: x + 1)
    words, action = {
        "forward": ("forward|plan", lambda x: other.forward(x)),
        "convolve": ("convolve|plan", lambda x: other.convolve(x, 0.5)),
        "allreduce": ("allreduce", lambda x: world.allreduce(x, x)),
        "fused": ("fused|plan", lambda x: fused(x)),
    }[name]
    with refused(plan, TypeError, u, match=words) as caught:
        after_an_update(plan, action)(u)
    assert line_of(action) in str(caught.value)


@pytest.mark.any_route
def test_changing_an_argument_or_a_view_by_another_name(plan):
    u, (a, b) = field(plan), field(plan, 2)

    def clear(array):
        def function(v):
            result = plan.forward(v * a * b)
            array[...] = 0
            return result

        return plan.fuse(function)

    for array in u, b:
        with refused(plan, TypeError, u, b, match="change a real array"):
            clear(array)(u)


def test_stand_ins_in_attributes(plan):
    class Solver:
        def step(self):
            self.time, self.u = 1, plan.backward(plan.forward(self.u))

        method = plan.fuse(step)

    solver = Solver()
    solver.time, solver.u = 0, (u := field(plan))
    for step in solver.method, plan.fuse(solver.step):
        with refused(plan, TypeError, u, match="set the attribute u"):
            step()
        assert solver.u is u and solver.time == 0
    with refused(plan, TypeError, u, match="return arrays in a SimpleNamespace"):
        after_an_update(plan, lambda v: types.SimpleNamespace(v=v))(u)


def test_exponents_that_would_put_other_transforms_together_on_each_rank(plan):
    need_ranks(plan.team, 2)
    u, fused = field(plan), plan.fuse(lambda u, p: (plan.forward(u**p), plan.forward(u), plan.forward(u**2)))
    with refused(plan, shmem.MismatchError, u):
        fused(u, 1 + plan.team.rank % 2)


def test_a_stand_in_from_an_earlier_call(plan):
    u, earlier = field(plan), types.SimpleNamespace()

    @plan.fuse
    def keep(u):
        earlier.u = u
        return allowed(plan, u)

    keep(u)
    for action in [
        lambda x: x + earlier.u,
        lambda x: plan.forward(earlier.u),
    ]:
        with refused(plan, TypeError, u) as caught:
            after_an_update(plan, action)(u)
        assert line_of(action) in str(caught.value)
    for call in after_an_update(plan, lambda x: earlier.u), keep:  # as a result, and as an argument
        with refused(plan, TypeError, u):
            call(earlier.u if call is keep else u)
    with refused(plan, TypeError, u):
        earlier.u += 1


@pytest.mark.any_route
def test_a_wrong_dtype_or_shape_for_a_transform(plan):
    u, xp = field(plan), plan.team.device.xp
    for kind, action in [
        (TypeError, lambda x: plan.forward(x.astype("f4"))),
        (TypeError, lambda x: plan.forward(1j * x)),
        (TypeError, lambda x: plan.backward(plan.forward(x).real)),
        (TypeError, lambda x: plan.backward(plan.forward(x), out=x.astype("f4"))),
        (ValueError, lambda x: plan.backward(x.astype("c16"))),
        (ValueError, lambda x: plan.backward(plan.forward(x), out=np.stack([x, x]))),
        (ValueError, lambda x: plan.backward(plan.wavenumbers("c16")[0])),
    ]:
        with refused(plan, kind, u):
            after_an_update(plan, action)(u)
    short = xp.ones((*plan.input.shape[:-1], SHAPE[-1] - 1))
    with refused(plan, ValueError, short):
        plan.fuse(lambda u: allowed(plan, u))(short)


class UsersError(Exception):
    pass


def fail(x):
    raise UsersError("on one rank")


@pytest.mark.parametrize(("kind", "mistake"), [(UsersError, fail), (TypeError, bool)])
def test_an_error_on_one_rank(plan, kind, mistake):
    """At the first call, and at one that the other ranks repeat."""
    need_ranks(plan.team, 2)
    u, is_odd = field(plan), plan.team.rank == plan.team.size - 1
    state = types.SimpleNamespace(fails=False)
    fused = after_an_update(plan, lambda x: mistake(x) if state.fails else x)
    for _ in range(2):
        state.fails = is_odd
        with refused(plan, kind if is_odd else shmem.Error, u):
            fused(u)
        state.fails = False
        fused(u)
        fused(u)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("difference", ["transforms", "pointwise", "fields", "no transform"])
def test_ranks_whose_functions_did_different_things(plan, difference):
    """At the first call, and when every rank has compiled both programs."""
    need_ranks(plan.team, 2)

    @plan.fuse
    def fused(u, branch):
        u += 1
        if branch == "usual":
            return plan.forward(np.sin(u))
        return {
            "transforms": lambda: plan.backward(plan.forward(np.sin(u))),
            "pointwise": lambda: plan.forward(np.cos(u)),
            "fields": lambda: plan.forward(np.stack([np.sin(u), u])),
            "no transform": lambda: np.sin(u),
        }[difference]()

    u = field(plan)
    for _ in range(2):
        with refused(plan, shmem.MismatchError, u):
            fused(u, "usual" if plan.team.rank else "odd")
        fused(u, "odd")
        fused(u, "usual")


def test_a_fused_call_against_a_plain_one(plan):
    need_ranks(plan.team, 2)
    u = field(plan)
    with refused(plan, shmem.MismatchError, u):
        plan.forward(u) if plan.team.rank else plan.fuse(lambda u: allowed(plan, u))(u)
