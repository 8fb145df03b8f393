"""The one way into a team's calls."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import weakref
from collections.abc import Callable
from typing import TypeVar, cast

from shmem import _host
from shmem._device import labelled
from shmem._device.backends import Backend, GpuBackend
from shmem._device.backends.base import RawStream
from shmem._device.operands import Operands
from shmem._engine import driver, failures
from shmem._engine.call import Call as Call
from shmem._engine.failures import titled as titled
from shmem._engine.program import Program
from shmem._engine.state import TeamState
from shmem._protocol.recovery import TOTAL
from shmem._protocol.report import Refusal
from shmem._protocol.signature import AMONG_NEIGHBOURS, BLOCKING, HANDS_TO_HOST, LABELS, REQUEST, Op, quick_dtype_code
from shmem._routes.base import Context
from shmem._waiting import progress
from shmem._waiting.progress import Steps
from shmem.errors import ClosedError, Error, UnsupportedError, agreed, is_agreed, is_uncounted, uncounted

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., None])

_FUNCTION_ATTRIBUTES = "__code__", "__closure__", "__defaults__", "__kwdefaults__", "__globals__"

Prepare = Callable[[Call], Steps[T]]
"""Checks the arguments and returns the steps of the operation. If it raises, the other ranks are told."""


def run(state: TeamState, op: Op, stream: object, prepare: Prepare[T], name: str = "") -> T:
    """Makes a collective call. Errors give it `name`, or else that of the operation."""
    return entry_of(state).guard(op, lambda: _run(state, op, stream, prepare, name), False)


def guarded(state: TeamState, op: Op, function: Callable[[], T]) -> T:
    """Runs a public method that makes several collective calls, and breaks the team if it stops between them."""
    return entry_of(state).guard(op, function, True)


def entry_of(state: TeamState) -> _host.Entry:
    """Its `run` makes a collective call of two arrays and one argument, and repeats it from its `Program`."""
    if state.entry is None:
        backend = state.backend
        parts = _intake(backend), state.cache, state.executor, state.world.atlas, backend.alarm, state.counts
        state.entry = _host.Entry(_Engine(state), state.queue.tasks, *parts)
        state.entry.open, state.entry.only_thread = state.takes_cached_calls, state.only_thread
    return state.entry


def repeating(op: Op, arrays: int = 2) -> Callable[[Method], Method]:
    """For a method that only hands its parameters to `self._entry.run`: native code then repeats it by itself."""

    def decorate(method: Method) -> Method:
        _, *parameters = inspect.signature(method).parameters.values()
        usual = parameters[arrays].default  # that of the argument, or else the stream's None
        wrapper = _host.repeating(method, op, arrays, usual, len(parameters))
        wrapper.__reduce_ex__ = lambda _: method.__qualname__  # a function is pickled by its name
        copied = (*functools.WRAPPER_ASSIGNMENTS, *_FUNCTION_ATTRIBUTES)
        return cast(Method, functools.update_wrapper(wrapper, method, copied))

    return decorate


def remembering(owner: int, dst: object, src: object, argument: object, prepare: Callable[..., Steps[T]]) -> Prepare[T]:
    """Prepares a call of the entry's `run`, and keeps its program under its arguments if it can be repeated."""

    def prepare_and_remember(call: Call) -> Steps[T]:
        steps = prepare(call, dst, src, argument)
        if call.program and not call.captured:
            entry_of(call.state).remember(call.op, owner, dst, src, argument, call.program, call.program)
        return steps

    return prepare_and_remember


def alone(state: TeamState, operation: str, stream: object, action: Callable[[Operands], T]) -> T:
    """Runs a call that other ranks take no part in."""
    if trace := state.trace():
        raise trace.refusal(operation)
    state.check_open(operation)
    state.backend.check_open(operation)
    state.backend.raise_late_error(spared_from=0)
    try:
        operands = Operands.on(state.backend, stream)
        try:
            return action(operands)
        finally:
            operands.rejoin()
    except (TypeError, ValueError, UnsupportedError) as error:
        titled(state, operation, error)
        raise


def run_bare(state: TeamState, operation: str, steps: Steps[T], *buffers: object) -> T:
    """Runs steps that wait for other ranks outside a collective call."""
    try:
        return progress.run(steps)
    except BaseException as error:
        failures.give_up(state, operation, error, steps, buffers)
        raise


def prepared(state: TeamState, kind: int, stream: object, prepare: Prepare[T], name: str = "") -> tuple[Call, Steps[T]]:
    """The call and its steps. A call that raises here still takes its place in the team's order."""
    backend, op, raw = state.backend, Op(kind % REQUEST), None
    name = name or op.label
    if trace := state.trace():
        _uncount(state, kind)
        raise uncounted(trace.refusal(name))
    try:
        state.check_open(name)
        if op != Op.CLOSE:
            backend.check_open(name)
    except ClosedError as error:
        raise uncounted(error) from None
    if state.only_thread:
        state.deadlines.check_thread(name)
    if state.recovery:
        _resume(state, kind, stream, name)
    try:
        raw = backend.stream(stream)
        call = Call(state, op, raw, name, by_default=stream is None)
        try:
            steps = prepare(call)
        finally:
            raw = call.stream  # a tensor may have moved it into a capture
    except Exception as error:
        refusal, own = failures.judge(state, name, error, checking=True)
        try:
            if raw is not None and backend.capturing(raw):
                _uncount(state, kind)
                raise uncounted(own) from own.__cause__
            _refuse(Call(state, op, backend.high if raw is None else raw, name), kind, refusal, own)
            raise agreed(own) from own.__cause__
        finally:
            del own  # its traceback holds this frame, and the cycle would keep the arrays alive
    if call.captured:
        _uncount(state, kind)
    elif op != Op.CLOSE:
        _raise_earlier_error(call, is_request=kind != op)
    return call, steps


def _uncount(state: TeamState, kind: int) -> None:
    """Nothing runs in a capture, so no rank waits. The call that has resumed the team is not counted anyway."""
    if state.counts[kind]:
        state.counts[[TOTAL, kind]] -= 1


def _resume(state: TeamState, kind: int, stream: object, name: str) -> None:
    backend = state.backend
    with contextlib.suppress(TypeError, ValueError, ClosedError):  # the call's checks report a bad stream
        if state.has_graphs and not backend.capturing(backend.stream(stream)):
            backend.synchronize()  # a graph that was launched on the revoked team must fail on all ranks alike
    progress.run(state.resume(name, kind))


def _raise_earlier_error(call: Call, *, is_request: bool) -> None:
    """The start of a request leaves the error of another to that one's `wait`."""
    state, backend = call.state, call.backend
    if not is_request:
        state.queue.drain()
        reads = call.blocks_host or call.op in HANDS_TO_HOST
        if backend.cupy and reads:  # another team's kernel may have made its input
            progress.run(state.settle(call.stream))
        if reads or call.op in BLOCKING:
            state.late.complete_queued_calls()
    try:
        backend.raise_late_error(0 if is_request else math.inf)
    except Exception as error:
        raise agreed(error) from error.__cause__


def _refuse(call: Call, kind: int, refusal: Refusal, own: Exception) -> None:
    """Tells the other ranks. Where the call would not have waited for the whole team, neither does this."""
    state = call.state
    earlier = _take_earlier_errors(state, own)
    waits = kind == call.op and call.op not in AMONG_NEIGHBOURS and (call.op in BLOCKING or not state.kernel)
    if waits and state.refusals_wait and not earlier:
        call.run(call.tell(refusal))
    else:
        state.revoke(call.op, refusal.flags)


def _take_earlier_errors(state: TeamState, error: BaseException) -> bool:
    """`error` stands for them too, and says so."""
    earlier = state.late.take()
    if earlier and error.args and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} (An earlier call has failed too: {earlier[0]})", *error.args[1:])
    return bool(earlier)


def _run(state: TeamState, op: Op, stream: object, prepare: Prepare[T], name: str = "") -> T:
    call, steps = prepared(state, op, stream, prepare, name)
    try:
        return call.run(steps)
    except Exception as error:
        if failures.is_bug(error):
            raise failures.as_bug(state, call.name, error) from error
        raise


def _intake(backend: Backend) -> _host.Intake:
    def find_stream(stream: object) -> RawStream | None:
        """None leaves the error to the first call's checks."""
        try:
            return backend.stream(stream)
        except (TypeError, ValueError, ClosedError):
            return None

    if not isinstance(backend, GpuBackend):
        return _host.NumpyIntake(quick_dtype_code, find_stream, labelled.LabelledArray)
    classes = backend.cupy.ndarray, labelled.cupy_class(backend.cupy)
    arguments = quick_dtype_code, find_stream, *classes, backend.current_stream
    return backend.native.Intake(backend.index, *arguments)  # type: ignore[no-any-return]


class _Engine:
    """What the native entry calls back."""

    def __init__(self, state: TeamState) -> None:
        self._reference = weakref.ref(state)  # the garbage collector cannot see into the cache

    @property
    def _state(self) -> TeamState:
        state = self._reference()
        assert state is not None
        return state

    def first_call(
        self,
        op: int,
        owner: int,
        dst: object,
        src: object,
        argument: object,
        stream: object,
        prepare: Callable[..., Steps[T]],
    ) -> T:
        return _run(self._state, Op(op), stream, remembering(owner, dst, src, argument, prepare))

    def resume(self, program: Program, outcome: int, stream: RawStream | None) -> None:
        """Finishes a repeated call that has to wait long, has failed, or has a step for Python."""
        account = program.account
        context = Context(LABELS[account.signature.op], account, stream or program.state.backend.high)
        progress.run(driver.finish(program, context, outcome, patient=True))

    def escaped(self, kind: int, error: BaseException, outer: bool, *arrays: object) -> bool:
        """Returns whether cached calls may go on."""
        state, op = self._state, Op(kind % REQUEST)
        if not (outer and isinstance(error, Error | TypeError | ValueError | OSError | MemoryError)):
            failures.give_up(state, op.label, error, arrays, error.__traceback__)
        if not outer and state.usable and is_agreed(error) and not is_uncounted(error):
            try:
                _take_earlier_errors(state, error)
                state.revoke(op)
            except BaseException as interruption:
                failures.give_up(state, op.label, interruption)
                raise
        return state.takes_cached_calls

    def clashed(self, kind: int) -> None:
        state, operation = self._state, Op(kind % REQUEST).label
        error = UnsupportedError(
            f"{state.deadlines.title(operation)}: rank {state.rank} made two collective calls on this team at once, "
            "from two threads or a signal handler, so the team can now only be closed. Give each thread a team of "
            "its own, with split(0), or hold a lock and keep one order on all ranks."
        )
        failures.give_up(state, operation, error)
        raise error
