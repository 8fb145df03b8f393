"""Why a call failed: each rank's account of it, and the one error that all ranks make of those."""

from __future__ import annotations

import enum
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmem import _host
from shmem._comm.group import Group
from shmem._protocol.schedule import Schedule, bytes_by_peer
from shmem._protocol.signature import (
    AMONG_NEIGHBOURS,
    LABELS,
    REDUCTIONS,
    Flag,
    Op,
    Signature,
    dtype_of_code,
    name_of_code,
)
from shmem._waiting.progress import Steps
from shmem.errors import Error, MismatchError, OutOfMemoryError, agreed, contrast, name_ranks

_PAIRS_SHOWN = 4


class Cause(enum.Enum):
    """Why a rank could not make its part of a call, as messages say it."""

    ARGUMENT = "passed a bad argument"
    MEMORY = "ran out of memory"
    ARITHMETIC = "met a floating-point error"
    BUG = "met a bug in shmem"
    OTHER = "failed"


class Refusal(NamedTuple):
    cause: Cause
    text: str
    """The error in words. The exception itself would keep the caller's frames, and so its arrays, alive."""

    @classmethod
    def of(cls, cause: Cause, error: BaseException) -> Refusal:
        return cls(cause, textwrap.shorten(f"{type(error).__name__}: {error}"[:2000], 600))

    @classmethod
    def in_flags(cls, flags: int, op: int = 0) -> Refusal | None:
        """As far as an envelope tells it. `op` is the refused call, if that may be another than this rank's."""
        cause = Cause.MEMORY if flags & Flag.OUT_OF_MEMORY else Cause.OTHER if flags & Flag.OTHER_CAUSE else None
        text = f"in {Op(op).label}; see its own error" if op else "see its own error"
        return cls(cause or Cause.ARGUMENT, text) if flags & Flag.BAD else None

    @property
    def flags(self) -> int:
        return Flag.BAD | {Cause.ARGUMENT: 0, Cause.MEMORY: Flag.OUT_OF_MEMORY}.get(self.cause, Flag.OTHER_CAUSE)


class Account(NamedTuple):
    """One rank's side of a failed call."""

    signature: Signature
    detail: str = ""
    """Says in words what the signature's fingerprint stands for."""
    refusal: Refusal | None = None
    revokes: bool = False
    """The rank has raised, perhaps in an earlier call, and is no longer there."""
    tag: int = 0
    """If not 0, it stands for the call whose derivative this is."""
    dtype: str = ""
    """The name of the signature's dtype, which other ranks may not know."""

    @classmethod
    def in_envelope(cls, signature: Sequence[int], flags: int) -> Account | None:
        """None for the empty envelope of a rank that was not heard."""
        told, revokes = Signature(*signature), bool(flags & Flag.REVOKES)
        if flags & Flag.ABSENT or not (told.op or revokes):
            return None
        if flags & Flag.TAGGED:
            return cls(told._replace(argument=0), "", Refusal.in_flags(flags), revokes, told.argument)
        return cls(told, "", Refusal.in_flags(flags, told.op * revokes), revokes)


class Unmatched(NamedTuple):
    """The senders whose bytes a rank did not expect."""

    total: int
    first: list[tuple[int, int, int]]
    """The sender, its bytes, and those expected."""

    @classmethod
    def between(cls, sent: Sequence[int], expected: Mapping[int, int]) -> Unmatched:
        pairs = [(peer, n, expected.get(peer, 0)) for peer, n in enumerate(sent) if n != expected.get(peer, 0)]
        return cls(len(pairs), pairs[:_PAIRS_SHOWN])


class _PeerFloatingPointError(MismatchError, FloatingPointError):
    """Another rank met a floating-point error in a collective call."""


def trade_counts(group: Group, operation: str, schedule: Schedule) -> Steps[NDArray[np.int64]]:
    """The bytes that each rank sends here."""
    sent, totals = np.zeros(group.size, np.int64), bytes_by_peer(schedule.sends)
    sent[list(totals)] = list(totals.values())
    received = np.empty_like(sent)
    yield from group.call(operation, group.comm.Ialltoall, sent, received)
    return received


def investigate(group: Group, operation: str, account: Account, schedule: Schedule) -> Steps[Error]:
    """Collective, once every rank knows that the call has failed. No rank ever holds the counts of all pairs."""
    accounts = yield from group.gather(operation, account._replace(dtype=name_of_code(account.signature.dtype)))
    title = _title(operation, group.size)
    if error := _explain_calls(accounts, title):
        return error
    sent = yield from trade_counts(group, operation, schedule)
    unmatched = yield from group.gather(operation, Unmatched.between(sent.tolist(), bytes_by_peer(schedule.receives)))
    return _explain_counts(title, account.signature, group.size, dict(enumerate(unmatched)))


def explain_envelopes(heard: Sequence[_host.Heard], rank: int, operation: str = "", detail: str = "") -> Error:
    """From one rank's mailbox alone, where the others cannot be asked. The texts are that rank's."""
    accounts = [Account.in_envelope(entry.signature, entry.flags) for entry in heard]
    signature = Signature(*heard[rank].signature)
    operation = operation or Op(signature.op).label
    if not all(accounts) or any(entry.flags & (Flag.REVOKES | Flag.AMONG_NEIGHBOURS) for entry in heard):
        return explain_revocation(accounts, rank, operation, detail)
    own = Unmatched.between([entry.sent for entry in heard], {peer: entry.expected for peer, entry in enumerate(heard)})
    title = _title(operation, len(heard))
    return _explain_calls(_with_detail(accounts, rank, detail), title) or _explain_counts(
        title, signature, len(heard), {rank: own}
    )


def explain_revocation(accounts: Sequence[Account | None], rank: int, operation: str, detail: str = "") -> Error:
    """Why the team is revoked, from the accounts that this rank has heard."""
    title = _title(operation, len(accounts))
    error = _explain_calls(_with_detail(accounts, rank, detail), title)
    if error is None:
        calls = [LABELS.get(a.signature.op, "an earlier call") if a and a.revokes else None for a in accounts]
        gone = [call and f"met an error in {call}" for call in calls]
        text = contrast(gone) or "an earlier call has failed, here or on another rank"
        error = agreed(MismatchError(f"{title}: rank {rank} called {operation}, but {text}."))
    if len(accounts) > 2 and not all(a and a.signature.op not in AMONG_NEIGHBOURS for a in accounts):
        error.args = (
            f"{error} Ranks may hear of it in different calls: all must resume at one place, with barrier().",
        )
    return error


def _with_detail(accounts: Sequence[Account | None], rank: int, detail: str) -> list[Account | None]:
    own = accounts[rank]
    return [a._replace(detail=detail) if a and own and a.signature == own.signature else a for a in accounts]


def _title(operation: str, size: int) -> str:
    return f"{operation} on a team of {size}"


def _explain_calls(accounts: Sequence[Account | None], title: str) -> Error | None:
    """None if the ranks that are there agree on everything but their counts, and no other has refused a call."""
    causes = {a.refusal.cause for a in accounts if a and a.refusal}
    refusals = contrast([a and a.refusal and f"{a.refusal.cause.value} ({a.refusal.text})" for a in accounts])
    if Cause.MEMORY in causes:
        return agreed(OutOfMemoryError(f"{title}: {refusals}."))
    if Cause.BUG in causes:
        return agreed(Error(f"{title}: {refusals}. Please report it."))

    callers = [None if a is None or a.revokes else a for a in accounts]
    signatures, tags = {a.signature for a in callers if a}, {a.tag for a in callers if a}
    if len(tags) > 1:
        calls = contrast([a and f"called {Op(a.signature.op).label}{_purpose(a)}" for a in callers])
        text = f"{calls}. All ranks must backpropagate through the same calls, and none may skip backward()."
    elif len({signature.op for signature in signatures}) > 1:
        calls = contrast([a and f"called {Op(a.signature.op).label}" for a in callers])
        text = f"{calls}. Every rank must make the same collective calls in the same order."
    elif causes:
        text = f"{refusals}.{' Correct the call there.' * (Cause.ARGUMENT in causes)}"
    elif len(signatures) > 1:
        same = "size and dtype" if len({signature.argument for signature in signatures}) == 1 else "arguments"
        text = f"{contrast([a and f'passed {_arguments(a)}' for a in callers])}. Every rank must pass the same {same}."
    else:
        return None
    return agreed((_PeerFloatingPointError if Cause.ARITHMETIC in causes else MismatchError)(f"{title}: {text}"))


def _purpose(account: Account) -> str:
    return f" for the derivative of call {account.tag % 0x10000:04x}" if account.tag else ""


def _arguments(account: Account) -> str:
    op, code, size, argument = account.signature
    if account.detail:
        return account.detail
    name = account.dtype or name_of_code(code)
    if op == Op.ALLOCATE:
        return "another batch" if argument else "no batch"
    if op in (Op.MIGRATE_FORWARD, Op.MIGRATE_BACKWARD):
        arrays = f"arrays of variant {argument % 0x10000:04x}, the first of {name}," if code else "no arrays"
        return f"{arrays} to migration {size}"
    if not code:  # the signature is only a fingerprint
        return f"other arguments (variant {argument % 0x10000:04x})"
    if op == Op.ALLTOALLV:
        return name
    if op == Op.BROADCAST:
        return f"{size} {name} with root {argument}"
    if op in (Op.ALLREDUCE, Op.REDUCE_SCATTER):
        return f"{size} {name} with op {list(REDUCTIONS)[argument]!r}"
    owners: dict[int, str] = {Op.TRANSPOSE: "transpose"}
    owners |= dict.fromkeys((Op.UPDATE, Op.ACCUMULATE, Op.DEPOSIT, Op.INTERPOLATE), "halo")
    owners |= dict.fromkeys((Op.FORWARD, Op.BACKWARD, Op.CONVOLVE), "plan")
    owners[Op.RESAMPLE] = "pair of plans"
    return f"{size} {name}" + (f" to {owners.get(op, 'variant')} {argument % 0x10000:04x}" if argument else "")


def _explain_counts(title: str, signature: Signature, size: int, unmatched: Mapping[int, Unmatched]) -> Error:
    """`unmatched` has the receivers whose counts are known here."""
    dtype: np.dtype[Any] | None = dtype_of_code(signature.dtype)
    width, unit = (1, "bytes") if dtype is None else (dtype.itemsize, str(dtype))
    pairs = sorted((i, j, sent, expected) for j, found in unmatched.items() for i, sent, expected in found.first)
    more = sum(found.total for found in unmatched.values()) - _PAIRS_SHOWN
    text = "; ".join(
        f"rank {i} sends {sent // width} {unit} to rank {j}, which expects {expected // width}"
        for i, j, sent, expected in pairs[:_PAIRS_SHOWN]
    )
    if more > 0:
        text += f"; and {more} more pairs"
    if not pairs:
        others = name_ranks(rank for rank in range(size) if rank not in unmatched)
        text = f"a receive count on {others} differs from its send count; that rank's error has the values"
    remedy = "Counts must match pair by pair; receive_counts() gives them."
    return agreed(MismatchError(f"{title}: {text}. {remedy}"))
