"""The files suite: `Layout.save` and `load`, beside NumPy on the whole array in one process.

The files go to a temporary folder in the working directory, which all ranks must share. Our `save` always waits for
the disk and `numpy.save` never does, so that is timed both ways. Loads read from the page cache into new memory.
"""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np

import shmem
from shmem import Array
from shmem.bench.options import Grid
from shmem.bench.run import Entry, Run, host_bytes
from shmem.bench.timing import Contender

_SHAPES = (Grid((512, 512, 1024), "float64"),)
_GRIDS = (0, 1, 1), (1, 0, 0), (1, 1, 0)  # slabs, pencils, and the shortest runs in the file
_PRIME = 8_388_593  # float32 holds all integers up to twice this


def _values(layout: shmem.Layout, slices: tuple[slice, ...], dtype: str) -> Array:
    """In NumPy. Each element encodes its place in the whole array."""
    (i, j, k), (_, ny, nz) = np.ogrid[slices], layout.global_shape
    values = np.empty((i.size, j.size, k.size), dtype)
    for plane, index in zip(values, i.ravel(), strict=True):
        plane[...] = (index * ny + j[0]) * nz % _PRIME + k[0]
    return values


def _extra_memory(run: Run, call: Callable[[], object]) -> dict[str, float]:
    """The mean over the ranks of their peak host memory during one call, less that before it."""
    samples, over = [host_bytes()], threading.Event()

    def watch() -> None:
        while not over.wait(0.02):
            samples.append(host_bytes())

    watcher = threading.Thread(target=watch, daemon=True)
    run.comm.Barrier()
    watcher.start()
    call()
    over.set()
    watcher.join()
    return {"extra_host_bytes": run.comm.allreduce(max(*samples, host_bytes()) - samples[0]) / run.size}


def _save_durably(path: Path, whole: Array) -> None:
    draft = path.with_suffix(".part")
    with draft.open("wb") as file:
        np.save(file, whole)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


class _Case:
    """All contenders use one path and one place for results, so that each starts from the same free memory."""

    def __init__(self, run: Run, layout: shmem.Layout, dtype: str, whole: Array | None, folder: Path) -> None:
        self._run, self._layout, self._whole, self._path = run, layout, whole, folder / "array.npy"
        self._block, self._results = layout.empty(dtype), list[Array]()
        run.device.copy(self._block, _values(layout, layout.slices, dtype))

    def _count_wrong(self, found: Array, slices: tuple[slice, ...]) -> int:
        """Plane by plane, against values that are worked out anew."""
        wrong = 0
        for index, plane in enumerate(found, slices[0].start):
            expected = _values(self._layout, (slice(index, index + 1), *slices[1:]), found.dtype)
            wrong += int(((plane if isinstance(plane, np.ndarray) else plane.get()) != expected).sum())
        return wrong

    def _saver(self, call: Callable[[], object] | None) -> Contender:
        def remove() -> None:
            if self._run.rank == 0:
                self._path.unlink(missing_ok=True)

        own = self._layout.slices
        return Contender(call, remove, lambda: self._count_wrong(np.load(self._path, mmap_mode="r")[own], own))

    def save(self) -> Contender:
        call = functools.partial(self._layout.save, self._path, self._block)
        contender = self._saver(call)
        contender.poison()
        contender.figures = _extra_memory(self._run, call)
        return contender

    def numpy_save(self, function: Callable[[Path, Array], None]) -> Contender:
        return self._saver(None if self._whole is None else functools.partial(function, self._path, self._whole))

    def _release(self) -> None:
        self._results.clear()
        self._run.world.trim()

    def _loader(self, load: Callable[[Path], Array], slices: tuple[slice, ...]) -> Contender:
        def call() -> None:
            self._results[:] = [load(self._path)]

        return Contender(call, self._release, lambda: self._count_wrong(self._results[0], slices), close=self._release)

    def load(self) -> Contender:
        return self._loader(self._layout.load, self._layout.slices)

    def load_into(self) -> Contender:
        call = functools.partial(self._layout.load, self._path, self._block)
        check = functools.partial(self._count_wrong, self._block, self._layout.slices)
        return Contender(call, lambda: self._block.fill(np.nan), check, figures=_extra_memory(self._run, call))

    def numpy_load(self) -> Contender:
        if self._whole is None:
            return Contender(None, self._release, lambda: 0, close=self._release)
        return self._loader(np.load, tuple(slice(0, n) for n in self._whole.shape))


def _compare(run: Run, layout: shmem.Layout, dtype: str, whole: Array | None, folder: Path) -> None:
    case = _Case(run, layout, dtype, whole, folder)
    label = f"{'x'.join(map(str, layout.global_shape))} {dtype}, grid {layout.grid}"
    nbytes = int(np.prod(layout.global_shape)) * np.dtype(dtype).itemsize // run.size
    savers = [
        Entry("shmem", case.save),
        Entry("numpy.save, fsync, rename", functools.partial(case.numpy_save, _save_durably), "limit"),
        Entry("numpy.save, no fsync", functools.partial(case.numpy_save, np.save), "limit"),
    ]
    run.compare("files", f"save {label}", nbytes, savers)
    loaders = [
        Entry("shmem", case.load),
        Entry("numpy.load", case.numpy_load, "limit"),
        Entry("shmem, into out", case.load_into),
    ]
    run.compare("files", f"load {label}", nbytes, loaders)


def suite(run: Run) -> None:
    name = None if run.rank else tempfile.mkdtemp(prefix="shmem-bench-", dir=Path.cwd())
    folder = Path(run.comm.bcast(name))
    try:
        for shape, dtype in dict.fromkeys(grid[:2] for grid in run.shapes(_SHAPES)):
            layouts = list(dict.fromkeys(shmem.Layout(run.world, shape, grid) for grid in _GRIDS))
            alone = run.rank == 0 and "limit" in run.options.contenders
            whole = _values(layouts[0], tuple(slice(0, n) for n in shape), dtype) if alone else None
            for layout in layouts:
                _compare(run, layout, dtype, whole, folder)
                run.release()
    finally:
        if run.rank == 0:
            shutil.rmtree(folder)
