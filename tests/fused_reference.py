"""What a fused function must compute, by running it plainly on NumPy arrays, and a generator of random functions."""

import contextlib
import linecache
import math
import random
import types
import warnings

import numpy as np
from support import scatter_strides

from shmem.fft._fused import launches, lowering

MARGIN = 64  # how many times the effect of one rounding a result may be off


@contextlib.contextmanager
def numpy_2_dtypes():
    """NumPy 1.26 has the rules of NumPy 2 behind a switch."""
    if np.lib.NumpyVersion(np.__version__) >= "2.0.0":
        yield
        return
    before = np._get_promotion_state()
    np._set_promotion_state("weak")
    try:
        yield
    finally:
        np._set_promotion_state(before)


def random_values(rng, shape, dtype):
    """Values of about unit size, with a mean of zero."""
    dtype = np.dtype(dtype)
    if dtype.kind in "bi":
        return np.asarray(rng.integers(-3, 4, shape) if dtype.kind == "i" else rng.random(shape) < 0.5, dtype)
    return np.asarray(rng.uniform(-1, 1, shape) + (1j * rng.uniform(-1, 1, shape) if dtype.kind == "c" else 0), dtype)


def field(plan, *lead, seed=0, spectral=False):
    """A random `xp` array for this rank's input or output, with those leading axes."""
    layout, dtype = (plan.output, plan.output_dtype) if spectral else (plan.input, plan.input_dtype)
    rng = np.random.default_rng([seed, plan.team.rank, spectral])
    return plan.team.device.xp.asarray(random_values(rng, (*lead, *layout.shape), dtype))


def spectrum(plan, *lead, seed=0):
    return field(plan, *lead, seed=seed, spectral=True)


def as_if_large(monkeypatch, *, rings):
    """Small blocks get many slices. With `rings` they form short rings in exact kernels, or else many launches."""
    sizes = {"_CACHED_SHARE": 0, "_EXACT_POINTS": 0} if rings else {"_ROW_SLICE_BYTES": 0, "_LAUNCH_POINTS": 512}
    for name, size in {"_SLICE_BYTES": 1024, **sizes}.items():
        monkeypatch.setattr(launches, name, size)
    monkeypatch.setattr(lowering, "_HOST_SLICE_BYTES", 1024)
    monkeypatch.setattr(lowering, "_LEAST_ROOM_BYTES", 4096)

    def launcher(graph, dtype, norm, target, *others):
        """A ring lags by at least the slices that run at once, which on a real GPU would be all."""
        return launches.Launcher(graph, dtype, norm, target._replace(multiprocessors=0, rings=rings), *others)

    monkeypatch.setattr(lowering, "Launcher", launcher)


def _largest(array):
    """The largest magnitude among the finite elements."""
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _store(result, out):
    if out is None:
        return result
    out[...] = result
    return out


class NumPyPlan:
    """Takes the place of a plan in a plain run. It takes and returns NumPy arrays, and uses no fused code.

    With `eps`, it adds errors of that relative size to each transform, as another order of operations would.
    """

    def __init__(self, plan, eps=0):
        self._plan, self._device = plan, plan.team.device
        self._eps, self._rng = eps, np.random.default_rng(plan.team.rank)
        self.input, self.output = self._layout(plan.input), self._layout(plan.output)
        self.input_dtype, self.output_dtype = plan.input_dtype, plan.output_dtype

    def _layout(self, layout):
        return types.SimpleNamespace(
            shape=layout.shape,
            global_shape=layout.global_shape,
            indices=lambda: tuple(map(self._device.to_host, layout.indices())),
        )

    def _transform(self, call, u):
        result = self._device.to_host(call(self._device.xp.asarray(np.array(u, order="C"))))
        if self._eps and result.size:
            typical = np.abs(np.nan_to_num(result, posinf=0, neginf=0)).mean(dtype=float)
            result += self._eps * (typical + abs(result)) * random_values(self._rng, result.shape, result.dtype)
        return result

    def forward(self, u, out=None):
        return _store(self._transform(self._plan.forward, u), out)

    def backward(self, u, out=None):
        return _store(self._transform(self._plan.backward, u), out)

    def convolve(self, u, factor, out=None):
        return self.backward(factor * self.forward(u), out)

    def wavenumbers(self, *dtype):
        return tuple(map(self._device.to_host, self._plan.wavenumbers(*dtype)))

    def weights(self, *dtype):
        return self._device.to_host(self._plan.weights(*dtype))


def _map_arrays(function, value):
    """`value` with `function` applied to each array in its tuples, lists and dictionaries."""
    if isinstance(value, dict):
        return {name: _map_arrays(function, item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(_map_arrays(function, item) for item in value)
    return function(value) if hasattr(value, "__dlpack__") and not isinstance(value, np.generic) else value


def _arrays_in(value):
    found = []
    _map_arrays(found.append, value)
    return found


def _gather(team, numbers):
    """Every rank's. MPI's own collectives spin, which is slow where ranks share cores."""
    mine = team.device.xp.asarray(np.array(numbers, float))
    everyones = team.device.xp.empty((team.size, *mine.shape))
    team.allgather(everyones, mine)
    return team.device.to_host(everyones)


def _as_tuple(results):
    if results is None:
        return ()
    return results if isinstance(results, tuple) else (results,)


class Checked:
    """A fused function that compares each of its calls with a plain run. Calls are collective, and fail on all ranks.

    `function` takes the plan, then the items of the list `closed`, then the call's arguments. The fused function
    closes over the first two. `precision` is the coarsest dtype in the function, by default the plan's. `size` is
    that of the values that rounding errors come from, if a result has none as large.

    The tolerance is measured: a second plain run has rounding errors added to its arguments and its transforms.
    """

    def __init__(self, plan, function, closed=(), precision=None, size=0):
        self.plan, self.function, self.closed, self.size = plan, function, list(closed), size
        self.eps = float(max(np.finfo(precision or plan.input_dtype).eps, np.finfo(plan.wire).eps))
        self.fused = plan.fuse(lambda *args, **kwargs: function(plan, *self.closed, *args, **kwargs))

    def __call__(self, *args, **kwargs):
        return self.check(lambda: self.fused(*args, **kwargs), *args, **kwargs)

    def check(self, run, /, *args, **kwargs):
        """`run()` must have the effect of a call with these arguments, and return its results."""
        team, operands = self.plan.team, ((*self.closed, *args), kwargs)
        arrays = _arrays_in(operands)
        before = {id(array): team.device.to_host(array) for array in arrays}
        results, expected, written = self._run_plainly(operands, before, 0)
        _, disturbed, also_written = self._run_plainly(operands, before, self.eps)

        returned = run()
        found = [team.device.to_host(array) for array in (*_as_tuple(returned), *arrays)]

        count = len(_as_tuple(results))
        names = [f"result {n}" for n in range(count)] + [f"array operand {n}" for n in range(len(arrays))]
        tolerances = self._tolerances(expected, disturbed, [True] * count + list(written | also_written))
        failure = None
        try:
            assert isinstance(returned, tuple) == isinstance(results, tuple), f"it returned a {type(returned)}"
            assert len(_as_tuple(returned)) == count, f"{count} results are expected"
            for n, result in enumerate(_as_tuple(returned)):
                assert isinstance(result, team.device.xp.ndarray), f"result {n} is a {type(result)}"
                assert not any(result is other for other in arrays), f"{n} is not new"
            for entry in zip(names, found, expected, tolerances, strict=True):
                _assert_close(*entry)
        except AssertionError as error:
            failure = f"on rank {team.rank}: {error}"
        failed = np.flatnonzero(_gather(team, [failure is not None]))
        assert not failed.size, failure or f"wrong on ranks {failed}"
        return returned

    def _run_plainly(self, operands, before, eps):
        """The results; those and the array operands as one list of arrays; and which operands have changed."""
        rng, start = np.random.default_rng(self.plan.team.rank), {key: array.copy() for key, array in before.items()}
        with numpy_2_dtypes(), np.errstate(all="ignore"):
            for array in start.values():
                if eps and array.dtype.kind in "fc":
                    array *= 1 + eps * rng.uniform(-1, 1, array.shape)
            copies = {key: array.copy() for key, array in start.items()}
            args, kwargs = _map_arrays(lambda array: copies[id(array)], operands)
            results = self.function(NumPyPlan(self.plan, eps), *args, **kwargs)
        keys = [id(array) for array in _arrays_in(operands)]
        written = np.array([copies[key].tobytes() != start[key].tobytes() for key in keys], bool)
        return results, [*map(np.asarray, _as_tuple(results)), *(copies[key] for key in keys)], written

    def _tolerances(self, expected, disturbed, computed):
        """One for each array, from all ranks' blocks. It is 0 for integers, and for operands that were only read."""
        points, rows = math.prod(self.plan.input.global_shape), []
        for exact, other, is_computed in zip(expected, disturbed, computed, strict=True):
            error = 0
            if exact.dtype.kind in "fc":
                floor = self.size * (1 if exact.ndim else math.sqrt(points))  # a sum's terms may cancel
                with np.errstate(all="ignore"):
                    error = _largest(np.asarray(exact - other)) + self.eps * max(_largest(exact), floor)
            rows.append((error, is_computed))
        return MARGIN * _gather(self.plan.team, rows).max(axis=0).prod(axis=1)


def _assert_close(name, found, expected, tolerance):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), (
        f"{name} is {found.dtype}{found.shape}, but {expected.dtype}{expected.shape} is expected"
    )
    if not tolerance:
        np.testing.assert_array_equal(found, expected, err_msg=name)
    elif not (np.isfinite(expected).all() and (abs(found - expected) <= tolerance).all()):
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, err_msg=name)


# Random functions. A statement is drawn from templates, and tried on small arrays, which tells its dtype, shape and
# aliases. Those arrays are the same on all ranks, and the length of their block axes tells which layout they are in.

GRID, MODES = 4, 3
MOST_FIELDS = 16

# All are smooth or at least continuous, so that rounding cannot flip a result. x and y are any values, r and q real
# ones, i and j integers, m and n booleans, and s a scalar. The first that a template names is a stand-in.
POINTWISE = [
    *["{x} + {y}", "{x} - {y}", "{x} * {y}", "{y} * {x}", "{s} * {x} + {y}", "{y} - {x} * {s}"] * 3,
    *["{s} - {x}", "{x} / {s}", "-{x}", "{x} ** 2", "{x} / (2 + abs({y}))", "1 / (1 + abs({x}))", "abs({x})"],
    *["np.add({y}, {x})", "np.multiply({x}, {s})", "np.square({x})", "np.conj({x}) * {y}", "({x} * 1j).conj()"],
    *["{x}.real", "{x}.imag", "np.real({x}) - np.imag({y})", "{r} + 1j * {q}", "{x}.copy()"],
    *["np.sin({r})", "np.cos({r}) * {y}", "np.tanh({r})", "np.arctan({r})", "np.arcsinh({r})", "np.hypot({r}, {q})"],
    *["np.exp(-abs({x}))", "np.exp(1j * {r})", "np.expm1(np.sin({r}))", "np.cosh(np.cos({r}))", "np.log1p(abs({x}))"],
    *["np.sqrt(1 + abs({x}))", "np.log(2 + abs({x}))", "(1 + abs({x})) ** -1.5", "np.arctan2({r}, 1 + abs({y}))"],
    *["np.sqrt(1 + abs({x}) + 1j * {q})", "np.maximum({r}, {q})", "np.minimum({r}, 0.25)", "np.fmax({r}, {q})"],
    *["np.clip({r}, -0.5, 0.75)", "np.clip({r}, None, {q})", "np.where({r} > {q}, {r}, {q})"],
    *["np.where({m}, {x}, {y})", "np.where({m}, {s}, {x})", "np.where({m}, {x}, 0)", "{x} * {m}", "{x} * {i}"],
    *["{m} & {n}", "{m} | ~{n}", "np.logical_xor({m}, {n})", "{i} >= {j}", "{i} != 1", "{m} + {i}"],
    *["{i} % 3", "{i} // 2 - {j}", "{i} / 2", "{i} & {j}", "np.sign({i}) * {x}"],
    *["{x}.astype('{complex}')", "{r}.astype('{real}')", "{m}.astype('int32')", "{i}.astype(bool)"],
    *["np.zeros_like({x})", "np.ones_like({x}) + {y}", "np.full_like({x}, 2)", "np.zeros_like({x}, dtype='{real}')"],
]
KINDS_OF = {"x": "ifc", "y": "bifc", "r": "f", "q": "if", "i": "i", "j": "i", "m": "b", "n": "b"}

# Both x and y have all block axes, if only of length 1.
JOINS = [
    "np.stack([{x}, {y}])",
    "np.stack([{x}, 2 * {x}, -{x}], axis={new_axis})",
    "np.stack(np.broadcast_arrays({x}, {y}, {x} * {y}))",
    "np.stack(np.broadcast_arrays({y}, {x}), axis={new_axis})",
    "{x}[None]",
]
# x also has a leading axis.
ALONG_LEADING_AXES = [
    *["{x}[{index}]"] * 3,
    *["{x}[::-1]", "{x}[1:]", "{x}[::2]", "{x}[:, None]", "{x}[{index}, ...]", "{x}[[-1, 0]]", "{x} / len({x})"],
    *["{x}.sum(axis={axis})", "np.sum({x} * {y}, axis=0)", "{x}.sum(axis={axis}, keepdims=True)"],
    *["np.concatenate([{x}, {y}])", "np.concatenate([{x}, {x} * {x}], axis={axis})", "sum({x})"],
]


class _Unfit(Exception):
    """The statement that was drawn cannot be used here."""


class _SmallPlan:
    """Has the shapes, dtypes and refusals of a plan with tiny blocks. Its transforms return noise."""

    def __init__(self, plan, gains):
        self._ndim, self._axes, self._gains = len(plan.input.shape), plan.axes, gains
        self._rng = np.random.default_rng(0)
        self.dtypes = {GRID: plan.input_dtype, MODES: plan.output_dtype}
        self.input = types.SimpleNamespace(indices=lambda: np.indices((GRID,) * self._ndim, sparse=True))
        self.output = types.SimpleNamespace(indices=lambda: np.indices((MODES,) * self._ndim, sparse=True))

    def _transform(self, u, out, source, target):
        if u.dtype != self.dtypes[source] or u.shape[-self._ndim :] != (source,) * self._ndim:
            raise _Unfit
        result = random_values(self._rng, u.shape[: -self._ndim] + (target,) * self._ndim, self.dtypes[target])
        if out is not None and ((out.shape, out.dtype) != (result.shape, result.dtype) or np.may_share_memory(u, out)):
            raise _Unfit
        return _store(result * self._gains[source], out)

    def forward(self, u, out=None):
        return self._transform(u, out, GRID, MODES)

    def backward(self, u, out=None):
        return self._transform(u, out, MODES, GRID)

    def convolve(self, u, factor, out=None):
        if out is not None and out is not u and np.may_share_memory(u, out):
            raise _Unfit
        return self.backward(factor * self.forward(u), out)

    def wavenumbers(self, dtype="int64"):
        return tuple(self.output.indices()[axis].astype(dtype) for axis in self._axes)

    def weights(self, dtype=None):
        return np.ones_like(sum(self.wavenumbers()), dtype or np.finfo(self.dtypes[GRID]).dtype)


def _gains(plan):
    """About how much larger the result of a transform is than its source, by the source's layout."""
    lengths = [plan.shape[axis] for axis in plan.axes]
    root = math.sqrt(math.prod(n if kind == "fft" else 2 * n for n, kind in zip(lengths, plan.kinds, strict=True)))
    gain = {"backward": root, "ortho": 1.0, "forward": 1 / root}[plan.norm]
    return {GRID: gain, MODES: 1 / gain}


class RandomFunction:
    """A function for `Checked`, which depends only on the seed and on the plan's arguments. `source` is its text."""

    def __init__(self, plan, seed):
        self._plan, self._seed, self._ndim = plan, seed, len(plan.input.shape)
        self._random, self._gains = random.Random(seed), _gains(plan)
        self._small = _SmallPlan(plan, self._gains)
        own = np.finfo(plan.input_dtype).dtype.name
        self._reals = [own] if self._chance(0.6) else [own, "float32", "float64"]
        self.precision = min(self._reals)
        self._lead = self._pick([(), (), (3,), (3,), (2,), (2, 3), (3, 1), (13,)])
        self._is_batch = bool(self._lead) and self._chance(0.3)  # the function never indexes the leading axes

        self._scope = {"np": np, "plan": self._small}
        self._arrays, self._closed, self._scalars = {}, [], {}  # the parameters
        self._values, self._unused, self._expressions, self._lines = [], [], [], []
        with numpy_2_dtypes(), warnings.catch_warnings():
            warnings.simplefilter("error")
            self._declare_parameters()
            self._write_body()

        names = [*self._closed, *(name for name in self._arrays if name not in self._closed), *self._scalars]
        notes = [f"# {name}: {self._describe(name)}" for name in names]
        self.source = "\n    ".join([f"def function(plan, {', '.join(names)}):", *notes, *self._lines]) + "\n"
        filename, scope = f"random_function_{seed}.py", {"np": np}
        linecache.cache[filename] = len(self.source), None, self.source.splitlines(keepends=True), filename
        exec(compile(self.source, filename, "exec"), scope)
        self.function = scope["function"]

    def operands(self, number):
        """The arrays to close over and the arguments, with other values for each `number` and the same strides."""
        plan, closed, arguments = self._plan, [], []
        rng, strides = np.random.default_rng([self._seed, plan.team.rank, number]), np.random.default_rng(self._seed)
        for name, (shape, dtype, is_strided) in self._arrays.items():
            lengths = list(shape)
            for axis in range(-min(self._ndim, len(shape)), 0):
                lengths[axis] = {GRID: plan.input.shape[axis], MODES: plan.output.shape[axis], 1: 1}[shape[axis]]
            array = plan.team.device.xp.asarray(random_values(rng, lengths, dtype))
            array = scatter_strides(array, strides) if is_strided else array
            (closed if name in self._closed else arguments).append(array)
        return closed, arguments + [_scalar(kind, rng) for kind in self._scalars.values()]

    def _describe(self, name):
        if name in self._scalars:
            return repr(self._scalars[name])
        shape, dtype, is_strided = self._arrays[name]
        block = [{GRID: "input", MODES: "output", 1: "1"}[n] for n in shape[-self._ndim :]]
        lengths = ", ".join([*map(str, shape[: -self._ndim]), *block])
        return f"{dtype}[{lengths}]" + ", strided" * is_strided + ", closed over" * (name in self._closed)

    def _chance(self, probability):
        return self._random.random() < probability

    def _pick(self, choices):
        if not choices:
            raise _Unfit
        return self._random.choice(choices)

    def _dtype(self, kind):
        real = self._pick(self._reals)
        return {"b": "bool", "i": self._pick(["int32", "int64"]), "f": real, "c": np.result_type(real, "c8").name}[kind]

    def _declare_parameters(self):
        rng = np.random.default_rng(self._seed)

        def declare(name, shape, dtype):
            self._arrays[name] = shape, dtype, bool(shape) and self._chance(0.3)
            self._scope[name] = random_values(rng, shape, dtype)
            (self._closed if name.startswith("c") else self._values).append(name)

        for n, space in enumerate([GRID, MODES, *self._random.choices([GRID, MODES], k=self._pick([0, 1, 2]))]):
            lead = self._lead if n < 2 or self._chance(0.5) else self._lead[1:]
            declare(f"u{n}", lead + (space,) * self._ndim, self._small.dtypes[space].name)
        for n in range(self._random.randint(1, 5)):
            space = self._pick([GRID, MODES])
            block = tuple(space if self._chance(0.6) else 1 for _ in range(self._ndim))
            shape = self._pick([block, block, self._lead + block, block[self._random.randrange(self._ndim) :], ()])
            declare(f"{self._pick('ac')}{n}", shape, self._dtype(self._pick("bifffc")))
        for n in range(3):
            kinds = [float, float, int, complex, np.dtype(self._dtype("f")).type, np.dtype(self._dtype("c")).type]
            self._scalars[f"s{n}"] = self._pick(kinds)
            self._scope[f"s{n}"] = _scalar(self._scalars[f"s{n}"], rng)

    def _write_body(self):
        for _ in range(2):  # before any update, so that the comparison is of exact values
            self._attempt(lambda: self._define(f"{self._value('f')} {self._pick(['<', '>='])} 0.125"))
        steps = [self._transform] * self._random.randint(0, 6) + [self._pointwise] * self._random.randint(4, 12)
        steps += [self._update] * self._random.randint(0, 5) + [self._coordinates] * self._random.randint(0, 3)
        steps += [self._repeat] * self._random.randint(0, 2)
        if not self._is_batch:
            steps += [self._rearrange] * self._random.randint(1, 5)
        self._random.shuffle(steps)
        for step in steps:
            self._attempt(step)
        for _ in range(len(self._unused) - 3):
            self._attempt(self._merge)
        results = [name for name in self._unused if self._chance(0.85)][-4:]
        results += [self._reduction() for _ in range(self._pick([0, 1, 1, 3]))] or [self._values[-1]]
        self._lines.append(f"return {', '.join(results)}")

    def _attempt(self, step):
        """Draws until NumPy accepts what was drawn."""
        for _ in range(20):
            with contextlib.suppress(_Unfit):
                return step()

    def _evaluate(self, expression):
        try:
            return eval(expression, self._scope)
        except (TypeError, ValueError, IndexError, Warning):
            raise _Unfit from None

    def _emit(self, statement):
        try:
            exec(statement, self._scope)
        except (TypeError, ValueError, IndexError, Warning):
            raise _Unfit from None
        self._lines.append(statement)
        read = compile(statement, "", "exec").co_names
        self._unused = [name for name in self._unused if name not in read]

    def _define(self, expression, count=None):
        """Gives the expression a name, or unpacks it into `count` names. A large value is scaled down."""
        value = self._evaluate(expression)
        if not isinstance(value, np.ndarray | np.generic):
            raise _Unfit
        lead, block = value.shape[: -self._ndim], set(value.shape[-self._ndim :])
        if len(lead) > 2 or not 0 < math.prod(lead) <= MOST_FIELDS or {GRID, MODES} <= block:
            raise _Unfit
        if value.dtype.kind != "b" and value.dtype.itemsize < 4:
            raise _Unfit
        if value.dtype.kind in "fc" and _largest(value) > 4:
            expression = f"({expression}) * {1 / _largest(value):.2g}"
        names = [f"v{len(self._values) + n}" for n in range(count or 1)]
        self._emit(f"{', '.join(names)} = {expression}")
        self._values += names
        self._unused += names
        if not count and "out=" not in expression:
            self._expressions.append(expression)
        return names[0]

    def _value(self, kinds="ifc", fits=lambda value: True, closed=False):
        """The name of a value. Those that nothing has used yet come first, so that most work reaches a result."""
        names = self._values + self._closed * (2 if closed else 0)
        names = [name for name in names if self._scope[name].dtype.kind in kinds and fits(self._scope[name])]
        unused = [name for name in names if name in self._unused]
        return self._pick(unused if unused and self._chance(0.6) else names)

    def _fills(self, space):
        return lambda value: value.shape[-self._ndim :] == (space,) * self._ndim

    def _pointwise(self):
        template = self._pick(POINTWISE)
        names = {}
        for letter, kinds in KINDS_OF.items():
            if f"{{{letter}}}" in template:
                # Work on closed-over arrays alone would not be the fused function's.
                is_operand = letter in "yqj" and f"({{{letter}}})" not in template and f"j * {{{letter}" not in template
                names[letter] = self._value(kinds, closed=is_operand)
        scalar = self._pick(list(self._scalars))
        has_complex = "1j" in template or ("{s}" in template and self._scalars[scalar] is complex)
        if has_complex and any(self._scope[name].ndim == 0 for name in names.values()):
            raise _Unfit  # `1j * np.float64(1)` is Python's complex, which has no dtype
        self._define(template.format(s=scalar, real=self._dtype("f"), complex=self._dtype("c"), **names))

    def _repeat(self):
        """The same text again, whose operands may have been updated since."""
        self._define(self._pick([text for text in self._expressions if "0.125" not in text and "plan." not in text]))

    def _merge(self):
        if len(self._unused) < 2:
            raise _Unfit
        self._define("{} + 0.5 * {}".format(*self._random.sample(self._unused, 2)))

    def _coordinates(self):
        k, axis = self._random.randrange(len(self._plan.axes)), self._random.randrange(self._ndim)
        layout, real = self._pick(["input", "output"]), self._dtype("f")
        choices = [
            f"plan.wavenumbers('{real}')[{k}] / 8",
            f"plan.wavenumbers()[{k}] % 3",
            f"sum(k * k for k in plan.wavenumbers('int32')) < {self._random.randint(2, 20)}",
            "plan.weights() * (sum(plan.wavenumbers()) < 5)",  # alone, their shape depends on the kinds
            f"plan.weights('{real}') / (1 + abs(sum(plan.wavenumbers('{real}'))))",
            f"sum(plan.{layout}.indices()) % 4 - 1",
            f"np.cos(plan.{layout}.indices()[{axis}])",
        ]
        self._define(self._pick(choices))

    def _rearrange(self):
        has_lead = self._chance(0.7)
        x = self._value(fits=lambda value: value.ndim >= self._ndim + has_lead)
        y = self._value(fits=lambda value: value.ndim >= self._ndim)
        shape = self._scope[x].shape
        lead = shape[: -self._ndim]
        if not has_lead:
            return self._define(self._pick(JOINS).format(x=x, y=y, new_axis=self._random.randint(0, len(lead))))
        axis = self._random.randrange(len(lead))
        if lead[axis] == 3 and self._chance(0.3):
            y = self._value(fits=lambda value: value.shape[: -self._ndim] == lead)
            return self._define(f"np.cross({x}, {y if y != x else f'{x} * {x}'}, axis={axis})")
        if lead[0] in (2, 3) and self._chance(0.2):
            return self._define(x, count=lead[0])
        index = ":, " * axis + str(self._random.randrange(-lead[axis], lead[axis]))
        axis = self._pick([axis, axis - len(shape)])
        return self._define(self._pick(ALONG_LEADING_AXES).format(x=x, y=y, index=index, axis=axis))

    def _update(self):
        name = self._value("bifc", lambda value: isinstance(value, np.ndarray) and value.flags.writeable)
        if self._chance(0.4):
            name = self._pick([name for name in self._arrays if name not in self._closed])
        array, targets = self._scope[name], [name] * 3
        if array.dtype.kind == "c":
            targets += [f"{name}.real", f"{name}.imag"]
        if array.ndim > self._ndim and not self._is_batch:
            targets += [f"{name}[{self._random.randrange(len(array))}]", f"{name}[::-1]", f"{name}[-1:]"]
        target = self._pick(targets)
        if target != name and self._chance(0.4):
            target = self._define(target)  # a view with a name of its own
        view = self._evaluate(target)

        def fits(value):
            if value is view or value.ndim > view.ndim or not np.can_cast(value.dtype, view.dtype, "same_kind"):
                return False
            return all(n in (1, m) for n, m in zip(value.shape[::-1], view.shape[::-1], strict=False))

        whole = f"{target}[...]" if target.isidentifier() else target
        source, scalar = self._value("bifc", fits, closed=True), self._pick(list(self._scalars))
        other = self._scope[source]
        choices = [f"{whole} = {source}", f"{target} += {source}", f"{target} -= {source}", f"{target} *= {source}"]
        choices += [f"np.add({target}, {source}, out={target})"]
        if view.dtype.kind in "fc":
            choices += [f"{target} *= {scalar}", f"{target} /= 2", f"{whole} = 0.5 * {target} + {source}"]
            choices += [f"{whole} = 0.75"]
        is_twin = isinstance(other, np.ndarray) and (other.shape, other.dtype) == (view.shape, view.dtype)
        if is_twin and source not in self._closed and other.flags.writeable:
            choices += [f"{whole}, {source}[...] = {source}, {target}{copy}" for copy in ("", ".copy()", ".copy()")]
        if self._chance(0.3):
            self._define(f"{target}.copy()")  # the old value, for later
        self._emit(self._pick(choices))

    def _source(self, space):
        """An expression with the shape and dtype that a transform from that layout needs."""
        dtype, expression = self._small.dtypes[space], self._value(fits=self._fills(space))
        if self._chance(0.4):
            expression = f"({expression} {self._pick('+*')} {self._value('bifc', closed=True)})"
        if dtype.kind == "f" and self._evaluate(expression).dtype.kind == "c":
            expression += self._pick([".real", ".imag"])
        return expression if self._evaluate(expression).dtype == dtype else f"{expression}.astype('{dtype}')"

    def _factor(self):
        dtype = self._small.dtypes[MODES]
        if self._chance(0.15):
            return "0.5"
        factor = self._value("bif" + dtype.kind, lambda value: GRID not in value.shape[-self._ndim :], closed=True)
        if not np.can_cast(self._scope[factor].dtype, dtype):
            factor += f".astype('{dtype}')"
        if self._evaluate(factor).ndim >= self._ndim and not self._is_batch and self._chance(0.3):
            factor = f"np.stack([{factor}, {factor} * {factor}])"
        return factor

    def _transform(self):
        method = self._pick(["forward", "forward", "backward", "backward", "convolve"])
        space = MODES if method == "backward" else GRID
        arguments = [self._source(space), self._factor()] if method == "convolve" else [self._source(space)]
        gain = 1 if method == "convolve" else self._gains[space]
        scale = f"{1 / gain:.3g}"
        call = f"plan.{method}({', '.join(arguments)}"
        if self._chance(0.75):
            return self._define(f"{call})" if gain == 1 else f"{call}) * {scale}")
        result = self._evaluate(f"{call})")
        out = self._value(
            fits=lambda value: (value.shape, value.dtype) == (result.shape, result.dtype) and value.flags.writeable
        )
        self._emit(f"{call}, out={out})")
        if gain != 1:
            self._emit(f"{out} *= {scale}")
        if out not in self._arrays:
            self._unused.append(out)

    def _reduction(self):
        name = self._value("bifc", lambda value: self._fills(GRID)(value) or self._fills(MODES)(value))
        real = name if self._scope[name].dtype.kind in "if" else f"abs({name} * 1)"
        choices = [f"{name}.sum()", f"np.sum({real} ** 2)", f"{real}.sum(initial=2)", f"{real}.max(initial=0)"]
        return self._pick([*choices, f"{real}.min(initial=9)", f"np.max({real}, initial=-9)"])


def _scalar(kind, rng):
    """A value of that type, which is safe to divide by."""
    if kind is int:
        return int(rng.choice([-2, -1, 1, 2]))
    value = rng.uniform(0.5, 1.5) * rng.choice([-1, 1])
    return kind(value * np.exp(1j * rng.random()) if np.dtype(kind).kind == "c" else value)
