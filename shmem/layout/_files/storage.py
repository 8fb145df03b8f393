"""The collective steps of saving and loading a `.npy` file."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
from pathlib import Path

from shmem._device.arrays import Array, Buffer
from shmem._engine.entry import Call
from shmem._protocol.signature import dtype_name
from shmem._waiting.progress import Steps
from shmem.errors import MismatchError, agreed, contrast
from shmem.layout._blocks import Decomposition
from shmem.layout._files import copies, npy, paths
from shmem.layout._files.access import Access, File
from shmem.layout._files.streaming import BlockMover


def save(call: Call, blocks: Decomposition, path: object, array: Array) -> Steps[None]:
    """Write a `.npy` file. `array` is this rank's block, after any leading axes."""
    access, batch = Access(call, paths.resolve(path)), array.shape[: -len(blocks.shape)]
    start = npy.encode((*batch, *blocks.shape), array.dtype)
    header = npy.Header((*batch, *blocks.shape), array.dtype, False, len(start))

    def open_draft(draft: paths.Draft, stack: contextlib.ExitStack) -> File:
        try:
            return File(stack.enter_context(draft.open()).fileno())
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
            yield from BlockMover(access, blocks, header, array, saving=True).run(file)
            yield from access.step(file.sync)
            yield from _check_arrival(access, draft, file.sample or (None if call.state.rank else (0, start[0])))
            yield from access.step(functools.partial(draft.publish, file.descriptor), only_first=True)

    return steps()


def _check_arrival(access: Access, draft: paths.Draft, sample: tuple[int, int] | None) -> Steps[None]:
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
    _file: File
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
        access = Access(call, self._path)

        def steps() -> Steps[None]:
            yield from access.agree(self._blocks, "out" if has_out else "no out")
            yield from access.step(self._open)
            yield from self._compare(access)
            yield from access.attempt(self._check_shape)

        return steps()

    def _open(self) -> None:
        file = self._stack.enter_context(paths.open_regular(self._path))
        self._file, self._opened = File(file.fileno()), os.fstat(file.fileno())
        try:
            self.header = npy.read(file)
        except ValueError as error:
            raise ValueError(f"{self._name} {error}") from None

    def _compare(self, access: Access) -> Steps[None]:
        """Raise unless all ranks have opened one file, or copies with the same contents."""
        state, (shape, dtype, fortran_order, _) = access.state, self.header
        seen = f"{shape} of {dtype_name(dtype)} in {'CF'[fortran_order]} order"
        views = yield from state.differing(access.operation, (seen, copies.identify(state.world, self._opened)))
        if not views:
            return
        findings = [found for found, _ in views]
        if len(set(findings)) == 1:
            checksums = yield from copies.compare(access, self._file, self.header.end, [found for _, found in views])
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

    def read(self, call: Call, buffer: Buffer) -> Steps[None]:
        """Fill this rank's block, which follows any leading axes in the buffer."""
        access, header, out = Access(call, self._path), self.header, buffer.array
        if buffer.dtype != out.dtype and buffer.dtype == header.dtype.newbyteorder("="):
            header = header._replace(dtype=header.dtype[0])  # a GPU's array has the bits of a stand-in
        if npy.as_stored(out.dtype) != header.dtype.newbyteorder("="):
            raise TypeError(f"out has dtype {out.dtype}, but {self._name} has {header.dtype}. Nothing is cast")
        if (batch := out.shape[: -len(self._blocks.shape)]) != self.batch:
            raise ValueError(f"out has leading axes {batch}, but {self._name} has {self.batch}")

        def steps() -> Steps[None]:
            yield from access.agree(self._blocks, f"out of {dtype_name(out.dtype)}")  # the byte order may still differ
            yield from BlockMover(access, self._blocks, header, out, saving=False).run(self._file)
            yield from access.step(self._check_unchanged)

        return steps()

    def close(self) -> None:
        self._stack.close()
