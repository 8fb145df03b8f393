"""The public fused function."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from shmem._device.handles import Handle
from shmem._engine import entry
from shmem._engine.entry import Call
from shmem._protocol.signature import Op
from shmem._waiting.progress import Steps
from shmem.fft._fused import calls
from shmem.fft._fused.arguments import Arguments
from shmem.fft._fused.refusals import refusal
from shmem.fft._fused.trace import Trace

if TYPE_CHECKING:
    from shmem.fft.plan import Plan

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Fused(Handle, Generic[Parameters, Result]):
    """A function whose transforms and pointwise work run as a few kernels. `Plan.fuse` makes one.

    Parameters
    ----------
    plan : Plan
    function : callable
    """

    def __init__(self, plan: Plan, function: Callable[Parameters, Result]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._plan, self._function = plan, function
        self._report: object = "not called yet"

    def __repr__(self) -> str:
        return f"fused {getattr(self._function, '__qualname__', self._function)} on {self._plan}"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """In a class it binds like the function."""
        return self if instance is None else MethodType(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> Fused[Parameters, Result]:
        """A fused method belongs to the copy of its object, as the method alone would."""
        if not isinstance(self._function, MethodType):
            return self
        function = copy.deepcopy(self._function, memo)  # which makes the twin already, if the object holds this
        twin: Fused[Parameters, Result] = memo.setdefault(id(self), Fused(self._plan, function))
        return twin

    def report(self) -> str:
        """Describe the last call on this rank: its kernels, the bytes that they moved, and its memory. Not collective.

        Returns
        -------
        str
        """
        return f"{self}: {self._report}"

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        """Run the function on `args` and `kwargs`, on the current stream. Collective.

        Returns
        -------
        object
            What the function would return, to rounding, with new arrays. Its arguments change as they would.
        """
        plan, state = self._plan, self._plan._state
        if (outer := state.trace()) is not None:
            if outer.plan is not plan:
                raise refusal("call a fused function of another plan")
            return self._function(*args, **kwargs)
        try:
            trace = Trace(state.backend, plan._open().ends, plan)
            arguments = Arguments(trace)
            returned = self._record(trace, arguments, args, kwargs)
        except Exception as error:
            entry.run(state, Op.FUSED, None, functools.partial(_fail, error))  # which tells the other ranks
            raise

        arrays = plan._run(Op.FUSED, None, lambda call: calls.prepare_function(plan._open(), call, trace))
        self._report = trace.report
        result: Result = arguments.conclude(returned, arrays)
        return result

    def _record(self, trace: Trace, arguments: Arguments, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """Runs the function on stand-ins."""
        positional = [arguments.take(value, number) for number, value in enumerate(args, 1)]
        named = {name: arguments.take(value, name) for name, value in kwargs.items()}
        arguments.watch(getattr(self._function, "__self__", None))
        state = self._plan._state
        try:
            for array in trace.arrays:  # which the function may also reach by another name
                trace.locks.add(array)
            state.set_trace(trace)
            arguments.deliver(returned := self._function(*positional, **named))
            return returned
        except ValueError as error:
            raise trace.locks.explain(error) from error.__cause__
        finally:
            state.set_trace(None)
            trace.close()
            arguments.check_attributes()


def _fail(error: Exception, call: Call) -> Steps[None]:
    raise error
