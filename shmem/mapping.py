"""A host array as the device sees it: in place where the hardware allows, otherwise a replica."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import numpy as np

from shmem import _host, _settings
from shmem._device import labelled, memory
from shmem._device.arrays import Array, Buffer, check_writable
from shmem._device.backends import Backend, GpuBackend
from shmem._device.backends.base import Properties
from shmem.errors import ClosedError, DeviceError


def obstacle(properties: Properties) -> str | None:
    """Why such a device cannot use a host array in place."""
    if not properties.integrated:
        return f"{properties.name} is not an integrated GPU"
    if not properties.pageable_access:
        return f"{properties.name} has no access to pageable memory (on AMD, set HSA_XNACK=1)"
    return None


@functools.cache
def _warn_once(text: str) -> None:
    warnings.warn(text, RuntimeWarning, stacklevel=4)


class Mapping:
    """A NumPy array as the device sees it: its own memory, or a replica. Made by `Device.map`.

    Call `to_device` and `to_host` in both cases, and the program is right in both. No method is
    collective. After `close`, they raise `ClosedError`.

    Attributes
    ----------
    zero_copy : bool
        Whether `array` is the host array's own memory.

    Examples
    --------
    >>> values = np.arange(3.0)
    >>> with world.device.map(values) as mapping:
    ...     mapping.array[...] *= 2
    ...     mapping.to_host()
    >>> values.tolist()
    [0.0, 2.0, 4.0]
    """

    def __init__(self, backend: Backend, host_array: Array, zero_copy: bool | None) -> None:
        if not isinstance(host_array, np.ndarray):
            raise TypeError(f"map takes a NumPy array, not {type(host_array).__name__}")
        self._backend = backend
        self._host: Buffer | None = backend.buffer(host_array, "host_array")
        asked = bool(_settings.switch("SHMEM_ZERO_COPY") if zero_copy is None else zero_copy)
        reason = obstacle(backend.properties)
        if reason is None and not host_array.flags.writeable:
            reason = "the array is read-only"
        if asked and reason:
            _warn_once(f"zero-copy mapping is not possible, so a replica is kept: {reason}")
        self.zero_copy = asked and reason is None
        if self.zero_copy:
            self._array = self._alias(self._host)
        else:
            self._array = memory.empty(backend, host_array.shape, host_array.dtype, "device")
            self.to_device()

    def _alias(self, host: Buffer) -> Array:
        backend, array = self._backend, host.array
        if not isinstance(backend, GpuBackend):
            return labelled.label(array.view(), host.dtype)
        low, nbytes = host.span()
        if nbytes:
            try:
                backend.native.advise_coarse_grain(backend.index, host.pointer + low, nbytes)
            except DeviceError as error:
                _warn_once(f"mapped memory stays fine-grained, which is correct but slower: {error}")
            _host.advise_huge_pages(host.pointer + low, nbytes)
        return backend.view("device", host.address or host.pointer, array.shape, host.dtype, array.strides, array)

    def _open(self, operation: str) -> Buffer:
        if self._host is None:
            raise ClosedError(f"{operation}: the mapping has been closed")
        self._backend.check_open(operation)
        return self._host

    @property
    def array(self) -> Array:
        """The array of `Device.xp` to compute with. It starts equal to the host array."""
        self._open("Mapping.array")
        return self._array

    def to_device(self, stream: Any = None) -> None:
        """Give `array` the values of the host array.

        Parameters
        ----------
        stream : stream, optional
            The copy is queued on it. Without one, the call blocks.
        """
        host = self._open("Mapping.to_device")
        if not self.zero_copy:
            memory.copy(self._backend, self._array, host.array, stream)

    def to_host(self, stream: Any = None) -> None:
        """Wait for a stream's work, and give the host array the values of `array`.

        Parameters
        ----------
        stream : stream, optional
            By default the current one.

        Raises
        ------
        ValueError
            If the host array is read-only.
        """
        host, backend = self._open("Mapping.to_host"), self._backend
        if not self.zero_copy:
            check_writable(host.array, "Mapping.to_host: the host array")
            memory.copy(backend, host.array, self._array, stream)
        backend.finish(backend.stream(stream))
        backend.raise_faults()

    def close(self) -> None:
        """End the mapping, without copying anything back. With `zero_copy` it first waits for the device."""
        if self._host is not None and self.zero_copy:
            self._backend.synchronize()
        self._host = self._array = None

    def __enter__(self) -> Mapping:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
