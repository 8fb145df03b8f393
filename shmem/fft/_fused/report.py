"""What a fused program does, as text."""

from __future__ import annotations

import math
from dataclasses import dataclass

from shmem._protocol.schedule import Schedule
from shmem.fft._fused.launches import Launch
from shmem.fft._fused.slices import Pointwise, Step
from shmem.fft._fused.turns import Turn
from shmem.fft._fused.visits import Crossing
from shmem.fft._planning.passes import Local


@dataclass
class _Row:
    runs: int = 0
    nbytes: float = 0


def _array_bytes(turn: Turn | None) -> int:
    views = [*turn.loads.values(), *(view for view, _ in turn.stores)] if turn else []
    return sum(view.form.nbytes for view in views)


class Report:
    """Steps that differ only in their slice share a row."""

    def __init__(self, rank: int, workspace_bytes: int) -> None:
        self._rank, self._workspace_bytes, self.temporary_bytes = rank, workspace_bytes, 0
        self._rows: dict[tuple[int, str], _Row] = {}
        self._stops = 0

    def _count(self, text: str, nbytes: float) -> None:
        row = self._rows.setdefault((self._stops, text), _Row())
        row.runs, row.nbytes = row.runs + 1, row.nbytes + nbytes

    def add_exchange(self, crossing: Crossing, schedule: Schedule) -> None:
        sent = sum(box.nbytes for box in schedule.sends if box.peer != self._rank)
        self._stops += 1
        fields = f"{crossing.fields} field{'s' * (crossing.fields > 1)}"
        self._count(f"exchange of {fields}" if crossing.landing.exchanges else f"handshake for {fields}", sent)
        self._stops += 1

    def add(self, step: Launch | Step, library: str) -> None:
        if isinstance(step, Launch):
            self._add_launch(step)
        elif isinstance(step, Local):
            self._count(f"transforms by {library}, in slices", step.src.form.nbytes + step.dst.form.nbytes)
        elif isinstance(step, Pointwise):
            fields = sum(view.form.nbytes for view in (step.source, step.result) if view)
            self._count("pointwise kernel by NumPy, strip by strip", fields + _array_bytes(step.turn))
        else:
            self._count("copies between slices and peers", 2 * sum(view.form.nbytes for view, _ in step.parts))

    def _add_launch(self, launch: Launch) -> None:
        phases, nbytes = launch.kernel.phases, 0
        for number, (phase, source, result, *_) in enumerate(phases):
            nbytes += _array_bytes(phase.turn)
            moves = phase.move, phase.outgoing
            counts = (len(phase.turn.incoming), len(phase.turn.outgoing)) if phase.turn else (0, 0)
            for side, access in enumerate((source, result)):
                if access and number == side * (len(phases) - 1):  # what a ring holds stays in the cache
                    move = moves[side]
                    shape = (move.after if side else move.before).shape if move else (counts[side], *phase.shape)
                    nbytes += math.prod(shape) * access.view.dtype.itemsize
        text = "; then ".join(str(placed.phase) for placed in phases)
        if len(phases) > 1:
            text = f"kernel with a ring of slices: {text}"
        else:
            text = f"kernel: {text}" if phases[0].phase.move else "pointwise kernel of its own"
        self._count(text, nbytes * launch.share)

    def __str__(self) -> str:
        moved = round(sum(row.nbytes for row in self._rows.values()))
        head = f"{moved} bytes moved, {self._workspace_bytes} of workspace, {self.temporary_bytes} of temporaries"
        rows = (f"  {text}: {row.runs} x, {round(row.nbytes)} bytes" for (_, text), row in self._rows.items())
        return "\n".join([head, *rows])
