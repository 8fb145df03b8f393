"""Python's side of the executor: the waits that last, and the steps that need words or another library."""

from __future__ import annotations

from typing import TYPE_CHECKING

from shmem._protocol.schedule import Schedule
from shmem._protocol.verdict import Verdicts
from shmem._routes.base import Context
from shmem._waiting import clock, progress
from shmem._waiting.progress import Steps
from shmem.errors import is_agreed

if TYPE_CHECKING:
    from shmem._engine.program import Program

DONE, WAITS_FOR_DEVICE, WAITS_FOR_PEERS, WAITS_FOR_VERDICT = range(4)
"""As `Outcome` in native/engine/executor.h. Any other value hands the step to its handler."""


def finish(program: Program, context: Context, outcome: int, *, patient: bool) -> Steps[None]:
    """Runs the executor's program to its end, from what its latest `advance` has returned."""
    state, executor = program.state, program.state.executor
    voting_since: float | None = None  # the rounds of a verdict are one wait, with one time limit

    def has_moved() -> bool:
        nonlocal outcome
        before = outcome, executor.progress
        outcome = executor.advance(False)
        return before != (outcome, executor.progress)

    try:
        while outcome != DONE:
            if outcome > WAITS_FOR_VERDICT:
                position = executor.position
                handler = program.steps[position].handler
                assert handler is not None
                wait = handler(context)
                if wait and (yield from wait):
                    executor.go_to(0)
                    voting_since = None
                else:
                    executor.go_to(position + 1)
                outcome = executor.advance(patient)
                continue
            if outcome == WAITS_FOR_PEERS:
                yield from state.deadlines.until(context.operation, has_moved, executor.missing)
            elif outcome == WAITS_FOR_VERDICT and state.verdicts:
                voting_since = clock.now() if voting_since is None else voting_since
                yield from state.verdicts.wait(
                    context.operation, context.account, has_moved, executor.missing, voting_since
                )
            else:
                yield from progress.until(has_moved)
                if state.near:
                    state.near.raise_stall()
            if outcome != DONE:
                yield True
    except BaseException as error:
        if not is_agreed(error):  # the team is about to break, and the executor keeps what peers may still write to
            executor.hold()
            raise
        if state.verdicts:
            state.verdicts.keep_while_revoked(program)
        executor.stop()
        raise


def run_instead(program: Program, context: Context) -> Steps[None]:
    """For a handler: runs another program on the same arrays, in place of the rest of the current one."""
    executor = program.state.executor
    executor.replace(program.native)
    yield from finish(program, context, executor.advance(False), patient=False)


def conclude_vote(verdicts: Verdicts, schedule: Schedule, context: Context) -> Steps[bool]:
    """The handler of a round after which the ranks do not simply agree."""
    context.result = yield from verdicts.conclude(context.operation, context.account, schedule)
    return not context.asks  # the askers now know their counts, and come again
