"""Puts, gets, signals and atomics: the calls in which the other rank takes no part."""

from __future__ import annotations

from typing import Any

from shmem import _host, _settings
from shmem._arguments import as_rank
from shmem._device.backends.base import Atomic
from shmem._device.operands import Operands, torch_is_capturing
from shmem._engine.entry import alone, run_bare
from shmem._engine.state import TeamState
from shmem._heap import windows
from shmem._onesided.atomics_and_signals import AtomicUpdate, SignalCondition
from shmem._onesided.put_and_get import PutOrGet
from shmem._protocol.signature import quick_dtype_code
from shmem._waiting import progress


def direct_calls(state: TeamState) -> _host.OneSided:
    """The native form of the calls that the host's loads and stores can serve. It declines all others."""
    world, deadlines, backend, seats = state.world, state.deadlines, state.backend, [-1] * state.size
    for rank in state.direct if backend.name == "host" else ():
        seats[rank] = world.topology.seat(deadlines.members[rank])
    native = _host.OneSided(world.atlas, quick_dtype_code, seats, state.lineage)

    def shut() -> None:
        native.open = False

    def follow_team() -> None:
        if not deadlines.usable:
            shut()
            if shut in backend.on_close:  # a long run may make and close many teams on one device
                backend.on_close.remove(shut)

    native.open = deadlines.usable and not backend.closed
    deadlines.on_change.append(follow_team)
    backend.on_close.append(shut)
    return native


def put(state: TeamState, dst: object, src: object, rank: object, stream: object) -> None:
    alone(state, "put", stream, lambda o: PutOrGet(state, o, "put", dst, src, as_rank(rank, state.size)).run())


def get(state: TeamState, dst: object, src: object, rank: object, stream: object) -> None:
    alone(state, "get", stream, lambda o: PutOrGet(state, o, "get", dst, src, as_rank(rank, state.size)).run())


def quiet(state: TeamState, stream: object, operation: str = "quiet") -> None:
    """Wait for the puts of every stream. A graph's own edges order what is captured."""

    def action(operands: Operands) -> None:
        if operands.captured or (stream is None and torch_is_capturing(state.backend)):
            return
        progress.wait(state.backend.reap)
        _host.fence()
        if state.world.dirty:
            run_bare(state, operation, windows.flush_all(state.world.dirty, state.deadlines, operation))

    alone(state, operation, stream, action)


def put_signal(
    state: TeamState, dst: object, src: object, signal: object, value: object, rank: object, op: object, stream: object
) -> None:
    def action(operands: Operands) -> None:
        peer = as_rank(rank, state.size)
        how = Atomic.ADD if _settings.choice("op", op, ("set", "add")) == "add" else Atomic.SWAP
        payload = PutOrGet(state, operands, "put_signal", dst, src, peer)
        update = AtomicUpdate(state, operands, "put_signal", signal, peer, how, value)
        payload.run()
        if payload.window:
            run_bare(state, "put_signal", payload.window.flush(state.deadlines, "put_signal"))
        update.post()

    alone(state, "put_signal", stream, action)


def wait_until(state: TeamState, signal: object, cmp: object, value: object, stream: object) -> None:
    def action(operands: Operands) -> None:
        condition = SignalCondition(state, operands, signal, cmp, value)
        # The data behind the signal may be a tensor. The default stream stays free, since it may cause the signal.
        operands.follow_torch(on_default_stream=False)
        condition.hold_stream()

    alone(state, "wait_until", stream, action)


def test(state: TeamState, signal: object, cmp: object, value: object, stream: object) -> bool:
    return alone(state, "test", stream, lambda o: SignalCondition(state, o, signal, cmp, value).test())


def wait_any(state: TeamState, signals: object, cmp: object, value: object, stream: object) -> int:
    def action(operands: Operands) -> int:
        return SignalCondition(state, operands, signals, cmp, value, several=True).wait("wait_any")

    return alone(state, "wait_any", stream, action)


def atomic(
    state: TeamState, operation: str, op: int, a: object, value: object, expected: object, rank: object, stream: object
) -> Any:
    """Returns the old value, as an `int` or a `float`."""

    def action(operands: Operands) -> Any:
        peer = as_rank(rank, state.size)
        return AtomicUpdate(state, operands, operation, a, peer, Atomic(op), value, expected).fetch()

    return alone(state, operation, stream, action)
