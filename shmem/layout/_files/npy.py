"""The header of a `.npy` file, which NumPy writes and parses."""

from __future__ import annotations

import io
import math
import os
import textwrap
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as numpy_format
from numpy.typing import NDArray

_format: Any = numpy_format  # NumPy's stubs for it are incomplete
_VERSIONS = (1, 0), (2, 0), (3, 0)
_LONGEST_HEADER = 1 << 20
_OTHER_FORMATS = {
    b"PK": "a zip or .npz archive. Extract the .npy file from it",
    b"\x89HDF": "an HDF5 file. Read it with h5py and layout.slices",
    b"\x80": "a pickle, which shmem never loads",
}


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran_order: bool
    offset: int
    """Where the data begins."""

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize


class _FirstWrite(Exception):
    """A file that stops its writer, by raising what is first written to it."""

    def write(self, header: bytes) -> None:
        raise _FirstWrite(header)


def encode(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    """The bytes that `numpy.save` puts before a C-ordered array.

    NumPy has no function that writes just a header of version 3. So it saves an array without memory, and is stopped.
    """
    hollow = np.broadcast_to(np.empty((), dtype), shape)
    for version in _VERSIONS:
        try:
            _format.write_array(_FirstWrite(), hollow, version, allow_pickle=False)
        except _FirstWrite as written:
            return bytes(written.args[0])
        except ValueError as error:
            reason = error
    raise TypeError(f"a .npy file cannot hold this dtype: {reason}")


def as_stored(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """What a header says for this dtype, in native byte order. bfloat16, for one, is stored as two plain bytes."""
    stored: np.dtype[Any] = _format.descr_to_dtype(_format.dtype_to_descr(dtype))
    return stored.newbyteorder("=")


def read(file: BinaryIO) -> Header:
    """The header of a complete file of plain data. A `ValueError` continues the sentence 'The file ...'."""
    size, start = os.fstat(file.fileno()).st_size, file.read(12)
    if not start:
        raise ValueError("is empty")
    if not start.startswith(_format.MAGIC_PREFIX[: len(start)]):
        kind = next((f" but {text}" for magic, text in _OTHER_FORMATS.items() if start.startswith(magic)), "")
        raise ValueError(f"is not a .npy file{kind}")
    version = tuple(start[6:8])
    if len(start) == 12 and version not in _VERSIONS:
        raise ValueError(f"has .npy version {version[0]}.{version[1]}, and only 1.0 to 3.0 are known")
    prefix = 10 if version == (1, 0) else 12
    length = int.from_bytes(start[8:prefix], "little")
    if size < prefix + length:
        raise ValueError(f"is truncated: it ends within its header, after {size} bytes")
    if length > _LONGEST_HEADER:
        raise ValueError(f"has a header of {length} bytes, and the limit is {_LONGEST_HEADER}")
    file.seek(prefix)
    text = file.read(length)
    try:
        # NumPy has no reader for version 3 either. That differs only in being UTF-8, so escapes make it version 2.
        text = text.decode("utf-8" if version == (3, 0) else "latin-1").encode("ascii", "backslashreplace")
        stream = io.BytesIO(len(text).to_bytes(4, "little") + text)
        shape, fortran_order, dtype = _format.read_array_header_2_0(stream, max_header_size=len(text))
    except Exception as error:  # Python's parser has many ways to refuse
        raise ValueError(f"has a damaged header ({textwrap.shorten(str(error), 200)})") from None
    if len(shape) > 32 or not all(0 <= n < 1 << 63 for n in shape) or dtype.shape:
        raise ValueError("has a damaged header (its shape is impossible)")
    header = Header(tuple(map(int, shape)), dtype, fortran_order, prefix + length)
    if dtype.hasobject:
        raise ValueError("holds pickled Python objects, which shmem never loads")
    if size < header.end:
        promised = header.end if header.end < 1 << 63 else "more than any file holds"
        raise ValueError(f"is truncated: it has {size} bytes, and its header promises {promised}")
    return header


def convert_byte_order(array: NDArray[Any], stored: np.dtype[Any]) -> None:
    """In place: the array holds bytes in the order of `stored`, and must hold them in that of its own dtype."""
    if stored.names:
        for name in stored.names:
            convert_byte_order(array[name], stored[name].base)
    elif stored.isnative != array.dtype.isnative:
        array.byteswap(inplace=True)
