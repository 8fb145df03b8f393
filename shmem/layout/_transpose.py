"""The transpose between two layouts of one array."""

from __future__ import annotations

import math
from typing import Any

from shmem._device.arrays import Array, as_dtype, c_strides, check_apart, dtype_label, is_same_type
from shmem._device.handles import Handle
from shmem._engine import entry
from shmem._engine.entry import Call
from shmem._engine.program import Program
from shmem._protocol.signature import Op, Signature, dtype_code, dtype_name, fingerprint
from shmem._protocol.verdict import same_everywhere
from shmem._waiting.progress import Steps
from shmem.errors import ClosedError
from shmem.layout._layout import Layout
from shmem.layout._redistribution import Redistribution
from shmem.team import _state_of

_TRANSPOSE = int(Op.TRANSPOSE)  # a plain integer reaches native code faster


class Transpose(Handle):
    """Moves an array from one layout to another. Making one and calling it are collective.

    With a symmetric destination, such as `target.empty(dtype)`, the direct route moves each element once, straight
    to its place. A transpose has no workspace of its own, and is a context manager.

    Parameters
    ----------
    source, target : Layout
        Any two layouts of one shape on one team.
    dtype : dtype
        Of the arrays that it will move.

    Attributes
    ----------
    source, target : Layout
    dtype : numpy.dtype

    Raises
    ------
    TypeError, ValueError
        If the layouts differ in team or shape, or the dtype holds Python objects.
    MismatchError
        If the ranks pass different arguments, or another rank passes a bad one.

    Examples
    --------
    >>> rows, columns = shmem.Layout(world, (2, 3), (0, 1)), shmem.Layout(world, (2, 3), (1, 0))
    >>> a = rows.scatter(np.arange(6).reshape(2, 3))
    >>> b = columns.empty(a.dtype)
    >>> with shmem.Transpose(rows, columns, a.dtype) as transpose:
    ...     transpose(b, a)
    >>> columns.gather(b).tolist()
    [[0, 1, 2], [3, 4, 5]]
    """

    def __init__(self, source: Layout, target: Layout, dtype: Any) -> None:
        known = source if isinstance(source, Layout) else target
        if not isinstance(known, Layout):
            raise TypeError(f"Transpose takes two layouts, not {type(source).__name__} and {type(target).__name__}")
        self.source, self.target = source, target
        self._state = _state_of(known.team)
        self._run, self._owner, self._closed = entry.entry_of(self._state).run, self._state.new_owner(self), False
        entry.run(self._state, Op.MAKE_TRANSPOSE, None, lambda call: self._make(call, dtype))
        self._state.dependents.add(self)

    def _make(self, call: Call, dtype: Any) -> Steps[None]:
        source, target = self.source, self.target
        if not isinstance(source, Layout) or not isinstance(target, Layout):
            raise TypeError(f"Transpose takes two layouts, not {type(source).__name__} and {type(target).__name__}")
        if source.team is not target.team:
            raise ValueError("the layouts belong to different teams")
        if source.global_shape != target.global_shape:
            raise ValueError(f"the target has shape {target.global_shape}, but {source.global_shape} is expected")
        self.dtype = as_dtype(dtype)
        self._program(call, (), *(c_strides(layout.shape, self.dtype.itemsize) for layout in (target, source)))

        def steps() -> Steps[None]:
            yield from call.agree()
            yield from same_everywhere(self._state, call.op.label, f"made {self}", "Every rank must make the same.")

        return steps()

    def __repr__(self) -> str:
        source = self.source
        return (
            f"Transpose({source.global_shape} of {dtype_name(self.dtype)}, {source._blocks} to {self.target._blocks})"
        )

    def __call__(self, dst: Array, src: Array, stream: Any = None) -> None:
        """Move the array. Collective, and on a GPU ordered on the stream.

        Parameters
        ----------
        dst : array
            Receives this rank's block of `target`.
        src : array
            This rank's block of `source`, which stays unchanged and must not overlap `dst`. Both arrays may have
            leading axes, the same on every rank, which travel in one exchange.
        stream : Stream, optional
            By default the current one.

        Raises
        ------
        TypeError, ValueError
            If an array has another dtype or shape. Nothing is cast.
        MismatchError
            If the ranks pass different leading axes or call different transposes, or another passes a bad argument.
        ClosedError
            If the transpose or its team has been closed.
        """
        self._run(_TRANSPOSE, self._owner, dst, src, None, stream, self._exchange)

    def _exchange(self, call: Call, dst: object, src: object, _: object) -> Steps[None]:
        if self._closed:
            raise ClosedError("the transpose has been closed")
        to, source = self.target._take(call, dst, "dst", written=True), self.source._take(call, src, "src")
        for name, buffer in ("dst", to), ("src", source):
            if not is_same_type(buffer.dtype, self.dtype):
                given, expected = dtype_label(buffer.dtype), dtype_label(self.dtype)
                raise TypeError(f"{name} has dtype {given}, but {expected} is expected. Nothing is cast")
        dst_batch, batch = (buffer.array.shape[: -len(self.source.shape)] for buffer in (to, source))
        if dst_batch != batch:
            raise ValueError(f"dst has leading axes {dst_batch} and src has {batch}. They must be the same")
        check_apart(to, source)
        to, source = call.reach(to, written=True), call.reach(source)
        return call.play(self._program(call, batch, to.array.strides, source.array.strides), to, source)

    def _program(self, call: Call, batch: tuple[int, ...], *strides: tuple[int, ...]) -> Program:
        """For a destination and a source with those leading axes and strides."""

        def build() -> Program:
            state, size = self._state, math.prod((*batch, *self.source.global_shape))
            detail = f"arrays {f'with leading axes {batch} ' if batch else ''}to {self}"
            program = Program(state, Signature(Op.TRANSPOSE, dtype_code(self.dtype), size, fingerprint(detail)), detail)
            boxes = Redistribution(state.rank, self.source._blocks, self.target._blocks, batch)
            program.exchange(boxes.schedule(self.dtype.itemsize, *strides))
            return program

        return call.compiled((batch, strides), build, self._owner)

    def close(self) -> None:
        """Release the transpose. It waits for no other rank, and closing twice is harmless."""
        self._closed = True
        self._state.cache.forget(self._owner)

    _discard = close

    def __enter__(self) -> Transpose:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
