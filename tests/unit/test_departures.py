"""The rows that leave, in teams larger than a test can start."""

import numpy as np
import pytest

from shmem.particles._departures import DeviceDepartures, HostDepartures


@pytest.mark.parametrize(("size", "dtype"), [(2, "i1"), (255, "u1"), (256, "i2"), (5000, "u8"), (70_000, "i4")])
@pytest.mark.parametrize("share", [0, 0.05, 1])
def test_rows_are_counted_and_sorted_as_by_numpy(device, size, dtype, share):
    rng, backend, own = np.random.default_rng(size), device._backend, size // 2
    ranks = np.where(rng.random(4500) < share, rng.integers(size, size=4500), own).astype(dtype)
    kind = DeviceDepartures if backend.cupy else HostDepartures
    departures = kind(backend, device.xp.asarray(ranks[::-1].copy())[::-1], own, size)
    departures.list_rows()
    rows = np.flatnonzero(ranks != own)
    assert list(departures.counts.items()) == list(zip(*np.unique(ranks[rows], return_counts=True), strict=True))
    assert departures.rows.array.tolist() == rows.tolist()
    departures.sort()
    assert departures.by_rank.array.tolist() == rows[np.argsort(ranks[rows], kind="stable")].tolist()
