"""Ghost cells around the blocks of a layout."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmem._arguments import as_ints, as_periodic, brief, per_axis
from shmem._device.arrays import Array, Buffer, as_dtype, c_strides, dtype_label, is_same_type
from shmem._device.handles import Handle
from shmem._engine import entry, request
from shmem._engine.entry import Call
from shmem._engine.request import Request
from shmem._protocol.signature import Op, dtype_name
from shmem._protocol.verdict import same_everywhere
from shmem._waiting.progress import Steps
from shmem.errors import ClosedError
from shmem.halo._clouds.calls import Clouds
from shmem.halo._clouds.sweeps import Reach
from shmem.halo._fields import Form
from shmem.halo._geometry import Mirrors
from shmem.halo._ghosts import Ghosts
from shmem.layout._layout import Layout, allocate_batch, check_addressable
from shmem.team import _state_of

_UPDATE, _ACCUMULATE = int(Op.UPDATE), int(Op.ACCUMULATE)  # plain integers reach native code faster


def _as_width(given: object, ndim: int) -> tuple[int, ...]:
    width = per_axis(as_ints(given, "width"), given, "width", ndim)
    if min(width) < 0:
        raise ValueError(f"width {brief(given)} must not be negative")
    return width


class Halo(Handle):
    """Ghost cells around each rank's block of a layout, for stencils and particle deposits. Making one is collective.

    Its calls are collective too. `update` and `accumulate` wait only for neighbours: the ranks with which any of the
    team's halos exchanges cells. So a faulty rank and its neighbours raise at once, and the others in a later call. To
    go on after that, all ranks resume at one place with a blocking call of the whole team, such as `barrier`.

    Parameters
    ----------
    layout : Layout
        The blocks, which may be uneven or empty.
    width : int or sequence of int
        The ghost cells on each side, for all axes or for each. It may be 0, or exceed a block or the whole axis.
    dtype : dtype
        That of the arrays.
    periodic : bool or sequence of bool, default True
        Whether the array wraps around, for all axes or for each.

    Attributes
    ----------
    layout : Layout
    dtype : numpy.dtype
    width, periodic : tuple
        One value for each axis.
    shape : tuple of int
        The shape of this rank's block with its ghosts.
    interior : tuple
        `a[halo.interior]` is the layout's block, after any leading axes of `a`.

    Raises
    ------
    TypeError, ValueError
        On the rank whose argument is bad.
    MismatchError
        On the other ranks then, and on all if their arguments differ.

    Examples
    --------
    >>> layout = shmem.Layout(world, (8,), (0,))
    >>> with shmem.Halo(layout, 1, "int64") as halo:
    ...     a = halo.zeros()
    ...     a[halo.interior] = layout.indices()[0]
    ...     halo.update(a)
    >>> layout.gather(a[2:] - a[:-2]).tolist()
    [-6, 2, 2, 2, 2, 2, 2, -6]
    """

    def __init__(
        self, layout: Layout, width: int | Sequence[int], dtype: Any, *, periodic: bool | Sequence[bool] = True
    ) -> None:
        if not isinstance(layout, Layout):
            raise TypeError(f"Halo takes a Layout, not {type(layout).__name__}")
        self.layout, self._state = layout, _state_of(layout.team)
        self._ghosts: Ghosts | None = entry.run(
            self._state, Op.MAKE_HALO, None, lambda call: self._make(call, width, dtype, periodic)
        )
        self._run, self._owner = entry.entry_of(self._state).run, self._ghosts.owner
        self._state.dependents.add(self)

    def _make(self, call: Call, width: object, dtype: Any, periodic: object) -> Steps[Ghosts]:
        layout, state, ndim = self.layout, self._state, len(self.layout.shape)
        self.width, self.periodic, self.dtype = _as_width(width, ndim), as_periodic(periodic, ndim), as_dtype(dtype)
        if self.dtype.shape or not self.dtype.itemsize:
            raise TypeError(f"no array has dtype {self.dtype}. For several values in a cell, use leading axes")
        self.shape = tuple(n + 2 * w for n, w in zip(layout.shape, self.width, strict=True))
        check_addressable([n or 1 for n in self.shape])
        self.interior: tuple[Any, ...] = (
            ...,
            *(slice(w, w + n) for n, w in zip(layout.shape, self.width, strict=True)),
        )
        ghosts = Ghosts(state, Mirrors(layout._blocks, state.rank, self.width, self.periodic), self.dtype, repr(self))
        ghosts.program(call, Op.UPDATE, [Form.of(self.dtype, (), c_strides(self.shape, self.dtype.itemsize))])

        def steps() -> Steps[Ghosts]:
            yield from call.agree()
            yield from same_everywhere(state, call.op.label, f"made {self}", "Every rank must make the same.")
            yield from ghosts.join_neighbourhood(call.op.label)
            return ghosts

        return steps()

    def __repr__(self) -> str:
        return f"Halo({self.layout}, width={self.width}, dtype={dtype_name(self.dtype)}, periodic={self.periodic})"

    def empty(self, *, batch: int | Sequence[int] = ()) -> Array:
        """Allocate a symmetric array for this rank's block and its ghosts. Collective over the team.

        Parameters
        ----------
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
        """
        team = self.layout.team
        return allocate_batch(team, team.empty, self.shape, self.dtype, batch)

    def zeros(self, *, batch: int | Sequence[int] = ()) -> Array:
        """Allocate a symmetric array of zeros for this rank's block and its ghosts. Collective over the team.

        Parameters
        ----------
        batch : int or sequence of int, optional
            As for `empty`, which also lists the errors.

        Returns
        -------
        array
            An `xp` array of shape `(*batch, *shape)`.
        """
        team = self.layout.team
        return allocate_batch(team, team.zeros, self.shape, self.dtype, batch)

    def update(self, a: Array | tuple[Array, ...], stream: Any = None) -> None:
        """Fill the ghosts, edges and corners included, with the cells that they mirror. Collective.

        `a` is then this rank's window on `numpy.pad(whole, width, "wrap")`. Ghosts beyond a non-periodic end stay as
        they were.

        Parameters
        ----------
        a : array or tuple of arrays
            Of the halo's dtype and shape, after any leading axes, which must be the same on every rank. It may have
            any strides. One from `empty` or `zeros` is fastest. The arrays of a tuple have leading axes and strides of
            their own, and must not overlap. They move in one exchange, which saves latency. Within a node, those
            that are faster so go straight to the neighbours instead.
        stream : Stream, optional
            The call is ordered on it. By default the current stream.

        Raises
        ------
        TypeError, ValueError, ClosedError
            On the rank whose array is bad, or whose halo is closed. Nothing is cast.
        MismatchError
            On the other ranks then, and on all if they disagree. Some ghosts may have been filled. The team stays
            usable.

        Examples
        --------
        >>> layout = shmem.Layout(world, (6, 6), (0, 0))
        >>> halo = shmem.Halo(layout, 2, "float32")
        >>> velocity = halo.zeros(batch=2)
        >>> velocity[halo.interior] = 1
        >>> halo.update(velocity)
        >>> bool((velocity == 1).all())
        True
        >>> pressure = halo.zeros()
        >>> halo.update((velocity, pressure))
        """
        self._run(_UPDATE, self._owner, a, None, None, stream, self._prepare)

    def iupdate(self, a: Array | tuple[Array, ...], stream: Any = None) -> Request[None]:
        """Start an `update` without waiting for any rank. Collective.

        Parameters
        ----------
        a : array or tuple of arrays
            As for `update`, which also lists the errors. Until the request is over, you may only read its interior.
        stream : Stream, optional
            The exchange begins after its earlier work, and runs on `device.high`.

        Returns
        -------
        Request

        Examples
        --------
        >>> halo = shmem.Halo(shmem.Layout(world, (8,), (0,)), 1, "float64")
        >>> a = halo.zeros()
        >>> a[halo.interior] = 3
        >>> request = halo.iupdate(a)
        >>> doubled = 2 * a[halo.interior]
        >>> request.wait()
        >>> float(a[0])
        3.0
        """
        return request.start(self._state, Op.UPDATE, self._owner, a, None, None, stream, self._prepare)

    def accumulate(self, a: Array | tuple[Array, ...], stream: Any = None) -> None:
        """Add each ghost to the cell that it mirrors: the adjoint of `update`. Collective.

        Ghosts stay as they were, and those beyond a non-periodic end are added nowhere. The order of the sums is
        fixed, so the same input gives the same bits.

        Parameters
        ----------
        a, stream
            As for `update`.

        Raises
        ------
        TypeError, ValueError, ClosedError, MismatchError
            As for `update`, and a `TypeError` if the dtype is not a number. After a `MismatchError`, the cells that
            ghosts mirror are undefined.

        Examples
        --------
        >>> layout = shmem.Layout(world, (8,), (0,))
        >>> halo = shmem.Halo(layout, 1, "int64")
        >>> a = halo.zeros()
        >>> a[0] = world.rank == 0  # left of the first cell
        >>> halo.accumulate(a)
        >>> layout.gather(a[halo.interior]).tolist()
        [0, 0, 0, 0, 0, 0, 0, 1]
        """
        self._run(_ACCUMULATE, self._owner, a, None, None, stream, self._prepare)

    def deposit(
        self,
        a: Array,
        x: Array,
        weights: Any = 1,
        *,
        order: int = 2,
        derivative: Sequence[int] | None = None,
        stream: Any = None,
    ) -> None:
        """Add the particles of all ranks to the interior of a padded array. Collective over the team.

        Each spreads its weight over the nearest points with a B-spline. What falls on a ghost goes to the cell that
        this mirrors, and what falls beyond a wall is dropped. The host waits until all positions are known to be good.

        Parameters
        ----------
        a : array
            As for `update`, with real or complex floats of either precision. It is not cleared first. Its ghosts are
            scratch, and those beyond a wall end as zeros.
        x : array of float32 or float64
            This rank's positions, of shape `(n, ndim)`, in cells: point i lies at i. There may be 1 to 3 dimensions. A
            particle may lie wherever its cloud fits this rank's block and ghosts, in any periodic image. For those
            that `layout.locate` gives to this rank, orders 1 and 2 need a width of 1, and the others of 2.
        weights : scalar or array, default 1
            An array has the halo's dtype, and shape `(n, *batch)` for the leading axes of `a`.
        order : int, default 2
            1 is the nearest point, 2 cloud-in-cell, 3 the triangular cloud and 4 the cubic B-spline.
        derivative : sequence of int, optional
            How often the clouds are differentiated by each coordinate of `x`. With one 1, it deposits dipoles.
        stream : Stream, optional
            The call is ordered on it. By default the current stream.

        Raises
        ------
        TypeError, ValueError, ClosedError
            On the rank whose argument is bad. A position that does not fit, or is not finite, is a `ValueError` that
            names its row.
        MismatchError
            On the other ranks then, and on all if they disagree. No rank's `a` has changed, and the team stays usable.

        Examples
        --------
        >>> layout = shmem.Layout(world, (8,), (0,))
        >>> halo = shmem.Halo(layout, 1, "float64")
        >>> x = world.device.xp.array([[2.25], [-0.5]])
        >>> density = halo.zeros()
        >>> halo.deposit(density, x[layout.locate(x) == world.rank])
        >>> layout.gather(density[halo.interior]).tolist()
        [0.5, 0.0, 0.75, 0.25, 0.0, 0.0, 0.0, 0.5]
        """
        entry.run(
            self._state, Op.DEPOSIT, stream, lambda call: self._clouds(call, a, x, order, derivative).deposit(weights)
        )

    def interpolate(
        self,
        a: Array,
        x: Array,
        *,
        order: int = 2,
        derivative: Sequence[int] | None = None,
        gradient: bool = False,
        out: Array | None = None,
        stream: Any = None,
    ) -> Array:
        """Update the ghosts of a padded array, and return its values at the particles. Collective over the team.

        It is the adjoint of `deposit`. Beyond a wall it reads what the ghosts hold, so fill those over the whole padded
        face, corners included. The host waits for the result.

        Parameters
        ----------
        a, x, order, derivative, stream
            As for `deposit`. The interior of `a` is only read.
        gradient : bool, default False
            Return the derivatives of the values by `x` instead, per cell. Where they jump, it is those from above.
        out : array, optional
            Takes the result, with any strides.

        Returns
        -------
        array
            `out`, or a new `xp` array, of the halo's dtype. Its shape is `(n, *batch)`, or with `gradient`
            `(n, *batch, ndim)`.

        Raises
        ------
        TypeError, ValueError, ClosedError, MismatchError
            As for `deposit`, but ghosts may have been filled.

        Examples
        --------
        >>> layout = shmem.Layout(world, (8,), (0,))
        >>> halo = shmem.Halo(layout, 1, "float64")
        >>> a = halo.zeros()
        >>> a[halo.interior] = 10 * layout.indices()[0]
        >>> x = layout.indices()[0][:, None] + 0.5
        >>> layout.gather(halo.interpolate(a, x)).tolist()
        [5.0, 15.0, 25.0, 35.0, 45.0, 55.0, 65.0, 35.0]
        """
        return entry.run(
            self._state,
            Op.INTERPOLATE,
            stream,
            lambda call: self._clouds(call, a, x, order, derivative).interpolate(gradient, out),
        )

    def _clouds(self, call: Call, a: object, x: object, order: object, derivative: object) -> Clouds:
        call.stay()
        return Clouds(call, self._open_ghosts(), self._reaches, self._take(call, a, "a"), x, order, derivative)

    @functools.cached_property
    def _reaches(self) -> tuple[Reach, ...]:
        axes = zip(self.layout.slices, self.width, self.layout.global_shape, self.periodic, strict=True)
        return tuple(Reach(own.start - w, own.stop + w, n if periodic else 0) for own, w, n, periodic in axes)

    def _open_ghosts(self) -> Ghosts:
        if self._ghosts is None:
            raise ClosedError("the halo has been closed")
        return self._ghosts

    def _prepare(self, call: Call, a: object, *_: object) -> Steps[None]:
        ghosts = self._open_ghosts()
        if isinstance(a, list):
            raise TypeError("a must be an array or a tuple of arrays, not a list. Pass tuple(a)")
        # The entry repeats the call on the tuple's own items, whatever a subclass yields.
        values = {f"a[{i}]": each for i, each in enumerate(tuple.__iter__(a))} if isinstance(a, tuple) else {"a": a}
        given = {name: self._take(call, value, name) for name, value in values.items()}
        for first, second in itertools.combinations(given, 2):
            if given[first].overlaps(given[second]):
                raise ValueError(f"{first} and {second} overlap in memory. Pass separate arrays, and each only once")
        buffers, forms = [], []
        for name, each in given.items():
            buffers.append(buffer := call.reach(each, written=True))
            if call.op == Op.ACCUMULATE:
                self._check_addable(buffer.array, name)
            batch = buffer.array.shape[: -len(self.shape)]
            forms.append(Form.of(self.dtype, batch, buffer.array.strides, buffer.address))
        program = ghosts.program(call, call.op, forms)
        return call.play(program, buffers[0] if buffers else None, None, *buffers[1:])

    def _take(self, call: Call, value: object, name: str) -> Buffer:
        given = call.take(value, name, written=True)
        if not is_same_type(given.dtype, self.dtype):
            label = dtype_label(given.dtype)
            raise TypeError(f"{name} has dtype {label}, but {self.dtype} is expected. Nothing is cast")
        if given.array.shape[-len(self.shape) :] != self.shape:
            raise ValueError(
                f"{name} has shape {given.array.shape}, but it must end in {self.shape}: this rank's block of "
                f"{self.layout.shape} with {self.width} ghosts on each side. halo.empty() makes such an array"
            )
        return given

    def _check_addable(self, array: Array, name: str) -> None:
        dtype = self.dtype
        if dtype.kind not in "biufc":
            raise TypeError(f"values of dtype {dtype_label(dtype)} cannot be added")
        if self._state.backend.cupy and (dtype.char in "gG" or not dtype.isnative):
            raise TypeError(f"a GPU cannot add values of dtype {dtype}")
        if self._state.backend.cupy and isinstance(array, np.ndarray) and not array.flags.aligned:
            raise ValueError(f"{name} is not aligned, so a GPU cannot add to it. Pass a copy")

    def close(self) -> None:
        """Free the halo's buffers. Idempotent, and waits for nobody. Arrays stay valid, and requests finish."""
        self._ghosts = None
        self._state.cache.forget(self._owner)

    _discard = close

    def __enter__(self) -> Halo:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
