"""CuPy's array. Each operation is NumPy's, queued on the current stream."""

import operator
import types

import numpy as np
from standin import IS_HIP, device, memory

from cupy import cuda


def _checked(dtype):
    dtype = np.dtype(dtype)
    if dtype.char not in "?bhilqBHILQefdFD" or not dtype.isnative:
        raise ValueError(f"Unsupported dtype {dtype}")
    return dtype


def _address(array):
    return array.__array_interface__["data"][0]


def _each(value, convert):
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(_each(item, convert) for item in value)
    if isinstance(value, dict):
        return {name: _each(item, convert) for name, item in value.items()}
    return convert(value)


def _raw(value):
    if isinstance(value, np.ndarray) and value.ndim:
        raise TypeError(f"Unsupported type {type(value)}")
    return value.raw if isinstance(value, ndarray) else value


def _dummy(value):
    return np.zeros_like(value.raw) if isinstance(value, ndarray) else value


def _is_foreign(value):
    """CuPy leaves an operation to an operand that overrides NumPy's ufuncs, and that it does not know."""
    return hasattr(type(value), "__array_ufunc__") and not isinstance(value, ndarray | np.ndarray)


def _like(sample):
    """A new array, with the order in memory that NumPy chose."""
    sample = np.asarray(sample)
    order = "F" if sample.flags.f_contiguous and not sample.flags.c_contiguous else "C"
    return ndarray(sample.shape, sample.dtype, order=order)


def upload(values, order="K"):
    """The values are read now, and arrive in stream order."""
    values = np.array(values, order=order)
    result = _like(values)
    raw = result.raw
    cuda.current().add(lambda: np.copyto(raw, values))
    return result


def queued(function):
    """The function as a kernel. A trial on zeros tells the shapes and dtypes of its results."""

    def launch(*arguments, **options):
        if any(map(_is_foreign, arguments)):
            return NotImplemented
        raw_arguments, raw_options = _each((arguments, options), _raw)
        with np.errstate(all="ignore"):
            sample = function(*_each(arguments, _dummy), **_each(options, _dummy))
        out = options.get("out")
        if out is None and isinstance(function, np.ufunc) and len(arguments) > function.nin:
            out = arguments[function.nin]
        if sample is None or out is not None:
            cuda.current().add(lambda: function(*raw_arguments, **raw_options))
            return out
        several = isinstance(sample, tuple | list)
        results = _each(sample, _like)
        targets = _each(results if several else [results], _raw)

        def run():
            found = function(*raw_arguments, **raw_options)
            for target, values in zip(targets, found if several else [found], strict=True):
                target[...] = values

        cuda.current().add(run)
        return results

    return launch


def synchronous(function):
    """For a function whose result has a shape that depends on the data, so that the host waits for the stream."""

    def call(*arguments, **options):
        cuda.current().synchronize()
        return _each(function(*_each(arguments, _raw), **_each(options, _raw)), upload)

    return call


def viewing(function):
    """For a function that returns a view of its first argument where it can, and else a copy."""

    def call(array, *arguments, **options):
        if not isinstance(array, ndarray):
            raise TypeError(f"Unsupported type {type(array)}")
        raw = function(array.raw, *arguments, **options)
        if raw is array.raw:
            return array
        if raw.size and not np.may_share_memory(raw, array.raw):
            return queued(function)(array, *arguments, **options)
        return array.on(raw)

    return call


class ndarray:
    __module__ = "cupy"
    __array_priority__ = 100
    __hash__ = None
    device = cuda.Device()

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        shape, dtype = tuple(shape) if np.iterable(shape) else (shape,), _checked(dtype)
        if min(shape, default=0) < 0:
            raise ValueError("Negative dimensions are not allowed")
        self.data = memptr or cuda.alloc(int(np.prod(shape)) * dtype.itemsize)
        backwards = strides is None and order in "Ff"
        self.raw = memory.view(self.data.ptr, shape[::-1] if backwards else shape, dtype, strides)
        """The elements as a NumPy array, for queued work. CuPy has no such name."""
        self.raw, self.base = self.raw.T if backwards else self.raw, None

    def on(self, raw, kind=None):
        """Another array on this one's memory."""
        twin = object.__new__(kind or type(self))
        twin.data = self.data + (_address(raw) - _address(self.raw) if raw.size else 0)
        twin.raw = memory.view(twin.data.ptr, raw.shape, raw.dtype, raw.strides)
        twin.base = self if self.base is None else self.base
        return twin

    def view(self, dtype=None, type=None):
        """CuPy's views may have any dtype."""
        return self.on(self.raw.view(self.dtype if dtype is None else dtype), type)

    def reshape(self, *shape, **options):
        """Like CuPy's, it calls `copy` where no view will do."""
        is_view = not self.size or np.may_share_memory(np.ndarray.reshape(self.raw, *shape, **options), self.raw)
        return viewing(np.ndarray.reshape)(self if is_view or options else self.copy(), *shape, **options)

    @property
    def flags(self):
        names = ("c_contiguous", "f_contiguous")
        return types.SimpleNamespace(owndata=self.base is None, **{n: getattr(self.raw.flags, n) for n in names})

    def get(self, stream=None, order="C", out=None):
        (stream or cuda.get_current_stream()).synchronize()
        if out is None:
            return np.array(self.raw, order=order)
        out[...] = self.raw
        return out

    def set(self, values, stream=None):
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            raise ValueError("Shape or dtype mismatch")
        with stream or cuda.get_current_stream():
            self[...] = upload(values)

    def astype(self, dtype, order="K", copy=True):
        return self if not copy and self.dtype == dtype else queued(np.ndarray.astype)(self, dtype, order)

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *arguments, **options):
        if "out" in options:
            (options["out"],) = options["out"]
        return queued(ufunc if method == "__call__" else getattr(ufunc, method))(*arguments, **options)

    def __array_function__(self, function, kinds, arguments, options):
        import cupy

        ours = getattr(cupy.fft if "fft" in function.__module__ else cupy, function.__name__, None)
        is_known = all(issubclass(kind, ndarray | np.ndarray) for kind in kinds)
        return ours(*arguments, **options) if ours and is_known else NotImplemented

    def __len__(self):
        return len(self.raw)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key):
        key = _index(key)
        arrays = [part for part in key if isinstance(part, ndarray)]
        if not arrays:
            return self.on(self.raw[key if any(part is ... for part in key) else (*key, ...)])
        return (synchronous if any(a.dtype == bool for a in arrays) else queued)(operator.getitem)(self, key)

    def __setitem__(self, key, value):
        if isinstance(value, np.ndarray) and value.ndim:
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        if _is_foreign(value):
            raise TypeError(f"Unsupported type {type(value)}")
        key = _index(key)
        masked = any(isinstance(part, ndarray) and part.dtype == bool for part in key)
        if masked and isinstance(value, ndarray):
            cuda.current().synchronize()
            self.raw[_each(key, _raw)] = value.raw
        else:
            queued(operator.setitem)(self, key, value)

    def __dlpack_device__(self):
        return 10 if IS_HIP else 2, 0

    def __dlpack__(self, *, stream=None, **options):
        if stream != -1 and (consumer := device.stream_at(0 if stream in (None, 1) else stream)) != cuda.current():
            consumer.add(after=[cuda.current().add()])
        return memory.view(self.data.ptr, self.shape, self.dtype, self.strides, self).__dlpack__()


def _index(key):
    parts = key if isinstance(key, tuple) else (key,)
    return tuple(upload(part) if isinstance(part, list | np.ndarray) else part for part in parts)


def from_dlpack(producer):
    capsule = producer.__dlpack__(stream=cuda.get_current_stream().ptr or 1)
    offer = types.SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: (1, 0))
    raw = np.from_dlpack(type("Offer", (), {name: staticmethod(value) for name, value in vars(offer).items()})())
    mem = cuda.UnownedMemory(_address(raw), raw.nbytes, raw)
    return ndarray(raw.shape, raw.dtype, cuda.MemoryPointer(mem, 0), raw.strides)


def _add_members():
    def in_place(function):
        def method(self, other):
            if _is_foreign(other):
                return function(self.raw, other)
            queued(lambda a, b: function(a, b) is None or None)(self, other)
            return self

        return method

    def on_host(name):
        return lambda self, *arguments: getattr(self.get(), name)(*arguments)

    def part(name):
        return property(viewing(operator.attrgetter(name)), lambda self, v: getattr(self, name).__setitem__(..., v))

    members = {name: part(name) for name in ("T", "real", "imag")}
    for name in ("shape", "dtype", "strides", "ndim", "size", "nbytes", "itemsize"):
        members[name] = property(operator.attrgetter(f"raw.{name}"))
    for name in ("ravel", "transpose", "swapaxes", "squeeze"):
        members[name] = viewing(getattr(np.ndarray, name))
    for name in [
        "all",
        "any",
        "argmax",
        "argmin",
        "argsort",
        "clip",
        "conj",
        "copy",
        "cumsum",
        "dot",
        "fill",
        "flatten",
        "max",
        "mean",
        "min",
        "prod",
        "round",
        "sum",
        "take",
    ]:
        members[name] = queued(getattr(np.ndarray, name))
    for name in ("nonzero", "repeat"):
        members[name] = synchronous(getattr(np.ndarray, name))
    for name in [
        "item",
        "tolist",
        "tobytes",
        "__bool__",
        "__int__",
        "__float__",
        "__complex__",
        "__repr__",
        "__str__",
        "__format__",
    ]:
        members[name] = on_host(name)
    for name in ["eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "matmul"]:
        members[f"__{name}__"] = queued(getattr(operator, f"__{name}__"))
    for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"]:
        function = getattr(operator, f"__{name}__")
        members[f"__{name}__"] = queued(function)
        members[f"__r{name}__"] = queued(lambda a, b, function=function: function(b, a))
        members[f"__i{name}__"] = in_place(getattr(operator, f"__i{name}__"))
    for name, member in members.items():
        setattr(ndarray, name, member)


_add_members()
