"""The tables of docs/migrating.md. The code in their cells is what runs here, and no row may be left out."""

import contextlib
import copy
import itertools
import re

import numpy as np
import pytest
import scipy.fft
from support import ROOT, pattern

import shmem

pytestmark = pytest.mark.any_route

PAGE = (ROOT / "docs" / "migrating.md").read_text()
THEIRS, OURS = 0, -1


def rows_of(library):
    section = PAGE.partition(f"\n## From {library}\n")[2].partition("\n## ")[0]
    return [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]


def run_cell(cell, scope):
    """Runs the cell's code spans, and returns the value of the last if it is an expression."""
    spans = re.findall(r"`([^`]+)`", cell)
    assert spans
    for span in spans:
        try:
            code = compile(span, "migrating.md", "eval")
        except SyntaxError:
            code = compile(span, "migrating.md", "exec")
        value = eval(code, scope)
    return value


@contextlib.contextmanager
def table(library, side=OURS, **names):
    """Yields a function that runs the one row that holds some words, and the variables of the code."""
    rows, scope, done = rows_of(library), {"shmem": shmem, **names}, set()

    def run(words):
        (number,) = [number for number, row in enumerate(rows) if words in " | ".join(row)]
        done.add(number)
        return run_cell(rows[number][side], scope)

    yield run, scope
    assert rows and [row for number, row in enumerate(rows) if number not in done] == []


def host(world, a):
    return world.device.to_host(a)


def mpi_variables(world):
    rank, size = world.rank, world.size
    counts = np.array([[(2 * i + j + 1) % 3 for j in range(size)] for i in range(size)])
    layout, root = shmem.Layout(world, (2 * size + 1,), (0,)), size - 1
    arrays = {name: pattern(6 * size, "f8", rank, seed) for seed, name in enumerate(["src", "dst", "a"])}
    arrays |= {"block": pattern(6, "f8", rank), "mine": pattern(layout.shape, "f8", rank), "old": np.zeros(1)}
    arrays |= {"u": pattern(layout.shape[0] + 2, "f8", rank), "one": np.ones(1), "team": None}
    arrays["whole"] = pattern(layout.global_shape, "f8", 9) if rank == root else None
    constants = {"counts": counts[rank], "recv_counts": counts[:, rank].copy(), "layout": layout, "root": root}
    constants |= {"at": 3 * np.arange(size)[::-1], "to": 4 * np.arange(size) + 1, "color": rank % 2, "key": -rank}
    constants |= {"sizes": [3] + [2] * (size - 1), "left": (rank - 1) % size, "right": (rank + 1) % size}
    return arrays, constants | {"world": world, "comm": world.comm, "MPI": shmem.system.MPI}


@pytest.mark.parametrize("row", rows_of("mpi4py"), ids=lambda row: re.findall(r"\.(\w+)", row[0])[0])
def test_mpi4py_gives_the_same(world, row):
    MPI, (arrays, constants) = shmem.system.MPI, mpi_variables(world)
    win, triple = MPI.Win.Allocate(arrays["a"].nbytes, 8, comm=world.comm), MPI.DOUBLE.Create_contiguous(3).Commit()
    constants |= {"win": win, "triple": triple, "halo": shmem.Halo(constants["layout"], 1, "f8")}
    windows, outcomes = (np.frombuffer(win.tomemory()), world.empty(6 * world.size, kind="pinned")), []
    for cell, shared in zip(row, windows, strict=True):
        shared[:] = arrays["a"]
        world.barrier()
        scope = {**constants, **copy.deepcopy(arrays), "shared": shared}
        value = run_cell(cell, scope)
        world.barrier()
        if team := scope.pop("team"):
            value = team.rank, team.size
            team.free() if isinstance(team, MPI.Comm) else team.close()
        found = {name: host(world, scope[name]) for name in ["shared", *arrays] if scope.get(name) is not None}
        outcomes.append((found, None if value is True or "Alltoallv" in row[0] or "Allgatherv" in row[0] else value))
    win.Free()
    triple.Free()
    (theirs, their_value), (ours, our_value) = outcomes
    assert ours.keys() == theirs.keys() and np.array_equal(our_value, their_value)
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-14, err_msg=name)


def modes_of_padded(whole, shape):
    """The spectrum that both libraries give, and where it has no Nyquist mode."""
    k = np.ix_(*(np.fft.fftfreq(m, 1 / m).astype(int) for m in shape[:2]), np.arange(shape[2] // 2 + 1))
    regular = (2 * abs(k[0]) != shape[0]) & (2 * abs(k[1]) != shape[1]) & (2 * k[2] != shape[2])
    return np.fft.rfftn(whole, norm="forward")[k], regular


@pytest.mark.parametrize("side", [OURS, THEIRS], ids=["shmem", "mpi4py_fft"])
def test_mpi4py_fft(world, side):
    shape, names = (16, 12, 20), {"world": world, "comm": world.comm, "dtype": np.dtype("f8")}
    if side == THEIRS:
        library = pytest.importorskip("mpi4py_fft")
        names |= {name: getattr(library, name) for name in ("PFFT", "newDistArray", "fftw")}
    spectra = {
        "`fft = PFFT(comm, shape, dtype=dtype)`": lambda a: np.fft.rfftn(a, norm="forward"),
        "axes=(2, 0)": lambda a: np.fft.rfftn(a, axes=(2, 0), norm="forward"),
        "padding=": lambda a: modes_of_padded(a, shape)[0],
        "transforms=": lambda a: np.fft.rfftn(scipy.fft.dct(a, norm="forward"), axes=(0, 1), norm="forward"),
    }
    with table("mpi4py-fft", side, shape=shape, **names) as (run, scope):
        for number, (words, transform) in enumerate(spectra.items()):
            run(words)
            run("u, u_hat =")
            u, u_hat, (mine, my_modes), (local, full) = scope["u"], scope["u_hat"], run("local_slice"), run("fft.shape")
            assert (u.shape, full) == (local, (24, 18, 30) if words == "padding=" else shape)
            assert run("rank=1").shape == (3, *local)
            whole = pattern(full, "f8", number)
            world.device.copy(u, whole[mine])
            if number == 0:
                pencils, target = (shmem.Layout(world, shape, grid) for grid in [(0, 0, 1), (0, 1, 0)])
                run("redistribute")
                assert mine == pencils.slices and np.array_equal(host(world, scope["v"]), whole[target.slices])

            run("fft.forward")
            found, expected = host(world, u_hat), transform(whole)
            regular = modes_of_padded(whole, shape)[1] if words == "padding=" else np.ones(expected.shape, bool)
            np.testing.assert_allclose(found * regular[my_modes], (expected * regular)[my_modes], atol=1e-14)
            keeps_nyquist = world.comm.allreduce(int(found[~regular[my_modes]].any())) > 0
            assert keeps_nyquist == (side == THEIRS and words == "padding=")

            world.device.copy(u_hat, (2 * expected * regular)[my_modes])
            run("fft.backward")
            blocks = world.comm.allgather((mine, host(world, u)))
            for cuts, values in blocks:
                whole[cuts] = values
            np.testing.assert_allclose(transform(whole) * regular, 2 * expected * regular, atol=1e-14)
            run("destroy")


def test_cudecomp(world):
    """Ranks fill the process grid row by row, and remainders go to the lowest."""
    shape, widths, periods = (7, 11, 9), (1, 2, 1), (True, False, True)
    columns = max(n for n in (1, 2, 3) if world.size % n == 0)
    rows, (row, column) = world.size // columns, divmod(world.rank, columns)

    def pencil(axis):
        parts, cuts = iter([(rows, row), (columns, column)]), []
        for other, n in enumerate(shape):
            count, place = (1, 0) if other == axis else next(parts)
            own = np.array_split(np.arange(n), count)[place]
            cuts.append(slice(own[0], own[-1] + 1))
        return tuple(cuts)

    whole, xp = pattern(shape, "f8"), world.device.xp
    names = {"shape": shape, "rows": rows, "columns": columns, "widths": widths, "periods": periods, "dtype": "f8"}
    with table("cuDecomp", world=world, buffer=xp.asarray(whole[pencil(0)].ravel("F")), **names) as (run, scope):
        for axis, name in enumerate("xyz"):
            run(f"info({axis})")
            assert scope[name].slices == pencil(axis)
        assert run("`lo`") == [(cut.start, cut.stop - 1) for cut in pencil(0)]
        run("X fastest")
        scope["b"] = b = scope["y"].zeros()
        run("out=b)")
        assert np.array_equal(host(world, b), whole[pencil(1)])

        run("info(0, halo")
        scope["a"][scope["halo"].interior] = xp.asarray(-whole[pencil(0)])
        run("update_halos_x")
        padded = np.pad(np.pad(-whole, [(1, 1), (0, 0), (1, 1)], "wrap"), [(0, 0), (2, 2), (0, 0)])
        window = tuple(slice(cut.start, cut.stop + 2 * width) for cut, width in zip(pencil(0), widths, strict=True))
        assert np.array_equal(host(world, scope["a"]), padded[window])
        run("input_halo_extents")
        assert np.array_equal(host(world, b), -whole[pencil(1)])


def test_heffte(world):
    """Boxes include both corners. The full scale is 1 over the number of points, and the symmetric one its root."""
    shape = (8, 6, 2 * world.size + 1)
    low, high = (0, 0, 2 * world.rank + (world.rank > 0)), (7, 5, 2 * world.rank + 2)
    box, points = np.s_[:, :, low[2] : high[2] + 1], np.prod(shape)
    scales = {"`scale::none` forward": 1, "`scale::full` forward": 1 / points, "symmetric": points**-0.5}
    with table("heFFTe", world=world, shape=shape, low=low, high=high) as (run, scope):
        run("box3d")
        for (words, scale), real in itertools.product(scales.items(), (False, True)):
            whole = pattern(shape, "f8" if real else "c16")
            expected = scale * np.fft.fftn(whole)[: shape[0] // 2 + 1 if real else None]
            outbox = shmem.Layout(world, expected.shape, (0, 0, 0))
            scope |= {"outbox": outbox, "buffer": world.device.xp.asarray(whole[box].ravel("F"))}
            for step in words, "first index fastest", "fft3d_r2c<" if real else "fft3d<", "fft.forward":
                run(step)
            np.testing.assert_allclose(host(world, scope["v"]), expected[outbox.slices], atol=1e-12)
            scope["v"] *= 2
            run("fft.backward")
            np.testing.assert_allclose(host(world, scope["u"]), 2 * whole[box], atol=1e-12)
            scope["plan"].close()


def test_the_shmem_libraries(comm):
    """As OpenSHMEM defines each call."""
    rank, size = comm.rank, comm.size
    pe, left, sources = (rank + 1) % size, (rank - 1) % size, np.arange(2 * size * size).reshape(size, -1)
    names = {"pe": pe, "n": 5, "dtype": "i4", "root": size - 1, "start": size - 1, "stride": -1, "size": size}
    with table("a SHMEM", comm=comm, xrange=2, block=sources[rank, :2].copy(), **names) as (run, scope):
        run("_init_attr")
        world = scope["world"]
        assert run("_my_pe") == (rank, size)
        run("_malloc")
        a, (peer, address) = scope["a"], run("_ptr")
        assert world.is_symmetric(a) and (a.shape, a.dtype) == ((5,), "i4")
        assert (peer is not None) == (address is not None) == (world.route(pe) == "direct")
        run("_free")
        assert not world.is_symmetric(a)
        run("split_strided")
        assert (scope["team"].rank, run("translate_pe")) == (size - 1 - rank, size - 1)
        run("team_destroy")
        with pytest.raises(shmem.ClosedError):
            scope["team"].barrier()
        run("split_2d")
        assert (scope["row"].rank, scope["column"].rank) == (rank % 2, rank // 2)

        dst, src, flags = (world.zeros(n, "i8", kind="pinned") for n in (2 * size, 2 * size, 3))
        scope |= {"dst": dst, "src": src, "flags": flags}
        for steps, expected in [
            (["alltoallmem"], sources[:, 2 * rank : 2 * rank + 2].ravel()),
            (["broadcastmem"], -sources[-1]),
            (["fcollect"], sources[:, :2].ravel()),
            (["sum_reduce_on"], sources.sum(0)),
            (["putmem_on", "_quiet", "barrier_on_stream"], sources[left]),
            (["getmem"], sources[pe]),
            (["putmem_signal", "signal_wait_until"], sources[left]),
        ]:
            dst[:], src[:] = -sources[rank], sources[rank]
            run("`…_barrier`")
            for step in steps:
                run(step)
            assert np.array_equal(host(world, dst), expected), steps
            world.barrier()
        assert (run("_test"), run("wait_until_any")) == (True, 1)
        assert (run("fetch_add"), run("fetch_add")) == (0, 5)
        run("reducescatter")
        assert np.array_equal(scope["block"], sources.sum(0)[2 * rank : 2 * rank + 2])
        run("_finalize")
        assert "closed" in repr(world)
