"""Which views of a ragged array may be used on a rank of another shape."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shmem._device.arrays import Buffer
from shmem._heap import ragged


def numbered(shape):
    return np.arange(math.prod(shape)).reshape(shape)


def allowed(a, view, theirs):
    buffer = Buffer(view)
    low, nbytes = buffer.span()
    low += buffer.pointer - a.ctypes.data
    inside = low + nbytes <= math.prod(theirs) * a.itemsize
    return inside and ragged.means_same(buffer, low, a.shape, theirs, a.itemsize)


@settings(max_examples=300, deadline=None)
@given(st.data())
def test_an_indexed_view_is_allowed_only_where_its_indices_mean_the_same(data):
    ndim = data.draw(st.integers(1, 4))
    own = tuple(data.draw(st.integers(1, 4)) for _ in range(ndim))
    theirs = tuple(max(n + data.draw(st.sampled_from([0, 0, 1, -1])), 1) for n in own)
    key = (*(data.draw(st.one_of(st.integers(0, n - 1), st.slices(n))) for n in own), ...)
    a = numbered(own)
    view = a[key].T if data.draw(st.booleans()) else a[key]
    if not view.size:
        return
    indices = np.unravel_index(view.ravel(), own)
    exists = all((index < n).all() for index, n in zip(indices, theirs, strict=True))
    right = exists and (np.ravel_multi_index(indices, theirs) == view.ravel()).all()
    if allowed(a, view, theirs):
        assert right
    elif right:  # only where two axes' errors happen to cancel
        assert (np.array(own[1:]) != theirs[1:]).sum() > 1
    if 8 * (view.max() + 1) <= ragged.shared_prefix(own, theirs, 8):
        assert right


@pytest.mark.parametrize(
    ("own", "theirs", "view", "expected"),
    [
        ((5, 3), (5, 4), "a.ravel()", True),
        ((5, 4), (5, 3), "a.ravel()[:15]", True),
        ((5, 4), (5, 3), "a.ravel()[2:11]", True),
        ((5, 3), (5, 4), "a.ravel().view('u1')", True),
        ((5, 4), (5, 3), "a[1:3].ravel()", False),
        ((5, 4), (5, 3), "a[0].view('u1')[:24]", True),
        ((5, 4), (5, 3), "a[0].view('u1')[:25]", False),
        ((5, 4), (5, 3), "a.view('c16')[0, 1:]", False),
        ((5, 3), (5, 4), "a.view('u4')", False),
        ((5, 3), (5, 4), "a.reshape(3, 5)", False),
        ((3, 3), (3, 4), "a.diagonal()", False),
        ((3, 3), (3, 4), "a[:, ::-1].diagonal()", False),
        ((3, 2, 4), (3, 3, 4), "a[0].ravel()", True),
        ((3, 3, 4), (3, 2, 4), "a[0].ravel()", False),
        ((3, 2, 4), (3, 3, 4), "a[1].ravel()", False),
        ((3, 2, 4), (3, 3, 4), "a.reshape(3, -1)", False),
        ((3, 5, 3), (3, 5, 4), "a[1].ravel()[2:9]", False),
        ((3, 5, 3), (3, 5, 4), "a[..., 0].reshape(-1)", False),
        ((4, 6), (9, 6), "a.reshape(8, 3).T[1:, ::-1]", True),
        ((12,), (5, 3), "a.reshape(3, 4)[1:, 2]", True),
        ((2, 3), (10,), "a[1]", False),
    ],
)
def test_reshaped_views(own, theirs, view, expected):
    a = numbered(own)
    assert allowed(a, eval(view), theirs) is expected
