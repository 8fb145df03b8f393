"""A forward FFT from a jitted JAX function and from a compiled PyTorch one, beside the plain call."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import numpy as np

import shmem
from shmem.bench.fields import Field
from shmem.bench.options import Grid
from shmem.bench.run import Entry, Run, Unavailable
from shmem.bench.timing import Contender

_SHAPES = (Grid((256, 256, 256), "float32"),)
_TRANSFORMS = (1, 9)  # in one function: a single one, and as many as a step of Navier-Stokes has


def _import(name: str) -> tuple[Any, Any]:
    """The framework, and shmem's adapter to it."""
    if not importlib.util.find_spec(name):
        raise Unavailable(f"{name} is not installed")
    return importlib.import_module(name), importlib.import_module(f"shmem.{name}")


class Case:
    def __init__(self, run: Run, field: Field, plan: shmem.fft.Plan, transforms: int) -> None:
        self._run, self._field, self._plan, self._transforms = run, field, plan, transforms
        self._u = field.block("field", plan.input.slices)

    def entries(self) -> list[Entry]:
        jitted, compiled = (
            Entry("shmem, jitted JAX", self._jax, "jax"),
            Entry("shmem, compiled PyTorch", self._torch, "torch"),
        )
        return [Entry("shmem", self._plain), jitted, compiled]

    def _repeated(self, forward: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
        """The adapters make every call, even if nothing uses its result."""
        plan, transforms = self._plan, self._transforms

        def function(u: Any) -> Any:
            for _ in range(transforms):
                spectrum = forward(plan, u)
            return spectrum

        return function

    def _contender(self, function: Callable[[Any], Any], u: Any, **details: Any) -> Contender:
        latest: list[Any] = [None]

        def call() -> None:
            latest[0] = function(u)

        def count_wrong() -> int:
            return self._field.count_wrong(self._run.xp.from_dlpack(latest[0]), "kept", self._plan.output.slices)

        return Contender(call, functools.partial(latest.__setitem__, 0, None), count_wrong, **details)

    def _plain(self) -> Contender:
        out = self._run.xp.empty(self._plan.output.shape, self._plan.output_dtype)
        contender = self._contender(self._repeated(lambda plan, u: plan.forward(u, out)), self._u)
        contender.poison = functools.partial(out.fill, np.nan)
        return contender

    def _jax(self) -> Contender:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or the first rank on a GPU takes most of it
        jax, adapter = _import("jax")
        jax.config.update("jax_enable_x64", True)
        u = jax.device_put(self._run.device.to_host(self._u), adapter.device(self._run.world))
        return self._contender(jax.jit(self._repeated(adapter.forward)), u, finish=jax.effects_barrier)

    def _torch(self) -> Contender:
        torch, adapter = _import("torch")
        torch.compiler.reset()
        return self._contender(
            torch.compile(self._repeated(adapter.forward), fullgraph=True), torch.from_dlpack(self._u)
        )


def suite(run: Run) -> None:
    for grid in run.shapes(_SHAPES):
        field = Field(run, grid)
        with shmem.fft.Plan(run.world, grid.shape, grid.dtype, grid=grid.plan_grid(run.size)) as plan:
            for count in _TRANSFORMS:
                label = f"{grid.label(run.size)}, {count} in a function"
                run.compare("frameworks", label, count * field.nbytes, Case(run, field, plan, count).entries())
        del field
        run.release()
