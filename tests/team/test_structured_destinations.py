"""Whole items move. So some fields of an array are no destination, while a dtype's own padding does no harm."""

import numpy as np
import pytest
from support import pattern

import shmem

pytestmark = pytest.mark.any_route

PACKED = np.dtype([("x", "f8"), ("y", "f8"), ("id", "f8")])
ALIGNED = np.dtype([("x", "f8"), ("y", "f4"), ("id", "i4")], align=True)
PADDED = np.dtype([("x", "f8"), ("y", "f4")], align=True)
"""Equal to the dtype of the first two fields of ALIGNED."""
SPACED = np.dtype({"names": ["x", "y"], "formats": ["f8", "f8"], "offsets": [8, 24], "itemsize": 40})
NESTED = np.dtype([("tag", "u1"), ("x", PADDED, (2,)), ("y", "u2")], align=True)
COUNT = 12


def raw(dtype):
    return np.zeros(COUNT * dtype.itemsize, "u1")


WITH_THE_DTYPE = {
    "plain": lambda dtype, world, folder: np.zeros(COUNT, dtype),
    "recarray": lambda dtype, world, folder: np.recarray(COUNT, dtype),
    "memmap": lambda dtype, world, folder: np.memmap(folder / "items", dtype, "w+", shape=COUNT),
    "frombuffer": lambda dtype, world, folder: np.frombuffer(bytearray(raw(dtype)), dtype),
    "nested": lambda dtype, world, folder: np.zeros(COUNT, [("m", "f8"), ("p", dtype)])["p"],
    "subarray": lambda dtype, world, folder: np.zeros(1, [("m", "f8"), ("p", dtype, (COUNT,))])["p"][0],
    "symmetric": lambda dtype, world, folder: world.zeros(COUNT, dtype, kind="pinned"),
    "peer": lambda dtype, world, folder: world.peer(world.zeros(COUNT, dtype, kind="pinned"), world.rank),
}
AS_A_VIEW = {
    "view": lambda dtype, world, folder: raw(dtype).view(dtype),
    "symmetric view": lambda dtype, world, folder: world.zeros(raw(dtype).size, "u1", kind="pinned").view(dtype),
}
ARRAYS = WITH_THE_DTYPE | AS_A_VIEW


def first_two(array):
    return array[["x", "y"]]


def first_two_by_offset(array):
    fields = [array.dtype.fields[name] for name in ("x", "y")]
    formats, offsets = zip(*fields, strict=True)
    return array.view({"names": ["u", "v"], "formats": formats, "offsets": offsets, "itemsize": array.itemsize})


SELECTIONS = {
    "list": first_two,
    "one in a list": lambda array: array[["x"]],
    "offsets": first_two_by_offset,
    "then sliced": lambda array: first_two(array).reshape(2, -1)[:, ::-1],
    "then recarray": lambda array: first_two(array).view(np.recarray),
    "then as_strided": lambda array: np.lib.stride_tricks.as_strided(first_two(array), writeable=True),
    "then nested": lambda array: array.view([("inner", first_two(array).dtype)]),
    "through a buffer": lambda array: np.frombuffer(memoryview(array), first_two(array).dtype),
}


@pytest.mark.parametrize("dtype", [PACKED, ALIGNED], ids=["packed", "aligned"])
@pytest.mark.parametrize("way", ARRAYS)
def test_some_fields_are_refused_however_the_view_was_made(world, tmp_path, way, dtype):
    array = ARRAYS[way](dtype, world, tmp_path)
    array["id"] = 100 + world.rank
    for name, select in SELECTIONS.items():
        if name == "through a buffer" and not array.flags.c_contiguous:
            continue
        some = select(array)
        if name == "then as_strided" and some.dtype != first_two(array).dtype:  # older NumPy names the gaps
            continue
        with pytest.raises(ValueError, match="selects some fields"):
            world.allgather(some, np.zeros(some.shape, some.dtype))
        assert (array["id"] == 100 + world.rank).all(), name


def test_every_call_that_writes_refuses_some_fields(world, tmp_path):
    size, device = world.size, world.device
    layout = shmem.Layout(world, (2 * size,), (0,))
    array = world.zeros(3 * 2 * size, kind="pinned").view(PACKED)
    some, flag = first_two(array), world.zeros(1, "i8", kind="pinned")
    src = np.ones(2 * size, some.dtype)
    path = world.comm.bcast(tmp_path / "items.npy")
    layout.save(path, src[:2])
    halo, transpose = shmem.Halo(layout, 0, some.dtype), shmem.Transpose(layout, layout, some.dtype)
    for _ in range(2):  # so that whatever remembers calls has seen this dtype at this address
        twin = np.zeros(2 * size, some.dtype)
        world.alltoall(twin, src)
        world.get(twin, some, world.rank)
    array["id"] = 7
    for write in [
        lambda: world.alltoall(some, src),
        lambda: world.ialltoall(some, src),
        lambda: world.alltoallv(some, src, [2] * size, [2] * size),
        lambda: world.allgather(some, src[:2]),
        lambda: world.put(some, src, world.rank),
        lambda: world.put_signal(some, src, flag, 1, world.rank),
        lambda: world.get(some, some, world.rank),
        lambda: device.copy(some, src),
        lambda: device.copy(world.peer(some, world.rank), src),
        lambda: device.memset(some, 0),
        lambda: halo.update(some[:2]),
        lambda: transpose(some[:2], src[:2]),
        lambda: layout.load(path, some[:2]),
    ]:
        with pytest.raises(ValueError, match="selects some fields"):
            write()
    world.barrier()
    assert (array["id"] == 7).all()


@pytest.mark.parametrize(
    ("way", "dtype"),
    [(way, dtype) for way in ARRAYS for dtype in (PADDED, NESTED, SPACED) if way in WITH_THE_DTYPE or dtype != SPACED],
)
def test_a_padded_dtype_is_a_destination(world, tmp_path, way, dtype):
    array, root = ARRAYS[way](dtype, world, tmp_path), world.size - 1
    array["y"] = pattern(COUNT, array["y"].dtype, world.rank)
    world.broadcast(array[::-1], root)
    world.barrier()
    np.testing.assert_array_equal(array["y"], pattern(COUNT, array["y"].dtype, root))


def test_padding_beside_a_field_does_not_excuse_a_selection(device):
    array = np.zeros(COUNT, [("full", ALIGNED), ("padded", PADDED)])
    with pytest.raises(ValueError, match="selects some fields"):
        device.memset(first_two(array["full"]), 1)
    assert not any(array.tobytes())


def test_one_field_and_all_fields_are_destinations(device):
    array = np.zeros(COUNT, PACKED)
    device.copy(array[["id", "x", "y"]], np.ones(COUNT, PACKED)[["id", "x", "y"]])
    device.copy(array["y"], np.full(COUNT, 2.0))
    assert array.tolist() == [(1, 2, 1)] * COUNT
