"""The collective steps of saving and loading a `.npy` file. A failure on one rank is the same error on all."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from shmem._device.arrays import Array
from shmem._engine.entry import Call
from shmem._protocol.signature import Signature, dtype_name, fingerprint
from shmem._waiting.progress import Steps
from shmem.errors import MismatchError, OutOfMemoryError, agreed, contrast, name_ranks
from shmem.layout._blocks import Decomposition
from shmem.layout._files import copies, descriptors, npy, paths
from shmem.layout._files.streaming import BlockMover

T = TypeVar("T")

_ERRORS = (MismatchError, MemoryError, OSError, TypeError, ValueError)


class _Access:
    """One call's work on one path."""

    def __init__(self, call: Call, path: Path) -> None:
        self.call, self.path = call, path
        self.state, self.operation = call.state, call.op.label

    def agree(self, blocks: Decomposition, arguments: str) -> Steps[None]:
        rest = f"{arguments} on {blocks.name}"
        signature = Signature(self.call.op, argument=fingerprint(os.fsencode(self.path), rest))
        return self.call.agree(signature, f"path {paths.shorten(self.path)!r} with {rest}")

    def time_limit(self) -> contextlib.AbstractContextManager[None]:
        return descriptors.time_limit(self.state.deadlines, self.operation)

    def attempt(self, action: Callable[[], T]) -> Steps[T]:
        """Run a local action on every rank. If it fails on any, all raise the error of the lowest."""
        failure, result = None, None
        try:
            result = action()
        except _ERRORS as error:
            if not self.state.usable:
                raise
            kind = next(kind for kind in _ERRORS if isinstance(error, kind))
            failure = kind, getattr(error, "errno", None), getattr(error, "strerror", None) or str(error)
        if failures := (yield from self.state.failures(self.operation, failure)):
            first = next(filter(None, failures))
            raise agreed(self._error(*first, [rank for rank, other in enumerate(failures) if other == first]))
        return result  # type: ignore[return-value]

    def step(self, action: Callable[[], T], *, only_first: bool = False) -> Steps[T]:
        """`attempt` under the time limit, on every rank or only on rank 0."""

        def limited() -> Any:
            with self.time_limit():
                return None if only_first and self.state.rank else action()

        return self.attempt(limited)

    def _error(self, kind: type[Exception], number: int | None, text: str, ranks: list[int]) -> Exception:
        title, name = self.state.deadlines.title(self.operation), paths.shorten(self.path)
        title += "" if len(ranks) == self.state.size else f", {name_ranks(ranks)}"
        if kind is OSError:
            return OSError(number or errno.EIO, f"{title}: {text}", name)
        return (OutOfMemoryError if kind is MemoryError else kind)(f"{title}: {text}")

    @contextlib.contextmanager
    def closing(self) -> Iterator[contextlib.ExitStack]:
        """Closes files at the end. By then success is settled, or another error is on its way."""
        stack = contextlib.ExitStack()
        try:
            yield stack
        finally:
            with contextlib.suppress(OSError), self.time_limit():
                stack.close()


def save(call: Call, blocks: Decomposition, path: object, array: Array) -> Steps[None]:
    """Write a `.npy` file. `array` is this rank's block, after any leading axes."""
    access, batch = _Access(call, paths.resolve(path)), array.shape[: -len(blocks.shape)]
    start = npy.encode((*batch, *blocks.shape), array.dtype)
    header = npy.Header((*batch, *blocks.shape), array.dtype, False, len(start))

    def open_draft(draft: paths.Draft, stack: contextlib.ExitStack) -> descriptors.File:
        try:
            return descriptors.File(stack.enter_context(draft.open()).fileno())
        except FileNotFoundError:
            raise OSError(
                errno.ENOENT, "Rank 0 made a file that is not here. All ranks must share the folder"
            ) from None

    def steps() -> Steps[None]:
        yield from access.agree(blocks, dtype_name(array.dtype) + (f" and leading axes {batch}" if batch else ""))
        marks = yield from call.state.gather(access.operation, None if call.state.rank else paths.new_mark())
        draft = paths.Draft(access.path, str(marks[0]))
        with access.closing() as stack:
            stack.callback(draft.discard)  # on every rank, since rank 0 may be the one that is lost
            yield from access.step(functools.partial(draft.create, start, header.end), only_first=True)
            file = yield from access.step(functools.partial(open_draft, draft, stack))
            yield from BlockMover(call, blocks, header, array, access.attempt, saving=True).run(file)
            yield from access.step(file.sync)
            yield from _check_arrival(access, draft, file.sample or (None if call.state.rank else (0, start[0])))
            yield from access.step(functools.partial(draft.publish, file.descriptor), only_first=True)

    return steps()


def _check_arrival(access: _Access, draft: paths.Draft, sample: tuple[int, int] | None) -> Steps[None]:
    """Raise unless all ranks wrote to one file. Behind an overlay, a rank finds the draft but writes to a copy of it.

    `sample` is the offset and value of a byte that this rank wrote. Rank 0 has one, and others may. These ranks form a
    ring, in which each looks for the next one's byte.
    """
    samples = yield from access.state.gather_ints(access.operation, sample or (0, 0))

    def look() -> None:
        if sample is None:
            return
        writers = samples[:, 1].nonzero()[0]
        writer = int(writers[writers.searchsorted(access.state.rank, "right") % len(writers)])
        offset, value = samples[writer].tolist()
        with draft.path.open("rb") as file:
            if os.pread(file.fileno(), 1, offset) != bytes([value]):
                raise OSError(errno.EIO, f"What rank {writer} wrote is not here. All ranks must share the folder")

    yield from access.step(look)


class Load:
    """A load is two calls, `inspect` and `read`, with the allocation between them. The file stays open till `close`."""

    header: npy.Header
    _path: Path
    _file: descriptors.File
    _opened: os.stat_result

    def __init__(self, blocks: Decomposition) -> None:
        self._blocks = blocks
        self._stack = contextlib.ExitStack()

    @property
    def batch(self) -> tuple[int, ...]:
        return self.header.shape[: -len(self._blocks.shape)]

    @property
    def _name(self) -> str:
        return f"the file {paths.shorten(self._path)!r}"

    def inspect(self, call: Call, path: object, has_out: bool) -> Steps[None]:
        """Open the file, and check it against the other ranks' and the layout."""
        self._path = paths.resolve(path)
        access = _Access(call, self._path)

        def steps() -> Steps[None]:
            yield from access.agree(self._blocks, "out" if has_out else "no out")
            yield from access.step(self._open)
            yield from self._compare(access)
            yield from access.attempt(self._check_shape)

        return steps()

    def _open(self) -> None:
        file = self._stack.enter_context(paths.open_regular(self._path))
        self._file, self._opened = descriptors.File(file.fileno()), os.fstat(file.fileno())
        try:
            self.header = npy.read(file)
        except ValueError as error:
            raise ValueError(f"{self._name} {error}") from None

    def _compare(self, access: _Access) -> Steps[None]:
        """Raise unless all ranks have opened one file, or copies with the same contents."""
        state, (shape, dtype, fortran_order, _) = access.state, self.header
        seen = f"{shape} of {dtype_name(dtype)} in {'CF'[fortran_order]} order"
        views = yield from state.differing(access.operation, (seen, copies.identify(state.world, self._opened)))
        if not views:
            return
        findings = [found for found, _ in views]
        if len(set(findings)) == 1:
            comparison = copies.Comparison(access.call, access.attempt, self._file, self.header.end)
            checksums = yield from comparison.run([identity for _, identity in views])
            if not checksums:
                return
            findings = [f"the checksum {checksum}" for checksum in checksums]
        raise agreed(
            MismatchError(
                f"{state.deadlines.title(access.operation)}: {self._name} is not the same on all ranks: "
                f"{contrast(findings, ' found ')}. The nodes have different copies, or it was replaced meanwhile."
            )
        )

    def _check_unchanged(self) -> None:
        """Raise if the file was overwritten in place, as by `numpy.save`, so that `out` may hold a mixture."""
        now = os.fstat(self._file.descriptor)
        if (now.st_size, now.st_mtime_ns) != (self._opened.st_size, self._opened.st_mtime_ns):
            raise OSError(errno.ESTALE, "The file was written to while it was read")

    def _check_shape(self) -> None:
        if (shape := self.header.shape)[-len(self._blocks.shape) :] != self._blocks.shape:
            raise ValueError(
                f"{self._name} has shape {shape}, which does not end in the layout's, {self._blocks.shape}"
            )

    def read(self, call: Call, out: Array) -> Steps[None]:
        """Fill this rank's block, which follows any leading axes in `out`."""
        access, header = _Access(call, self._path), self.header
        if npy.as_stored(out.dtype) != header.dtype.newbyteorder("="):
            raise TypeError(f"out has dtype {out.dtype}, but {self._name} has {header.dtype}. Nothing is cast")
        if (batch := out.shape[: -len(self._blocks.shape)]) != self.batch:
            raise ValueError(f"out has leading axes {batch}, but {self._name} has {self.batch}")

        def steps() -> Steps[None]:
            yield from access.agree(self._blocks, f"out of {dtype_name(out.dtype)}")  # the byte order may still differ
            yield from BlockMover(call, self._blocks, header, out, access.attempt, saving=False).run(self._file)
            yield from access.step(self._check_unchanged)

        return steps()

    def close(self) -> None:
        self._stack.close()
