"""What a rank says about its call in the handshake."""

from __future__ import annotations

import enum
import functools
import hashlib
from typing import Any, NamedTuple

import numpy as np

from shmem._device.dlpack import STAND_INS, lacking_name

REDUCTIONS = {name: number for number, name in enumerate(("sum", "prod", "min", "max", "and", "or", "xor"))}
_HASHED = 1 << 63


class Op(enum.IntEnum):
    """The collective operations. An envelope has 0 for none."""

    SYNC = 1
    ALLTOALL = enum.auto()
    ALLREDUCE = enum.auto()
    ALLTOALLV = enum.auto()
    RECEIVE_COUNTS = enum.auto()
    BROADCAST = enum.auto()
    ALLGATHER = enum.auto()
    REDUCE_SCATTER = enum.auto()
    MIGRATE = enum.auto()
    MAKE_MIGRATION = enum.auto()
    MIGRATE_FORWARD = enum.auto()
    MIGRATE_BACKWARD = enum.auto()
    ALLOCATE = enum.auto()
    FREE = enum.auto()
    TRIM = enum.auto()
    SPLIT = enum.auto()
    CLOSE = enum.auto()
    LAYOUT = enum.auto()
    SELECT = enum.auto()
    GATHER = enum.auto()
    SCATTER = enum.auto()
    SAVE = enum.auto()
    LOAD = enum.auto()
    MAKE_TRANSPOSE = enum.auto()
    TRANSPOSE = enum.auto()
    MAKE_HALO = enum.auto()
    UPDATE = enum.auto()
    ACCUMULATE = enum.auto()
    DEPOSIT = enum.auto()
    INTERPOLATE = enum.auto()
    PLAN = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    CONVOLVE = enum.auto()
    FUSED = enum.auto()
    PROFILE = enum.auto()
    CLOSE_PLAN = enum.auto()
    RESAMPLE = enum.auto()

    @property
    def label(self) -> str:
        """What messages call it."""
        return LABELS[self]


LABELS: dict[int, str] = {op: op.name.lower() for op in Op} | {
    Op.SYNC: "sync or barrier",
    Op.MAKE_MIGRATION: "making a migration",
    Op.MIGRATE_FORWARD: "forward migration",
    Op.MIGRATE_BACKWARD: "backward migration",
    Op.ALLOCATE: "allocation",
    Op.LAYOUT: "Layout.from_slices",
    Op.SELECT: "Layout.select",
    Op.MAKE_TRANSPOSE: "making a transpose",
    Op.MAKE_HALO: "making a halo",
    Op.UPDATE: "halo update",
    Op.ACCUMULATE: "halo accumulate",
    Op.DEPOSIT: "halo deposit",
    Op.INTERPOLATE: "halo interpolate",
    Op.PLAN: "making a plan",
    Op.FORWARD: "forward FFT",
    Op.BACKWARD: "backward FFT",
    Op.FUSED: "fused function",
    Op.CLOSE_PLAN: "closing a plan",
}

BLOCKING = frozenset(
    (
        *(Op.ALLOCATE, Op.FREE, Op.TRIM, Op.SPLIT, Op.LAYOUT, Op.MAKE_TRANSPOSE, Op.MAKE_HALO, Op.PLAN, Op.PROFILE),
        *(Op.RECEIVE_COUNTS, Op.MIGRATE, Op.MAKE_MIGRATION, Op.GATHER, Op.SCATTER, Op.SAVE, Op.LOAD),
        *(Op.SELECT, Op.DEPOSIT, Op.INTERPOLATE),
    )
)
"""The host waits for these on every route, and so does a rank that refuses one, to tell the others why."""


HANDS_TO_HOST = frozenset(
    (Op.RECEIVE_COUNTS, Op.MIGRATE, Op.MAKE_MIGRATION, Op.GATHER, Op.SAVE, Op.DEPOSIT, Op.INTERPOLATE)
)
"""The host reads what these are given, so they first wait for the verdicts on the calls before them."""

AMONG_NEIGHBOURS = frozenset((Op.UPDATE, Op.ACCUMULATE))

REQUEST = 1 << max(Op).bit_length()
"""The kind of a call is its operation, plus this if it is made as a request."""


class Flag:
    """As in native/common/protocol.h. Plain integers, because enum arithmetic is slow."""

    BAD = 1
    ASKS = 2
    CONTINUES = 4
    AWAITED = 8
    BOUNCES = 16
    STREAMING = 32
    AMONG_NEIGHBOURS = 64
    REVOKES = 128
    OUT_OF_MEMORY = 256
    OTHER_CAUSE = 512
    TAGGED = 1024
    ABSENT = 2048
    LEAVES = 4096
    DIFFERS = 8192
    FOLLOWED = 16384
    OF_HALO = 32768


class Signature(NamedTuple):
    op: int
    dtype: int = 0
    size: int = 0
    argument: int = 0
    """The root, the reduction, or a fingerprint of a plan."""


def fingerprint(*values: object) -> int:
    """63 bits that are the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=8).digest(), "little") >> 1


def dtype_name(dtype: np.dtype[Any]) -> str:
    """The same for dtypes that are equal, however they were spelt."""
    if name := lacking_name(dtype):
        return name
    if dtype.subdtype:
        return f"{dtype_name(dtype.base)}{dtype.shape}"
    if dtype.names is None or dtype.fields is None:
        return str(dtype)
    fields = (f"{name}: {dtype_name(dtype.fields[name][0])} at {dtype.fields[name][1]}" for name in dtype.names)
    return f"({', '.join(fields)}; {dtype.itemsize} bytes)"


_hashed_names = {fingerprint(name) | _HASHED: name for name in map(dtype_name, STAND_INS.values())}
"""By their codes: the dtypes that this rank has used, and those that it can name without that."""


def quick_dtype_code(dtype: np.dtype[Any]) -> int:
    """Structured dtypes are left to Python, which looks for views of some fields."""
    return 0 if dtype.names and not lacking_name(dtype) else dtype_code(dtype)


@functools.lru_cache(maxsize=64)
def dtype_code(dtype: np.dtype[Any]) -> int:
    """The dtype's own short name where that says everything. 0 for one that cannot move."""
    if dtype.hasobject:
        return 0
    if dtype.kind == "V" or lacking_name(dtype) or len(dtype.str) > 8:
        code = fingerprint(dtype_name(dtype)) | _HASHED
        _hashed_names[code] = dtype_name(dtype)
        return code
    return int.from_bytes(dtype.str.encode(), "little")


def dtype_of_code(code: int) -> np.dtype[Any] | None:
    """None where the code is only a fingerprint."""
    if not code or code & _HASHED:
        return None
    return np.dtype(code.to_bytes(8, "little").rstrip(b"\0").decode())


def name_of_code(code: int) -> str:
    """Of another rank's dtype, as far as this one can tell."""
    dtype = dtype_of_code(code)
    return str(dtype) if dtype is not None else _hashed_names.get(code, f"compound dtype {code % 0x10000:04x}")[:200]
