"""What a fused function gets in place of an array. It has a shape and a dtype, and tells its trace what is done."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from shmem.fft._fused.refusals import refusal
from shmem.fft._fused.tape import Shape

if TYPE_CHECKING:
    from shmem.fft._fused.trace import Trace

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""NumPy's functions by name, as `functions` fills them in. Each takes the trace first."""

_METHODS = {"astype", "clip", "conj", "conjugate", "copy", "fill", "round"}
_METHODS |= {"reshape", "squeeze", "swapaxes", "transpose", "all", "any", "max", "mean", "min", "prod", "sum"}
_FOLDS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}


@functools.cache
def _function(function: Any) -> Callable[..., Any]:
    name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
    if name not in FUNCTIONS:
        raise refusal(f"use np.{name}")
    return FUNCTIONS[name]


class StandIn:
    __slots__ = ("dtype", "number", "owner", "shape", "trace")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, trace: Trace, number: int, shape: Shape, dtype: np.dtype[Any], owner: int | str | None) -> None:
        self.trace, self.number, self.shape, self.dtype = trace, number, shape, dtype
        self.owner = owner
        """The number of the argument that it is a view of, or what it is if it cannot be assigned to."""

    def __repr__(self) -> str:
        return f"<stand-in for an array of shape {self.shape} and dtype {self.dtype}>"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def real(self) -> StandIn:
        return self.trace.part(self, "real")

    @real.setter
    def real(self, value: object) -> None:
        self.real[...] = value

    @property
    def imag(self) -> StandIn:
        return self.trace.part(self, "imag")

    @imag.setter
    def imag(self, value: object) -> None:
        self.imag[...] = value

    def __len__(self) -> int:
        if not self.shape:
            raise refusal("take the len() of an array with no axes")
        return self.shape[0]

    def __iter__(self) -> Iterator[StandIn]:
        self.trace.index(self, slice(0) if self.shape[:1] == (0,) else 0, "iterate along")
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: object) -> Any:
        return self.trace.index(self, index)

    def __setitem__(self, index: object, value: object) -> None:
        self.trace.assign(self, index, value)

    def __getattr__(self, name: str) -> Any:
        if name == "get" or (not name.startswith("_") and hasattr(np.ndarray, name)):
            raise refusal(f"use an array's .{name}")
        raise AttributeError(f"a stand-in for an array has no attribute {name!r}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method == "reduce" and ufunc.__name__ in _FOLDS:
            return FUNCTIONS[_FOLDS[ufunc.__name__]](self.trace, *operands, **{"axis": 0} | options)
        if method != "__call__":
            raise refusal(f"use np.{ufunc.__name__}.{method}")
        if ufunc.nout > 1 and ufunc.__name__ in FUNCTIONS and not options:
            return FUNCTIONS[ufunc.__name__](self.trace, *operands)
        return self.trace.call_ufunc(ufunc, operands, **options) if options else self.trace.apply(ufunc, *operands)

    def __array_function__(self, function: Any, _: object, arguments: Any, options: Any) -> Any:
        return _function(function)(self.trace, *arguments, **options)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *arguments: Any, **options: Any) -> Any:
        """CuPy's ufuncs come here, and with them the operators of its arrays."""
        ufunc = getattr(np, kernel.name.removeprefix("cupy_"), None)
        if not isinstance(ufunc, np.ufunc):
            raise refusal(f"call the kernel {kernel.name}. Spell functions with np.")
        return ufunc(*arguments, **options)


def _add_operators() -> None:
    def add(name: str, method: Callable[..., Any]) -> None:
        setattr(StandIn, f"__{name}__", method)

    def binary(name: str, ufunc: np.ufunc) -> None:
        add(name, lambda self, other: self.trace.apply_to_two(ufunc, self, other))
        add(f"r{name}", lambda self, other: self.trace.apply(ufunc, other, self))
        add(f"i{name}", lambda self, other: self.trace.store(self, self.trace.apply_to_two(ufunc, self, other)))

    def plain(name: str, ufunc: np.ufunc) -> None:
        add(name, lambda self, *other: self.trace.apply(ufunc, self, *other))

    def forwarded(name: str) -> None:
        setattr(StandIn, name, lambda self, *others, **options: FUNCTIONS[name](self.trace, self, *others, **options))

    def refused(name: str, action: str) -> None:
        def method(*_: object, **__: object) -> None:
            raise refusal(action)

        add(name, method)

    arithmetic = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide"}
    arithmetic |= {"mod": "remainder", "pow": "power", "lshift": "left_shift", "rshift": "right_shift"}
    for name, ufunc in (arithmetic | {name: f"bitwise_{name}" for name in ("and", "or", "xor")}).items():
        binary(name, getattr(np, ufunc))
    others = {"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert", "eq": "equal"}
    others |= {"ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
    for name, ufunc in others.items():
        plain(name, getattr(np, ufunc))
    for name in _METHODS:
        forwarded(name)
    add("divmod", lambda self, other: np.divmod(self, other))
    add("rdivmod", lambda self, other: np.divmod(other, self))
    add("copy", lambda self: self.copy())
    add("deepcopy", lambda self, _: self.copy())
    for name in "bool", "int", "float", "complex", "index", "round":
        refused(name, f"take {name}() of an array, whose values are not known while it runs")
    for name in "matmul", "rmatmul", "imatmul":
        refused(name, "use matmul, the operator @")
    conversion = "turn a stand-in into a real array, as np.asarray or an assignment to a closed-over array would"
    for name in "array", "dlpack", "dlpack_device":
        refused(name, f"{conversion}. Join stand-ins with np.stack")


_add_operators()
