"""The free ranges of a heap segment."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from shmem._heap.gaps import Gaps


@given(st.lists(st.one_of(st.integers(1, 30), st.integers(-30, -1)), max_size=60))
def test_the_smallest_gap_that_fits_is_taken_and_no_byte_twice(steps):
    gaps, taken, used = Gaps(100), [], [False] * 100
    for step in steps:
        if step < 0 and taken:
            offset, nbytes = taken.pop(step % len(taken))
            gaps.give_back(offset, nbytes)
            used[offset : offset + nbytes] = [False] * nbytes
        elif step > 0:
            runs = [list(run) for is_used, run in itertools.groupby(range(100), used.__getitem__) if not is_used]
            fitting = {run[0]: len(run) for run in runs if len(run) >= step}
            offset = gaps.take(step)
            assert fitting.get(offset) == min(fitting.values(), default=None)
            assert (offset is None) == (not fitting)
            if fitting:
                taken.append((offset, step))
                used[offset : offset + step] = [True] * step
        assert gaps.is_all_free == (not taken)
    for block in taken:
        gaps.give_back(*block)
    assert gaps.take(100) == 0
