"""What the plugins for two and three dimensions share. fluidfft fixes the names of methods and arguments."""

from __future__ import annotations

import functools
import math
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from fluiddyn.util import mpi
from fluidfft import empty_aligned

import shmem
from shmem import Array

Shape = tuple[int, ...]


@functools.cache
def world() -> shmem.Team:
    """Return the team of all FFT objects: the ranks that fluidsim counts, on the host, where its arrays are.

    fluidfft never closes an object, so the team stays open until the process ends.
    """
    return shmem.init(mpi.comm if mpi.nb_proc > 1 else shmem.system.MPI.COMM_SELF, backend="host")


def _filled(shape: Shape, dtype: type, value: complex | None) -> Array:
    array = empty_aligned(shape, dtype)
    if value is not None:
        array.fill(value)
    return array


def plain(array: Array) -> Array:
    """fluidsim's state is of a subclass of NumPy's array, and native code repeats only calls on plain ones."""
    return np.asarray(array) if isinstance(array, np.ndarray) and not np.ma.isMaskedArray(array) else array


class BaseFFT:
    """A real transform in double precision, with the interface that fluidfft's operators use.

    X is physical space, and K spectral space. `loc` means this rank's block, and `seq` the whole array.

    Attributes
    ----------
    plan : shmem.fft.Plan
        The plan that computes the transforms. Its axes are in the order of physical space.
    comm, rank, nb_proc
        The team's communicator, this rank's number, and how many ranks there are.
    """

    _numpy_api = np

    def __init__(self, plan: shmem.fft.Plan, order: Shape) -> None:
        """`order` has the plan's axis for each axis of fluidfft's spectrum."""
        self.plan, self._order = plan, order
        self.comm, self.rank, self.nb_proc = plan.team.comm, plan.team.rank, plan.team.size
        self._weights = plan.weights().ravel()
        if 0 in (*plan.input.shape, *plan.output.shape):
            warnings.warn(
                f"rank {self.rank} of {self.nb_proc} has an empty block of the grid {plan.shape} or of its spectrum. "
                "The transforms are right, but parts of fluidsim raise an error on such a rank. Use fewer ranks",
                RuntimeWarning,
                stacklevel=3,
            )

    def _in_order(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(values[axis] for axis in self._order)

    def get_short_name(self) -> str:
        """Return the name that fluidfft's benchmark prints."""
        return type(self).__name__.lower()

    def get_shapeX_seq(self) -> Shape:
        """Return the shape of the whole field."""
        return self.plan.input.global_shape

    def get_shapeX_loc(self) -> Shape:
        """Return the shape of this rank's block of the field."""
        return self.plan.input.shape

    def get_shapeK_seq(self) -> Shape:
        """Return the shape of the whole spectrum."""
        return self._in_order(self.plan.output.global_shape)

    def get_shapeK_loc(self) -> Shape:
        """Return the shape of this rank's block of the spectrum."""
        return self._in_order(self.plan.output.shape)

    def get_local_size_X(self) -> int:
        """Return the number of points in this rank's block of the field."""
        return math.prod(self.plan.input.shape)

    def get_seq_indices_first_X(self) -> Shape:
        """Return where this rank's block of the field starts."""
        return tuple(part.start for part in self.plan.input.slices)

    def get_seq_indices_first_K(self) -> Shape:
        """Return where this rank's block of the spectrum starts."""
        return self._in_order(tuple(part.start for part in self.plan.output.slices))

    def get_k_adim_loc(self) -> tuple[Array, ...]:
        """Return this rank's integer wavenumbers along each axis of the spectrum. A Nyquist wavenumber is positive."""
        lines = zip(self.plan.wavenumbers(), self.plan.shape, strict=True)
        return self._in_order(tuple(np.where(2 * k == -n, -k, k).ravel() for k, n in lines))

    def create_arrayX(self, value: float | None = None, shape: Shape | None = None) -> Array:
        """Return a real array that is filled with `value`, if given. By default its `shape` is that of a block."""
        return _filled(self.get_shapeX_loc() if shape is None else shape, np.float64, value)

    def create_arrayK(self, value: complex | None = None, shape: Shape | None = None) -> Array:
        """Return a complex array that is filled with `value`, if given. By default its `shape` is that of a block."""
        return _filled(self.get_shapeK_loc() if shape is None else shape, np.complex128, value)

    def fft_as_arg(self, fieldX: Array, fieldK: Array) -> None:
        """Write the spectrum of `fieldX`, divided by the number of points, to `fieldK`. Collective."""
        self.plan.forward(plain(fieldX), plain(fieldK))

    def ifft_as_arg(self, fieldK: Array, fieldX: Array) -> None:
        """Write the field whose spectrum is `fieldK` to `fieldX`. Collective."""
        self.plan.backward(plain(fieldK), plain(fieldX))

    def ifft_as_arg_destroy(self, fieldK: Array, fieldX: Array) -> None:
        """Like `ifft_as_arg`. It may overwrite `fieldK`, but would gain nothing by that."""
        self.ifft_as_arg(fieldK, fieldX)

    def fft(self, fieldX: Array) -> Array:
        """Return the spectrum of `fieldX` as a new array. Collective."""
        fieldK = self.create_arrayK()
        self.fft_as_arg(fieldX, fieldK)
        return fieldK

    def ifft(self, fieldK: Array) -> Array:
        """Return the field whose spectrum is `fieldK` as a new array. Collective."""
        fieldX = self.create_arrayX()
        self.ifft_as_arg(fieldK, fieldX)
        return fieldX

    def _total(self, block: Array, shape: Shape, local_sum: Callable[[Array], complex]) -> Any:
        """Add up `local_sum(block)` over the ranks. All raise if the block of any has not the `shape` that it must."""
        block = np.asarray(block)
        fits = block.shape == shape
        sums = np.array([local_sum(block) if fits else 0, not fits], np.complex128)
        self.plan.team.allreduce(sums, sums)
        total, misfits = sums.tolist()
        if not fits:
            raise ValueError(f"the array has shape {block.shape}, but this rank's block has {shape}")
        if misfits:
            raise shmem.MismatchError("another rank passed an array that has not the shape of its block")
        return total if np.iscomplexobj(block) else total.real

    def sum_wavenumbers(self, fieldK: Array) -> Any:
        """Return the sum of `fieldK` over all modes. One whose conjugate is not stored counts twice. Collective."""
        others = tuple(place for place, axis in enumerate(self._order) if axis != len(self._order) - 1)
        return self._total(fieldK, self.get_shapeK_loc(), lambda block: (block.sum(others) * self._weights).sum())

    def compute_energy_from_X(self, fieldX: Array) -> float:
        """Return half the mean square of `fieldX`. Collective."""
        squares = self._total(fieldX, self.get_shapeX_loc(), lambda block: np.square(block).sum())
        return float(squares / (2 * math.prod(self.plan.shape)))

    def compute_energy_from_K(self, fieldK: Array) -> float:
        """Return half the mean square of the field whose spectrum is `fieldK`. Collective."""
        return float(self.sum_wavenumbers(np.abs(fieldK) ** 2) / 2)

    def gather_Xspace(self, ff_loc: Array, root: int | None = None) -> Array | None:
        """Return the whole field of the blocks `ff_loc`: on all ranks, or on `root` and None elsewhere. Collective."""
        return self.plan.input.gather(ff_loc, root)

    def scatter_Xspace(self, ff_seq: Array | None, root: int | None = 0) -> Array:
        """Return this rank's block of the field `ff_seq` on `root`, as float64. None means rank 0. Collective."""
        block = self.plan.input.scatter(ff_seq, 0 if root is None else root)
        return block.astype(np.float64)  # a copy, so that fluidsim holds no symmetric memory

    def run_tests(self) -> int:
        """Check a round trip and its energy. Return 1, or raise `AssertionError` on all ranks. Collective."""
        field = self.plan.input.normal(0)
        spectrum = self.fft(field)
        energy, error = self.compute_energy_from_X(field), self.compute_energy_from_X(self.ifft(spectrum) - field)
        if not (error <= 1e-24 * energy and math.isclose(self.compute_energy_from_K(spectrum), energy)):
            raise AssertionError(f"{self.plan} does not keep a random field or its energy")
        return 1

    def run_benchs(self, nb_time_execute: int = 10) -> tuple[float, ...]:
        """Return the mean seconds of `nb_time_execute` transforms, forward and backward. Collective."""
        field, spectrum, seconds = self.create_arrayX(1), self.create_arrayK(), []
        for transform, arrays in (self.fft_as_arg, (field, spectrum)), (self.ifft_as_arg, (spectrum, field)):
            self.plan.team.barrier()
            start = time.perf_counter()
            for _ in range(nb_time_execute):
                transform(*arrays)
            seconds.append((time.perf_counter() - start) / nb_time_execute)
        return tuple(seconds)
