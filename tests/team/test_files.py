"""`Layout.save` and `load`, against NumPy's own reader and writer."""

import contextlib
import errno
import fcntl
import gc
import io
import os
import pickle
import resource
import stat
import struct
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from layouts import uneven
from support import assert_same, is_poison, need_ranks, pattern, poisoned, random_grid, scatter_strides, upload

import shmem
from shmem.layout._files import access, paths, streaming

pytestmark = [pytest.mark.any_route, pytest.mark.sampled(6)]

F_OFD_SETLK = 37  # not every build of Python has the name
PADDED = np.dtype([("id", "<i2"), ("x", "<f8", (2,)), ("tag", "S3")], align=True)


class Foreign:
    """An array that speaks only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.fixture(params=["direct", "two phases", "packed"])
def small_pieces(request, monkeypatch):
    monkeypatch.setattr(streaming, "PIECE_BYTES", 1500)
    monkeypatch.setattr(streaming, "SHORT_RUN_BYTES", 0 if request.param == "direct" else 1 << 60)
    monkeypatch.setattr(access, "_MEETING_SECONDS", 1e-3)
    if request.param == "packed":  # as for a NumPy array under a GPU backend
        monkeypatch.setattr(streaming, "_is_unreachable", lambda buffer: buffer.on_host)


def once(world, action, *arguments):
    """On rank 0, while no other rank looks at the files."""
    world.barrier()
    if world.rank == 0:
        action(*arguments)
    world.barrier()


def npy_bytes(array, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, version) if version else np.save(stream, array)
    return stream.getvalue()


def field(world, seed=0):
    """A layout, a whole array and this rank's block."""
    layout, whole = shmem.Layout(world, (6, 5, 14), (1, 1, 0)), pattern((6, 5, 14), "f8", seed)
    return layout, whole, upload(world, whole[layout.slices])


def test_the_stored_bytes_are_numpy_s(world, folder):
    layout, whole = shmem.Layout(world, (2, 3), (1, 0)), np.arange(6, dtype="<i2").reshape(2, 3)
    layout.save(folder / "a.npy", whole[layout.slices])
    header = b"\x93NUMPY\1\0v\0{'descr': '<i2', 'fortran_order': False, 'shape': (2, 3), }".ljust(127) + b"\n"
    assert (folder / "a.npy").read_bytes() == header + b"\0\0\1\0\2\0\3\0\4\0\5\0" == npy_bytes(whole)
    assert os.listdir(folder) == ["a.npy"]


@pytest.mark.parametrize("seed", range(8))
def test_random_layouts_and_arrays(world, folder, small_pieces, seed):
    rng, own = np.random.default_rng(seed), np.random.default_rng([seed, world.rank])
    ndim, dtype, batch = seed % 4 + 1, rng.choice(["u1", "f4", "c16"]), [(), (3,), (2, 1)][seed % 3]
    shape = tuple(rng.integers(1, 2 + round(1000 ** (1 / ndim)), ndim).tolist())
    layouts = uneven(world, shape), shmem.Layout(world, shape, random_grid(rng, world.size, ndim))
    writer, reader = layouts[:: 1 if seed % 2 else -1]
    whole, path = pattern((*batch, *shape), dtype, seed), folder / "a.npy"

    def some_kind_of(values):
        kind = own.integers(4)
        array = values.copy() if kind % 2 else upload(world, values.copy())
        return scatter_strides(array, own) if kind // 2 else array

    writer.save(path, some_kind_of(whole[(..., *writer.slices)]))
    assert path.read_bytes() == npy_bytes(whole)
    expected = whole[(..., *reader.slices)]
    for stored in whole, np.asfortranarray(whole.astype(whole.dtype.newbyteorder())):
        once(world, path.write_bytes, npy_bytes(stored) + b"trailing bytes")
        loaded = reader.load(path)
        assert world.is_symmetric(loaded)
        assert_same(world, loaded, expected)
        out = some_kind_of(np.zeros_like(expected))
        assert reader.load(path, out) is out
        assert_same(world, out, expected)


def test_a_file_loads_on_another_number_of_ranks(world, shuffled, folder):
    layout, whole, a = field(world)
    layout.save(folder / "a.npy", Foreign(a))
    fewer = shmem.Layout(shuffled, whole.shape[1:], (0, 0))
    out = poisoned(shuffled, (6, *fewer.shape), "f8")
    fewer.load(folder / "a.npy", Foreign(out))
    assert_same(world, out, whole[(..., *fewer.slices)])


@pytest.mark.parametrize(
    ("dtype", "version"),
    [
        (">c8", 1),
        ("?", 1),
        ("M8[s]", 1),
        (PADDED, 1),
        ([("温度", ">f4"), ("n", "<i2")], 3),
        ([("n" * 70_000, "u2")], 2),
    ],
    ids=lambda value: ascii(value)[:12],
)
def test_dtypes_and_versions(world, folder, small_pieces, dtype, version):
    layout, whole, path = shmem.Layout(world, (3, 7), (1, 0)), pattern((3, 7), dtype), folder / "a.npy"
    raw = whole.view(f"V{whole.itemsize}")
    layout.save(path, raw[layout.slices].view(whole.dtype))
    assert path.read_bytes() == npy_bytes(whole, (version, 0))
    for order in "<>":
        out = np.zeros(layout.shape, whole.dtype.newbyteorder(order))
        layout.load(path, out)
        found, expected = out.astype(whole.dtype), whole[layout.slices]
        for name in whole.dtype.names or [...]:  # padding is no part of the values
            assert found[name].tobytes() == expected[name].tobytes()


@pytest.mark.parametrize(("batch", "shape"), [((), (0, 4)), ((0,), (3, 4)), ((), (1, 1))])
def test_arrays_with_next_to_nothing(world, folder, batch, shape):
    layout, whole = shmem.Layout(world, shape, (0, 0)), pattern((*batch, *shape), "f4")
    layout.save(folder / "a.npy", whole[(..., *layout.slices)])
    assert (folder / "a.npy").read_bytes() == npy_bytes(whole)
    assert_same(world, layout.load(folder / "a.npy"), whole[(..., *layout.slices)])


def test_no_array_or_descriptor_outlives_the_call(world, folder, small_pieces):
    layout, _, a = field(world)
    layout.save(folder / "a.npy", a)
    gc.disable()
    try:
        values = world.device.to_host(a)
        layout.save(folder / "a.npy", values)
        references = weakref.ref(values), weakref.ref(layout.load(folder / "a.npy", values.copy()))
        del values
        assert [reference() for reference in references] == [None, None]
        assert not [link for link in Path("/proc/self/fd").iterdir() if folder in link.resolve().parents]
    finally:
        gc.enable()


def test_short_runs_become_large_accesses(world, folder, monkeypatch):
    layout, sizes, write = shmem.Layout(world, (4096, 16), (1, 0)), [], access.File.write
    monkeypatch.setattr(access.File, "write", lambda file, at, data: (sizes.append(data.size), write(file, at, data)))
    monkeypatch.setattr(streaming, "PIECE_BYTES", 1 << 16)
    layout.save(folder / "a.npy", layout.zeros("f8"))
    assert world.comm.allreduce(sizes) == [1 << 16] * 8


def test_short_reads_and_writes_are_continued(world, folder, small_pieces, monkeypatch):
    (layout, whole, a), path, pwrite, preadv = field(world), folder / "a.npy", os.pwrite, os.preadv
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", lambda file, data, at: pwrite(file, data[:13], at))
        patch.setattr(os, "preadv", lambda file, buffers, at: preadv(file, [buffers[0][:13]], at))
        layout.save(path, a)
        loaded = layout.load(path)
    assert path.read_bytes() == npy_bytes(whole)
    assert_same(world, loaded, whole[layout.slices])


def test_writes_keep_the_rules_for_sharing_a_page_on_nfs(world, folder, monkeypatch):
    """An NFS client sends whole pages of a file that it may read, and of one that its writes make longer."""
    (layout, whole, a), seen, pwrite = field(world), [], os.pwrite

    def note_and_write(file, data, at):
        seen.append((fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE, os.fstat(file).st_size))
        return pwrite(file, data, at)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", note_and_write)
        layout.save(folder / "a.npy", a)
    assert set(world.comm.allreduce(seen)) == {(os.O_WRONLY, len(npy_bytes(whole)))}


@pytest.mark.parametrize(
    "name", ["a b", "ufs:a.npy", "12:00:00", "поле 場 🌊", "é" * 127, "\udcff", "~", "deep"], ids=len
)
def test_names(world, folder, monkeypatch, name):
    layout, whole, a = field(world)
    if name == "deep":
        name = "/".join(["d" * 250] * 12) + "/a.npy"
        once(world, os.makedirs, (folder / name).parent)
    monkeypatch.chdir(folder)
    spellings = [name, os.fsencode(name), folder / name]
    layout.save(spellings[world.rank % 3], a)
    assert (folder / name).read_bytes() == npy_bytes(whole)
    assert len(os.listdir((folder / name).parent)) == 1
    assert_same(world, layout.load(spellings[(world.rank + 1) % 3]), whole[layout.slices])


def test_links_and_permissions_stay(world, folder):
    (layout, whole, a), real, link = field(world), folder / "real.npy", folder / "latest.npy"
    once(world, link.symlink_to, real.name)
    umask = os.umask(0o027)
    layout.save(link, a * 0)
    os.umask(umask)
    assert stat.S_IMODE(real.stat().st_mode) == 0o640
    once(world, real.chmod, 0o604)
    layout.save(link, a)
    assert link.is_symlink()
    assert (real.read_bytes(), stat.S_IMODE(real.stat().st_mode)) == (npy_bytes(whole), 0o604)


def test_paths_that_cannot_be_written(world, folder):
    layout, _, a = field(world)
    once(world, os.mkfifo, folder / "pipe")
    for path, kind, text in [
        (folder / "missing" / "a.npy", FileNotFoundError, "missing/a.npy"),
        (folder, IsADirectoryError, "Is a directory"),
        (folder / "pipe", OSError, "Not a regular file"),
        (folder / ("n" * 300), OSError, "too long"),
        (f"{folder}/new/", ValueError, "cannot name a file"),
        (3, TypeError, "str, bytes or Path"),
    ]:
        with pytest.raises(kind, match=text):
            layout.save(path, a)
        with pytest.raises(kind, match=text):
            layout.load(path)
    assert os.listdir(folder) == ["pipe"]


def test_bad_files_raise_the_same_error_everywhere(world, folder, monkeypatch):
    layout, whole, _ = field(world)
    good, archive, out = npy_bytes(whole), io.BytesIO(), poisoned(world, layout.shape, "f8")
    np.savez(archive, a=whole)
    monkeypatch.setattr(shmem.Team, "empty", None)  # no memory is taken
    for content, text in [
        (good[:-1], f"truncated: it has {len(good) - 1} bytes, and its header promises {len(good)}"),
        (good[:50], "truncated"),
        (good[:3], "truncated"),
        (b"", "is empty"),
        (b"1 2 3\n", "not a .npy file"),
        (archive.getvalue(), ".npz archive"),
        (pickle.dumps(whole), "a pickle"),
        (npy_bytes(whole.astype(object)), "pickled"),
        (npy_bytes(whole[:, 1:]), r"shape \(6, 4, 14\), which does not end in .* \(6, 5, 14\)"),
        (npy_bytes(whole[0]), r"shape \(5, 14\)"),
        (good.replace(b"NUMPY\1", b"NUMPY\4"), "version 4.0"),
        (good.replace(b"False", b"Fal(e"), "damaged header"),
        (good.replace(b"(6, 5, 14), }    ", b"(-1, 6, 5, 14), }"), "damaged header"),
        (good.replace(b"(6, 5, 14), }" + b" " * 16, b"(99999999999999, 6, 5, 14), }"), "truncated"),
    ]:
        once(world, (folder / "bad.npy").write_bytes, content)
        for given in None, out:
            with pytest.raises(ValueError, match=rf"bad\.npy' .*{text}") as caught:
                layout.load(folder / "bad.npy", given)
        assert len(set(world.comm.allgather(str(caught.value)))) == 1
    assert is_poison(world, out)


def test_one_rank_s_bad_array_raises_everywhere(world, folder):
    (layout, whole, a), path, odd = field(world), folder / "a.npy", world.rank == 0
    layout.save(path, a)
    for call, bad, kind, text in [
        (layout.load, a.astype("f4"), TypeError, "Nothing is cast"),
        (layout.load, a[None], ValueError, r"leading axes \(1,\), but"),
        (layout.load, np.broadcast_to(0.0, layout.shape), ValueError, "read-only"),
        (layout.save, a[1:], ValueError, "is expected"),
    ]:
        with pytest.raises(kind if odd else shmem.MismatchError, match=text if odd else "rank 0 passed a bad argument"):
            call(path, bad if odd else a)
    need_ranks(world, 2)
    for call, text in [
        (lambda: layout.save(folder / "b.npy" if odd else path, a), r"b\.npy"),
        (lambda: layout.load(folder / "b.npy" if odd else path), r"b\.npy"),
        (lambda: layout.save(path, a.astype("f4") if odd else a), "float32"),
        (lambda: layout.save(path, a[None] if odd else a), r"leading axes \(1,\)"),
        (lambda: layout.load(path, a if odd else None), "no out"),
    ]:
        with pytest.raises(shmem.MismatchError, match=text):
            call()
    assert (os.listdir(folder), path.read_bytes()) == (["a.npy"], npy_bytes(whole))


@contextlib.contextmanager
def file_size_limit(nbytes):
    old = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, old[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, old)


@pytest.mark.parametrize("fault", ["write", "fsync", "rename"])
def test_a_failed_save_leaves_the_old_file(world, folder, small_pieces, monkeypatch, fault):
    (layout, whole, a), path, write = field(world), folder / "a.npy", access.File.write
    layout.save(path, a)

    def write_half(file, offset, data):
        with file_size_limit(offset + data.size // 2):
            write(file, offset, data)

    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        if world.rank == 0:
            faults = {"write": (access.File, "write", write_half), "fsync": (os, "fsync", refuse)}
            patch.setattr(*faults.get(fault, (Path, "replace", refuse)))
        with pytest.raises(OSError, match=r"a\.npy") as caught:
            layout.save(path, a + 1)
    assert caught.value.errno == (errno.EFBIG if fault == "write" else errno.ENOSPC)
    assert (os.listdir(folder), path.read_bytes()) == (["a.npy"], npy_bytes(whole))
    assert_same(world, layout.load(path), whole[layout.slices])


def test_a_save_notices_lost_writes(world, folder, small_pieces, monkeypatch):
    need_ranks(world, 2)
    layout, path = shmem.Layout(world, (world.size, 700), (0, 1)), folder / "a.npy"
    layout.save(path, layout.zeros())
    for lost in range(world.size):
        a = np.zeros(layout.shape)
        a[:, 350] = world.rank == lost  # among zeros, which look the same when they are lost
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", lambda file, data, at: len(data))
            with pytest.raises(OSError, match=r"What rank \d+ wrote is not here"):
                layout.save(path, a)
    assert os.listdir(folder) == ["a.npy"]


@pytest.mark.parametrize("change", ["replaced", "shorter", "written to"])
def test_a_file_that_changes_once_it_is_open_gives_no_mixture(world, folder, monkeypatch, change):
    (layout, whole, a), path, read = field(world), folder / "a.npy", streaming.npy.read
    layout.save(path, a)
    once(world, os.utime, path, (0, 0))  # the clock of a file system ticks slowly

    def replace():
        np.save(folder / "b.npy", whole + 1)
        (folder / "b.npy").replace(path)

    changes = {
        "replaced": replace,
        "shorter": lambda: os.truncate(path, path.stat().st_size - 8),
        "written to": lambda: np.save(path, whole + 1),
    }

    def read_and_change(file):
        header = read(file)
        world.comm.Barrier()
        if world.rank == 0:
            changes[change]()
        return header

    monkeypatch.setattr(streaming.npy, "read", read_and_change)
    if change == "replaced":
        assert_same(world, layout.load(path), whole[layout.slices])
    else:
        with pytest.raises(OSError, match=change):
            layout.load(path)


@contextlib.contextmanager
def open_in_turn(world, monkeypatch, contents):
    """Within the block, `load` finds `contents[rank]` at the path. Neighbours with one object have one file."""
    open_regular = paths.open_regular

    def replace_and_open(path):
        for rank, content in enumerate(contents):
            if rank == world.rank:
                if rank == 0 or content is not contents[rank - 1]:
                    path.unlink(missing_ok=True)
                    path.write_bytes(content)
                    os.utime(path, (0, 0))
                file = open_regular(path)
            world.comm.Barrier()
        return file

    with monkeypatch.context() as patch:
        patch.setattr(paths, "open_regular", replace_and_open)
        yield


@pytest.fixture
def bytes_read(monkeypatch):
    """The size of each of this rank's reads after the header."""
    sizes, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: (sizes.append(preadv(*arguments)), sizes[-1])[1])
    return sizes


@pytest.fixture
def nodes(open_world, monkeypatch):
    """A world in which each rank is a node."""
    monkeypatch.setenv("SHMEM_PRETEND_NODES", "512")
    with open_world(transport="auto") as world:
        need_ranks(world, 2)
        yield world


def test_copies_that_differ_are_refused(world, folder, monkeypatch):
    need_ranks(world, 2)
    monkeypatch.setattr(streaming, "PIECE_BYTES", 1024)
    (layout, whole, _), path = field(world), folder / "a.npy"
    good, out = npy_bytes(whole), poisoned(world, layout.shape, "f8")
    others = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in (128, 255, 256, 1777, len(good) - 1)]
    others.append(good[:256] + good[512:768] + good[256:512] + good[768:])
    others.append(npy_bytes(whole.view("i8")))
    for other in others:
        for contents in [other] + [good] * (world.size - 1), [good] * (world.size - 1) + [other]:
            with (
                open_in_turn(world, monkeypatch, contents),
                pytest.raises(shmem.MismatchError, match=r"a\.npy' is not the same on all ranks: rank \d found"),
            ):
                layout.load(path, out)
    assert is_poison(world, out)


def test_equal_copies_load_and_each_is_compared_once(world, folder, monkeypatch, bytes_read):
    need_ranks(world, 2)
    monkeypatch.setattr(streaming, "PIECE_BYTES", 1024)
    (layout, whole, _), path = field(world), folder / "a.npy"
    good = npy_bytes(whole)
    with open_in_turn(world, monkeypatch, [good] * (world.size - 1) + [good + b"trailing bytes"]):
        assert_same(world, layout.load(path), whole[layout.slices])
    assert world.comm.allreduce(sum(bytes_read)) == 2 * len(good) + whole.nbytes


@pytest.mark.parametrize("locked", [False, True])
def test_cloned_nodes_give_different_files_the_same_numbers(nodes, folder, monkeypatch, locked):
    (layout, whole, _), path = field(nodes), folder / "a.npy"
    contents = [npy_bytes(whole + rank) for rank in range(nodes.size)]
    once(nodes, path.write_bytes, contents[0])
    status = nodes.comm.bcast(path.stat())
    with contextlib.ExitStack() as stack:

        def lock_all_and_stat(file):
            if locked:  # as another program might. This lock must not pass for rank 0's
                other = os.open(f"/proc/self/fd/{file}", os.O_RDONLY)
                stack.callback(os.close, other)
                fcntl.fcntl(other, F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_RDLCK, 0, 0, 0, 0))
            return status

        stack.enter_context(open_in_turn(nodes, monkeypatch, contents))
        stack.enter_context(mock.patch.object(os, "fstat", lock_all_and_stat))
        with pytest.raises(shmem.MismatchError, match="found the checksum"):
            layout.load(path)


@pytest.mark.parametrize("locks", ["shared", "local", "refused"])
def test_a_file_that_nodes_share_is_read_once_if_locks_show_it(nodes, folder, monkeypatch, bytes_read, locks):
    (layout, whole, _), path = field(nodes), folder / "a.npy"
    once(nodes, np.save, path, whole)
    if locks != "shared":
        failure = OSError(errno.ENOLCK, "No locks available") if locks == "refused" else None
        monkeypatch.setattr(fcntl, "lockf", mock.Mock(side_effect=failure))
        if failure:
            monkeypatch.setattr(fcntl, "fcntl", mock.Mock(side_effect=failure))
    assert_same(nodes, layout.load(path), whole[layout.slices])
    compared = 0 if locks == "shared" else nodes.size * path.stat().st_size
    assert nodes.comm.allreduce(sum(bytes_read)) == whole.nbytes + compared


def test_only_abandoned_drafts_are_removed(world, folder):
    (layout, _, a), path = field(world), folder / "a.npy"
    mark = world.comm.bcast(paths.new_mark())
    running, elsewhere, old = (paths.Draft(path, m).path for m in (mark, "0a0a0a0a-1-00000000", "0a0a0a0a-2-00000000"))
    dead, other = paths.Draft(path, f"{mark[:8]}-99999999-00000000").path, paths.Draft(folder / "b.npy", mark).path
    for draft in running, elsewhere, old, dead, other:
        once(world, draft.touch)
    for draft in old, other:
        once(world, os.utime, draft, (0, 0))
    layout.save(path, a)
    assert set(folder.iterdir()) == {path, running, elsewhere, other}


@pytest.mark.large
@pytest.mark.parametrize("cut", ["rows", "columns"])
def test_a_block_past_2_gib(open_world, folder, cut):
    shape, marks = (32_771, 65_537), [0, 16_383, 16_384, 32_767, 32_768, 32_769]
    with open_world() as world:
        first, last = np.s_[:-1, :], np.s_[-1:, :]
        if cut == "columns":
            first, last = first[::-1], last[::-1]
        own = {0: first, world.size - 1: last}.get(world.rank, np.s_[:0, :0]) if world.size > 1 else ...
        layout, path = shmem.Layout.from_slices(world, shape, own), folder / "a.npy"
        a = world.device.xp.full(layout.shape, 1, "u1")
        rows = {row: pattern(shape[1], "u1", row) for row in marks}
        mine = {row: values[layout.slices[1]] for row, values in rows.items() if row < len(a) > 1}
        for row, values in mine.items():
            a[row] = upload(world, values)
        layout.save(path, a)
        stored = np.load(path, mmap_mode="r")
        assert all((stored[row] == values).all() for row, values in rows.items())
        assert (stored[-1] == 1).all()
        a[...] = 0
        layout.load(path, a)
        for row, values in mine.items():
            assert_same(world, a[row], values)
            a[row] = 1
        assert not a.size or int(a.min()) == int(a.max()) == 1
