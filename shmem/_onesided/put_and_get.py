"""A put or get: a copy where loads and stores reach the peer, and an MPI one-sided call elsewhere."""

from __future__ import annotations

import numpy as np

from shmem._device.arrays import Buffer, check_alike
from shmem._device.operands import Operands
from shmem._engine.entry import run_bare
from shmem._engine.state import TeamState
from shmem._heap import views


class PutOrGet:
    """A put or get whose arguments have been checked. `operation` is the user's call."""

    def __init__(
        self, state: TeamState, operands: Operands, operation: str, dst: object, src: object, rank: int
    ) -> None:
        self._state, self._operands, self._operation, self._is_put = state, operands, operation, operation != "get"
        to, source = operands.take(dst, "dst", written=True), operands.take(src, "src")
        check_alike(to, source)
        if self._is_put:  # so that a later sync completes it, whichever stream is PyTorch's current one by then
            operands.precede_cupy()
        self._local = source if self._is_put else to
        remote = self._remote = views.locate(state, to, "dst") if self._is_put else views.locate(state, source, "src")
        remote.check_end(rank)
        remote.check_elements(rank, in_c_order=True)
        self._owner, self._block = remote.owner(rank), remote.block(rank)
        self.window = None if self._block else remote.window(rank, captured=operands.captured)

    def run(self) -> None:
        local, operands = self._local, self._operands
        if not local.nbytes:
            return
        backend, waits = operands.backend, local.address and operands.waits_for(local)
        if not self._is_put and (waits or not local.address) and not operands.captured:  # the host reads it next
            backend.finish(operands.stream)
            backend.raise_faults()
        if self._block:
            remote = backend.buffer(self._remote.in_block(self._block), "the remote array")
            operands.copy(*((remote, local) if self._is_put else (local, remote)))
        else:
            self._through_mpi()
        if waits:
            backend.finish(operands.stream)

    def _through_mpi(self) -> None:
        """Some MPIs mishandle negative strides in a window, so both sides are flipped to have none."""
        assert self.window is not None
        state, operands, view, local = self._state, self._operands, self._remote, self._local
        backend, remote, on_device = state.backend, view.buffer.array, view.on_device
        flip = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in remote.strides)
        low, _ = view.buffer.span()

        wire, packed = local, None
        if low or not local.shape.contiguous or local.on_host == on_device:
            raw = operands.temporary(local.nbytes).array if on_device else np.empty(local.nbytes, np.uint8)
            wire = Buffer(raw)
            packed = backend.buffer(raw.reshape(*remote.shape, remote.itemsize)[flip], "the packed array")
        if packed and self._is_put:
            backend.finish(operands.stream)
            operands.copy(packed, local)
        backend.finish(operands.stream)
        move = self.window.put if self._is_put else self.window.get
        steps = move(state.deadlines, self._operation, wire, self._owner, view.offset + low, remote[(*flip, ...)])
        run_bare(state, self._operation, steps)
        if packed and not self._is_put:
            backend.finish(operands.stream)
            operands.copy(local, packed)
