"""What the tests of the host's transforms share: instruction sets, arrays between guards, and proof of a path."""

import re
from pathlib import Path

import numpy as np
import pytest
from fft_reference import check

from shmem.fft import Plan
from shmem.fft._local.host import passes, phases

_NEEDED_FLAGS = {"avx512": {"avx512f", "avx512dq"}, "avx2": {"avx2", "fma"}, "portable": set()}
_FLAGS = set(Path("/proc/cpuinfo").read_text().split())

INSTRUCTION_SETS = list(_NEEDED_FLAGS)
AVAILABLE = [name for name, flags in _NEEDED_FLAGS.items() if flags <= _FLAGS]
"""The widest first. Linux says which, so that a fault in shmem's own detection skips nothing."""

DTYPES = ["f4", "f8", "c8", "c16"]
NORMS = ["backward", "ortho", "forward"]


def need_host(team):
    if team.device.backend != "host":
        pytest.skip("needs the host backend")


def use_vectors(monkeypatch, name):
    if name not in AVAILABLE:
        pytest.skip(f"needs a processor with {name}")
    monkeypatch.setenv("SHMEM_FFT_VECTORS", name)
    return name


def computed_by(plan):
    """What the report names for its stages."""
    stages = re.findall(r"^  .* on axis \d+: ([\w ]+)", plan.report(), re.MULTILINE)
    return {name for stage in stages for name in stage.split(" and ")}


def assert_native(plan, vectors):
    assert computed_by(plan) == {f"native {vectors} kernels"}, plan.report()


def record_passes(monkeypatch):
    """A list that takes the phases of each native pass that is compiled from now on. No report has such detail."""
    found, plain = [], passes.StepMaker.step

    def step(maker, its_phases, *others):
        found.append(its_phases)
        return plain(maker, its_phases, *others)

    monkeypatch.setattr(passes.StepMaker, "step", step)
    return found


def results_of(recorded):
    return [phase._result for its_phases in recorded for phase in its_phases]


def sources_of(recorded):
    return [phase._source for its_phases in recorded for phase in its_phases]


def stream_small_arrays(monkeypatch):
    """They are then fetched ahead and stored around the cache, as those of many megabytes are."""
    for name in "_FETCHED_BYTES", "_STREAMED_BYTES", "_LEAST_STREAMED_RUN":
        monkeypatch.setattr(phases, name, 0)


class Guards:
    """Moves arrays to so many bytes past the start of a cache line, between bytes that must not change."""

    _BYTES, _VALUE = 2048, 0xFE  # as a float it is huge, so it also shows if it is read

    def __init__(self, offset=0):
        self._offset, self._guards = offset, []

    def __call__(self, array):
        memory = np.full(array.nbytes + 2 * self._BYTES, self._VALUE, np.uint8)
        start = self._BYTES - 64 + (self._offset - memory.ctypes.data) % 64
        self._guards += memory[:start], memory[start + array.nbytes :]
        moved = np.ndarray(array.shape, array.dtype, memory, start)
        moved[...] = array
        return moved

    def assert_intact(self):
        assert all((guard == self._VALUE).all() for guard in self._guards), "bytes beside an array have changed"


def check_native(team, vectors, shape, dtype, *, offset=0, in_place=False, **options):
    """Makes a plan and checks it, with arrays between guards. Returns its report."""
    guards = Guards(offset)
    with Plan(team, shape, dtype, **options) as plan:
        try:
            assert_native(plan, vectors)
            check(plan, rounds=1, prepare=guards)
            guards.assert_intact()
            if in_place:
                check(plan, rounds=1, in_place=True)
        except AssertionError as error:
            raise AssertionError(f"with arrays at offset {offset}: {plan.report()}") from error
        return plan.report()
