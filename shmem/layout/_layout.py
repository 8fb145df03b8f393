"""How a global array is cut into one block per rank."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmem._arguments import as_ints, as_periodic, as_rank, as_shape, brief, nested_shape
from shmem._device.arrays import Array, Buffer, dtype_label
from shmem._device.handles import Handle
from shmem._device.operands import Operands
from shmem._engine import entry
from shmem._engine.entry import Call
from shmem._protocol.signature import Op, Signature, fingerprint
from shmem._waiting.progress import Steps
from shmem.errors import OutOfMemoryError
from shmem.layout import _gathering, _noise, _slicing, _tiling
from shmem.layout._blocks import Decomposition, GridDecomposition, balanced_factors, extents
from shmem.layout._files import storage
from shmem.layout._owners import Owners
from shmem.team import Team, _state_of

_MOST_AXES = 32


def as_grid(value: object, ndim: int, size: int) -> tuple[int, ...]:
    """A grid of `size` ranks, with its zeros filled in as by `MPI_Dims_create`."""
    grid = as_ints(value, "grid")
    if len(grid) == ndim and min(grid) >= 0 and max(grid) <= size:
        rest, remainder = divmod(size, math.prod(filter(None, grid)))
        if not remainder and 0 in grid:
            chosen = iter(balanced_factors(rest, grid.count(0)))
            return tuple(parts or next(chosen) for parts in grid)
        if not remainder and rest == 1:
            return grid
    raise ValueError(
        f"grid {brief(grid)} must be {ndim} positive numbers, one per axis, whose product is the team's size, {size}; "
        f"for example {(size,) + (1,) * (ndim - 1)}. A 0 lets shmem choose the number for that axis"
    )


def _as_batch(value: object) -> tuple[int, ...]:
    batch = as_ints(value, "batch")
    if len(batch) >= _MOST_AXES or min(batch, default=0) < 0:
        raise ValueError(f"batch {brief(batch)} must be fewer than {_MOST_AXES} lengths, none of them negative")
    check_addressable([length for length in batch if length])
    return batch


def agree_on_batch(team: Team, value: object) -> tuple[int, ...]:
    """The leading axes of a ragged allocation, which would not notice if they differed. Collective."""
    if isinstance(value, tuple) and not value:
        return ()
    batch: tuple[int, ...] = ()

    def prepare(call: Call) -> Steps[None]:
        nonlocal batch
        batch = _as_batch(value)
        return call.agree(Signature(Op.ALLOCATE, argument=fingerprint(batch)), f"batch={batch}")

    entry.run(_state_of(team), Op.ALLOCATE, None, prepare)
    return batch


def allocate_batch(team: Team, allocate: Callable[..., Array], shape: Sequence[int], dtype: Any, batch: Any) -> Array:
    """A ragged array from the team's `empty` or `zeros`, with leading axes that the ranks agree on. Collective."""
    return entry.guarded(
        _state_of(team), Op.ALLOCATE, lambda: allocate((*agree_on_batch(team, batch), *shape), dtype, ragged=True)
    )


def check_addressable(shape: Sequence[int]) -> None:
    """Refuses a shape whose byte offsets might not fit in 64 bits."""
    if 0 not in shape and (max(shape, default=0) >= 1 << 56 or math.prod(shape) >= 1 << 56):
        raise OutOfMemoryError(f"no machine holds an array of shape {brief(tuple(shape))}")


def _as_global_shape(value: object) -> tuple[int, ...]:
    shape = as_shape(value)
    if not shape:
        raise ValueError("shape must have at least one axis")
    check_addressable(shape)
    return shape


class Layout(Handle):
    """How a global array is cut into one block per rank.

    Ranks are numbered through the grid in C order. Lengths need not divide: remainders go to the lowest ranks, and a
    rank may own nothing. Making a layout from a grid is not collective. `from_slices` takes any other blocks.

    Parameters
    ----------
    team : Team
        The ranks that share the array.
    shape : sequence of int
        The shape of the whole array.
    grid : sequence of int
        The number of ranks along each axis. Its product is the team's size. Zeros are filled in as by
        `MPI_Dims_create`, so `(0, 1, 1)` gives slabs and `(0, 0, 1)` pencils on any number of ranks.

    Attributes
    ----------
    team : Team
    global_shape : tuple of int
        The shape of the whole array.
    grid, coords : tuple of int or None
        The grid with its zeros filled in, and this rank's place in it. None for a layout from `from_slices`, and
        for one from `select` whose blocks may not be those of a grid.
    shape : tuple of int
        The shape of this rank's block.
    slices : tuple of slice
        `whole[slices]` is this rank's block.

    Raises
    ------
    TypeError, ValueError
        If the shape or the grid is not one, or the grid does not fit the team.

    Examples
    --------
    >>> layout = shmem.Layout(world, (2, 3), (0, 1))
    >>> a = layout.empty("int64")
    >>> i, j = layout.indices()
    >>> a[...] = 10 * i + j
    >>> layout.gather(a).tolist()
    [[0, 1, 2], [10, 11, 12]]
    """

    def __init__(self, team: Team, shape: Sequence[int], grid: Sequence[int]) -> None:
        _state_of(team).check_open("Layout")
        global_shape = _as_global_shape(shape)
        self._adopt(team, GridDecomposition(global_shape, as_grid(grid, len(global_shape), team.size)))

    @classmethod
    def _of(cls, team: Team, blocks: Decomposition) -> Layout:
        layout = cls.__new__(cls)
        layout._adopt(team, blocks)
        return layout

    def _adopt(self, team: Team, blocks: Decomposition) -> None:
        self.team, self._blocks = team, blocks
        self.global_shape: tuple[int, ...] = blocks.shape
        self.grid: tuple[int, ...] | None = None
        self.coords: tuple[int, ...] | None = None
        if type(blocks) is GridDecomposition:  # `grid` promises even cuts, which a selection may lack
            self.grid, self.coords = blocks.grid, blocks.coords_of(team.rank)
        self.shape: tuple[int, ...] = extents(blocks.block_of(team.rank))
        self.slices: tuple[slice, ...] = self.slices_of(team.rank)

    @classmethod
    def from_slices(cls, team: Team, shape: Sequence[int], slices: Sequence[slice] | slice) -> Layout:
        """Make a layout in which each rank names its own block. Collective.

        Parameters
        ----------
        team : Team
            The ranks that share the array.
        shape : sequence of int
            The shape of the whole array, the same on every rank.
        slices : sequence of slice
            This rank's block is `whole[slices]`: one slice for each axis, or `...` for several whole axes. Bounds
            may be open, negative or past the end, as in NumPy, and the block may be empty. The step must be 1.

        Returns
        -------
        Layout
            Its `grid` and `coords` are None, and its `slices` have plain bounds.

        Raises
        ------
        ValueError
            On every rank, if blocks overlap or leave a hole.
        MismatchError
            If the ranks pass different shapes, or another rank passes a bad argument.

        Examples
        --------
        Rank 0 owns the first five rows, and every other rank one more:

        >>> rows = slice(5) if world.rank == 0 else slice(4 + world.rank, 5 + world.rank)
        >>> layout = shmem.Layout.from_slices(world, (4 + world.size, 8), (rows, slice(None)))
        >>> layout.slices_of(0)
        (slice(0, 5, None), slice(0, 8, None))
        """
        state = _state_of(team)
        blocks = entry.run(state, Op.LAYOUT, None, lambda call: _tiling.collect(call, _as_global_shape(shape), slices))
        return cls._of(team, blocks)

    def __repr__(self) -> str:
        return self._blocks.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and other.team is self.team and repr(other) == repr(self)

    def __hash__(self) -> int:
        return hash(repr(self))

    def slices_of(self, rank: int) -> tuple[slice, ...]:
        """Return the `slices` of any rank. Not collective.

        Parameters
        ----------
        rank : int
            A rank of the team.

        Returns
        -------
        tuple of slice
            One for each axis.

        Raises
        ------
        ValueError
            If the rank is outside the team.
        """
        return tuple(slice(r.start, r.stop) for r in self._blocks.block_of(as_rank(rank, self.team.size)))

    def select(self, index: Sequence[slice] | slice) -> tuple[Layout, tuple[Any, ...]]:
        """Describe a part of the array, such as a plane or every fourth point. Collective.

        No data moves: each rank keeps the selected points that it owns, which may be none.

        Parameters
        ----------
        index : sequence of slice
            One slice for each axis, or `...` for several whole axes, the same on every rank. Bounds may be open,
            negative or past the end, as in NumPy. Steps must be positive. For plane i, write `i : i + 1`.

        Returns
        -------
        part : Layout
            The layout of `whole[index]`.
        where : tuple
            `...`, and then a slice for each axis. If `a` is this rank's block, after any leading axes, the view
            `a[where]` is its block of `part`.

        Raises
        ------
        TypeError, ValueError
            If `index` is not made of such slices.
        MismatchError
            If the ranks select different points or from different layouts, or another rank passes a bad argument.

        Examples
        --------
        >>> layout = shmem.Layout(world, (5, 6), (0, 0))
        >>> a = layout.scatter(np.arange(30).reshape(5, 6))
        >>> part, where = layout.select(np.s_[1::3, ::2])
        >>> part.gather(a[where]).tolist()
        [[6, 8, 10], [24, 26, 28]]
        """
        state = _state_of(self.team)
        blocks, where = entry.run(state, Op.SELECT, None, lambda call: _slicing.select(call, self._blocks, index))
        return self._of(self.team, blocks), (..., *where)

    def indices(self) -> tuple[Array, ...]:
        """Return the global indices of this rank's block along each axis. Not collective.

        Returns
        -------
        tuple of array
            One int64 `xp` array for each axis, shaped to broadcast against the block, as from `numpy.ogrid`.

        Examples
        --------
        >>> layout = shmem.Layout(world, (8, 3), (0, 1))
        >>> i, j = layout.indices()
        >>> j.tolist(), (i + j).shape == layout.shape
        ([[0, 1, 2]], True)
        """
        state = _state_of(self.team)
        state.check_open("indices")
        if trace := state.trace():
            return trace.indices(self)  # type: ignore[no-any-return]
        with state.backend.current():
            return self._index_lines(state.backend.xp)

    def _along(self, axis: int) -> tuple[slice | None, ...]:
        """The index that turns a line along that axis."""
        return tuple(slice(None) if other == axis else None for other in range(len(self.shape)))

    def _index_lines(self, xp: Any) -> tuple[Array, ...]:
        return tuple(xp.arange(s.start, s.stop, dtype=np.int64)[self._along(a)] for a, s in enumerate(self.slices))

    @functools.cached_property
    def _kept_indices(self) -> list[Buffer]:
        """For fused functions."""
        return list(map(_state_of(self.team).backend.upload, self._index_lines(np)))

    def owner(self, cells: Array) -> Array:
        """Return the rank that owns each cell. Not collective.

        Parameters
        ----------
        cells : array of int
            Global indices of shape `(..., ndim)`: a NumPy, CuPy or DLPack array, or nested lists.

        Returns
        -------
        array
            An int64 `xp` array of shape `(...)`, with -1 for cells outside the array. Negative indices are outside.
            `locate` takes positions, and wraps them.

        Raises
        ------
        TypeError
            If the cells are not integers.
        ValueError
            If their last axis is not of length `ndim`.

        Examples
        --------
        >>> shmem.Layout(world, (8, 8), (0, 0)).owner([[0, 0], [8, 0], [0, -1]]).tolist()
        [0, -1, -1]
        """

        def look_up(operands: Operands) -> Array:
            given = self._take_points(operands, cells, "cells", np.int64)
            if given.dtype.kind not in "iu":
                raise TypeError(
                    f"cells has dtype {dtype_label(given.dtype)}, but integers are expected. For positions, use locate"
                )
            return self._find_owners(operands, given, "cells", False)

        return entry.alone(_state_of(self.team), "owner", None, look_up)

    def locate(self, x: Array, *, periodic: bool | Sequence[bool] = True) -> Array:
        """Return the rank that owns each position. Not collective.

        Positions are in cells: point i of an axis lies at i, and its rank owns [i, i + 1).

        Parameters
        ----------
        x : array of float32 or float64
            Positions of shape `(..., ndim)`: a NumPy, CuPy or DLPack array, or nested lists.
        periodic : bool or sequence of bool, default True
            Whether positions wrap around, for all axes or for each. They wrap exactly, from any distance.

        Returns
        -------
        array
            An int64 `xp` array of shape `(...)`. It is -1 for a position that is not finite, or outside [0, length)
            along an axis that is not periodic. `Team.migrate` refuses that rank.

        Raises
        ------
        TypeError
            If the positions have another dtype, or `periodic` is not made of booleans.
        ValueError
            If the last axis of `x`, or a sequence `periodic`, is not of length `ndim`.

        Examples
        --------
        >>> layout = shmem.Layout(world, (8, 8), (0, 1))
        >>> x = [[0.5, 7.9], [8.5, 3.0], [0.5, -0.1], [np.nan, 3.0]]
        >>> layout.locate(x).tolist(), layout.locate(x, periodic=(True, False)).tolist()
        ([0, 0, 0, -1], [0, 0, -1, -1])
        """

        def look_up(operands: Operands) -> Array:
            given = self._take_points(operands, x, "x", np.float64)
            if given.dtype.char not in "fd":
                hint = ". For cells, use owner" if given.dtype.kind in "iu" else ""
                raise TypeError(f"x has dtype {dtype_label(given.dtype)}, but float32 or float64 is expected{hint}")
            return self._find_owners(operands, given, "x", periodic)

        return entry.alone(_state_of(self.team), "locate", None, look_up)

    def _take_points(self, operands: Operands, points: Array, name: str, usual: type[np.generic]) -> Buffer:
        """Cells or positions. Lists that are empty or hold only integers get the `usual` dtype."""
        if isinstance(points, list | tuple) and not points:  # it does not say what its last axis is
            points = np.empty((0, len(self.shape)), usual)
        elif isinstance(points, list | tuple):
            self._check_last_axis(nested_shape(points), name)  # before it is copied
            points = np.asarray(points)
            if points.dtype.kind in "iu":
                points = points.astype(usual, copy=False)
        operands.stay()
        return operands.take(points, name)

    def _check_last_axis(self, shape: tuple[int, ...], name: str) -> None:
        if shape[-1:] != (len(self.shape),):
            raise ValueError(f"{name} has shape {shape}, but (..., {len(self.shape)}) is expected")

    def _find_owners(self, operands: Operands, points: Buffer, name: str, periodic: object) -> Array:
        backend, flags = operands.backend, as_periodic(periodic, len(self.shape))
        self._check_last_axis(points.array.shape, name)
        native = points.array.astype(points.dtype.newbyteorder("="), copy=False)
        with backend.current():
            return self._owners(backend.xp.asarray(native), flags, operands.stream)

    @functools.cached_property
    def _owners(self) -> Owners:
        return Owners(self._blocks, _state_of(self.team).backend)

    def empty(self, dtype: Any = float, *, batch: int | Sequence[int] = ()) -> Array:
        """Allocate a symmetric array for this rank's block. Collective.

        Parameters
        ----------
        dtype : dtype, default float
        batch : int or sequence of int, optional
            The lengths of leading axes, the same on every rank.

        Returns
        -------
        array
            An uninitialised `xp` array of shape `(*batch, *shape)`.

        Raises
        ------
        MismatchError
            If the ranks pass different arguments.
        OutOfMemoryError
            On every rank, if one has no room.

        Examples
        --------
        >>> layout = shmem.Layout(world, (8, 8), (0, 0))
        >>> layout.empty("float32", batch=3).shape == (3, *layout.shape)
        True
        """
        return allocate_batch(self.team, self.team.empty, self.shape, dtype, batch)

    def zeros(self, dtype: Any = float, *, batch: int | Sequence[int] = ()) -> Array:
        """Allocate a symmetric array of zeros for this rank's block. Collective.

        Parameters
        ----------
        dtype : dtype, default float
        batch : int or sequence of int, optional
            The lengths of leading axes, the same on every rank.

        Returns
        -------
        array
            An `xp` array of shape `(*batch, *shape)`.

        Raises
        ------
        MismatchError, OutOfMemoryError
            As for `empty`.
        """
        return allocate_batch(self.team, self.team.zeros, self.shape, dtype, batch)

    def normal(self, seed: int, dtype: Any = float, *, batch: int | Sequence[int] = ()) -> Array:
        """Return this rank's block of standard normal noise. Not collective.

        A value depends only on the seed, the global shape and its own index. So the whole array has the same bits for
        every layout and number of ranks, and is the same to rounding on every backend and in both precisions.

        Parameters
        ----------
        seed : int
            From 0 to 2**64 - 1. Different seeds give independent fields. Pass the same on every rank.
        dtype : dtype, default float
            float32, float64, complex64 or complex128. The two parts of a complex value each have variance 1/2.
        batch : int or sequence of int, optional
            The lengths of leading axes, whose fields are independent. They are counted in C order, and the first is
            the field without `batch`.

        Returns
        -------
        array
            A new `xp` array of shape `(*batch, *shape)`. It is not symmetric.

        Raises
        ------
        TypeError
            If the seed is no integer, or the dtype is another.
        ValueError
            If the seed is out of range, or a length in `batch` is negative.

        Examples
        --------
        >>> rows, columns = shmem.Layout(world, (6, 5), (0, 1)), shmem.Layout(world, (6, 5), (1, 0))
        >>> np.array_equal(rows.gather(rows.normal(42)), columns.gather(columns.normal(42)))
        True
        """

        def draw(operands: Operands) -> Array:
            leading, block = _as_batch(batch), self._blocks.block_of(self.team.rank)
            check_addressable([length for length in (*leading, *self.shape) if length])
            return _noise.normal(operands.backend, seed, dtype, leading, self.global_shape, block)

        return entry.alone(_state_of(self.team), "normal", None, draw)

    def _take(self, call: Call, value: object, name: str, *, written: bool = False) -> Buffer:
        """An argument that must be this rank's block, after any leading axes."""
        buffer = call.take(value, name, written=written)
        self._leading_axes(buffer, name)
        return buffer

    def _leading_axes(self, buffer: Buffer, name: str) -> tuple[int, ...]:
        return self._check_shape(buffer.array.shape, name)

    def _check_shape(self, shape: tuple[int, ...], name: str) -> tuple[int, ...]:
        """Returns the leading axes."""
        if shape[-len(self.shape) :] != self.shape:
            raise ValueError(
                f"{name} has shape {shape}, but {self.shape} is expected: this rank's block of {self}, "
                "after any leading axes"
            )
        return shape[: -len(self.shape)]

    def gather(self, a: Array, root: int | None = None) -> Array | None:
        """Collect the whole array in NumPy. Collective.

        Parameters
        ----------
        a : array
            This rank's block. Leading axes, the same on every rank, become the result's.
        root : int, optional
            The only rank that gets the result. By default all do.

        Returns
        -------
        numpy.ndarray or None
            The whole array, or None on ranks other than `root`.

        Raises
        ------
        ValueError
            If `a` does not end in the block's shape, or `root` is outside the team.
        MismatchError
            If the ranks pass different dtypes, leading axes or roots, or another rank passes a bad argument.

        Examples
        --------
        >>> layout = shmem.Layout(world, (5, 4), (0, 0))
        >>> layout.gather(layout.zeros(batch=3)).shape
        (3, 5, 4)
        """

        def prepare(call: Call) -> Steps[Array | None]:
            receiver = None if root is None else as_rank(root, self.team.size, "root")
            return _gathering.gather(call, self._blocks, self._take(call, a, "a"), receiver)

        return entry.run(_state_of(self.team), Op.GATHER, None, prepare)

    def scatter(self, whole: Array | None, root: int = 0) -> Array:
        """Hand out the blocks of one rank's array. Collective.

        Parameters
        ----------
        whole : array or None
            On `root`, an array that ends in `global_shape`; any axes before are leading axes. Ignored elsewhere.
        root : int, default 0
            The rank that has the array.

        Returns
        -------
        array
            This rank's block, as a new symmetric array.

        Raises
        ------
        ValueError
            If `whole` has another shape, or `root` is outside the team.
        MismatchError
            If the ranks pass different roots, or another rank passes a bad argument.

        Examples
        --------
        >>> layout, whole = shmem.Layout(world, (5, 4), (0, 0)), np.arange(20).reshape(5, 4)
        >>> layout.scatter(whole).tolist() == whole[layout.slices].tolist()
        True
        """
        state, blocks = _state_of(self.team), self._blocks

        def all_calls() -> Array:
            dtype, batch = entry.run(
                state,
                Op.SCATTER,
                None,
                lambda call: _gathering.announce(call, blocks, whole, as_rank(root, state.size, "root")),
            )
            local = self.team.empty((*batch, *self.shape), dtype, ragged=True)
            entry.run(state, Op.SCATTER, None, lambda call: _gathering.scatter(call, blocks, local, whole, int(root)))
            return local

        return entry.guarded(state, Op.SCATTER, all_calls)

    def save(self, path: str | bytes | os.PathLike[Any], a: Array) -> None:
        """Write the whole array as one ordinary `.npy` file. Collective.

        The ranks write in parallel and in pieces, so none holds the whole array. The data goes to a hidden file in
        the same folder, which is synced to the disk and then renamed. So the file appears complete or not at all,
        and an older one survives any failure.

        Parameters
        ----------
        path : str, bytes or Path
            The same file on every rank, in a folder that all share. No `.npy` is appended. A symbolic link is
            followed, and an older file's permissions are kept.
        a : array
            This rank's block. Leading axes, the same on every rank, become the file's.

        Raises
        ------
        OSError
            On every rank, for a folder that is missing or not shared, a full disk or the like.
        ValueError
            If `a` does not end in the block's shape.
        MismatchError
            If the ranks pass different paths, dtypes or leading axes, or another rank passes a bad argument.

        Examples
        --------
        >>> layout = shmem.Layout(world, (4, 6), (0, 0))
        >>> layout.save("velocity.npy", layout.zeros("float32", batch=3))
        >>> np.load("velocity.npy").shape
        (3, 4, 6)
        """

        def prepare(call: Call) -> Steps[None]:
            return storage.save(call, self._blocks, path, self._take(call, a, "a").array)

        entry.run(_state_of(self.team), Op.SAVE, None, prepare)

    def load(self, path: str | bytes | os.PathLike[Any], out: Array | None = None) -> Array:
        """Read this rank's block of a `.npy` file. Collective.

        The file may come from any layout, on any number of ranks, or from NumPy. Fortran order and either byte order
        give the same values. The file is checked before any memory is taken or `out` is changed.

        Parameters
        ----------
        path : str, bytes or Path
            The same name on every rank: of one file, or of a copy on each node. Copies are compared in full. The
            file's shape must end in `global_shape`; any axes before are leading axes.
        out : array, optional
            Where to put the block, with the file's dtype and leading axes. All ranks pass one, or none does.

        Returns
        -------
        array
            `out`, or a new symmetric array of the file's dtype in native byte order.

        Raises
        ------
        OSError
            On every rank, if one cannot open or read the file, or it is written to meanwhile.
        ValueError
            On every rank, if the file is truncated, pickled, of another shape, or no `.npy` file.
        TypeError
            If `out` has another dtype than the file. Nothing is cast.
        MismatchError
            If the ranks pass different paths, their copies of the file differ, or another rank passes a bad argument.

        Examples
        --------
        >>> rows, columns = shmem.Layout(world, (2, 3), (0, 1)), shmem.Layout(world, (2, 3), (1, 0))
        >>> rows.save("field.npy", rows.scatter(np.arange(6).reshape(2, 3)))
        >>> columns.gather(columns.load("field.npy")).tolist()
        [[0, 1, 2], [3, 4, 5]]
        """
        state, load = _state_of(self.team), storage.Load(self._blocks)

        def all_calls() -> Array:
            entry.run(state, Op.LOAD, None, lambda call: load.inspect(call, path, out is not None))
            dtype = load.header.dtype.newbyteorder("=")
            a = self.team.empty((*load.batch, *self.shape), dtype, ragged=True) if out is None else out
            entry.run(state, Op.LOAD, None, lambda call: load.read(call, self._take(call, a, "out", written=True)))
            return a

        with contextlib.closing(load):
            return entry.guarded(state, Op.LOAD, all_calls)
