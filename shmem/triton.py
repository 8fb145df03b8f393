"""Peer pointers, signals and waits for your own Triton kernels, with the meanings of `shmem_device.h`.

Call these functions inside a kernel. Each acts once for the whole program, and not once for each of its threads. They
compile for NVIDIA's GPUs and for AMD's gfx90a, gfx942 and gfx950. On the host backend, set ``TRITON_INTERPRET=1``
before importing Triton or this module.

A kernel takes ``torch.from_dlpack(team.peer_table(a))``, and runs on PyTorch's current stream. Nothing checks its ranks
and offsets.
"""

import os
import time
from typing import Any

import triton
import triton.language as tl

__all__ = ["EQ", "GE", "GT", "LE", "LT", "NE", "peer", "signal_add", "signal_set", "wait_until"]

EQ, NE, LT, LE, GT, GE = map(tl.constexpr, ("==", "!=", "<", "<=", ">", ">="))


@triton.jit
def peer(table: tl.tensor, rank: tl.tensor, dtype: tl.dtype) -> tl.tensor:
    """Point to a symmetric array on a rank.

    Parameters
    ----------
    table : pointer
        To the result of `Team.peer_table`.
    rank : int
        Any of the team's, this one included. A block of ranks gives a block of pointers.
    dtype : tl.dtype or pointer
        The type of the elements, such as ``tl.float32``. A pointer, or its ``dtype``, stands for what it points to.

    Returns
    -------
    pointer
        To the first element. It is null where loads and stores cannot reach: then ``pointer.to(tl.int64) == 0``.

    Raises
    ------
    triton.TritonError
        When the kernel is compiled, if `table` does not point to 64-bit integers, or `dtype` is not one of Triton's.
    """
    _check_table(table)
    return tl.load(table + rank).to(_pointer_type(dtype))


@triton.jit
def signal_set(word: tl.tensor, value: tl.tensor) -> None:
    """Set a signal, after the earlier loads and stores of all threads of this program.

    Parameters
    ----------
    word : pointer
        To one 32- or 64-bit integer of a symmetric array, on any rank.
    value : int
        It is converted to the signal's type.

    Raises
    ------
    triton.TritonError
        When the kernel is compiled, if `word` or `value` is a block or has another type.
    """
    _check_signal(word, value)
    _set(word, tl.cast(value, word.dtype.element_ty))


@triton.jit
def signal_add(word: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Add to a signal atomically and once, after the earlier loads and stores of all threads of this program.

    Parameters
    ----------
    word, value
        As for `signal_set`, which also lists the errors.

    Returns
    -------
    int
        The old value. To read what other signallers have stored, call `wait_until` first.
    """
    _check_signal(word, value)
    return _add(word, tl.cast(value, word.dtype.element_ty))


@triton.jit
def wait_until(word: tl.tensor, cmp: tl.constexpr, value: tl.tensor, seconds: tl.tensor) -> tl.tensor:
    """Wait until a signal passes a comparison. All threads of this program then see what the signaller stored before.

    The kernel that signals must be able to run meanwhile: on a GPU, see `Team.kernels_can_wait`.

    Parameters
    ----------
    word, value
        As for `signal_set`.
    cmp : {EQ, NE, LT, LE, GT, GE, "==", "!=", "<", "<=", ">", ">="}
        A compile-time constant. The signal is on the left.
    seconds : float
        The time limit. With 0, the signal is read once.

    Returns
    -------
    bool
        False if the time ran out. Nothing else reports that.

    Raises
    ------
    triton.TritonError
        When the kernel is compiled, as for `signal_set`, or if `cmp` is none of these.
    """
    _check_signal(word, value)
    _check_comparison(cmp)
    return _wait(word, cmp, tl.cast(value, word.dtype.element_ty), tl.cast(seconds, tl.float32))


# Checks of arguments, which run while a kernel is compiled


@triton.constexpr_function
def _describe(argument: object) -> str:
    if not isinstance(argument, tl.tensor):
        return repr(argument)
    return f"a {'block' if argument.type.is_block() else 'run-time value'} of {argument.dtype}"


@triton.constexpr_function
def _points_to(argument: object, *dtypes: tl.dtype) -> bool:
    return isinstance(argument, tl.tensor) and argument.type.is_ptr() and argument.type.element_ty in dtypes


@triton.constexpr_function
def _check_table(table: object) -> None:
    if not _points_to(table, tl.uint64, tl.int64):
        raise TypeError(f"table must point to the 64-bit addresses of team.peer_table, but is {_describe(table)}")


@triton.constexpr_function
def _pointer_type(dtype: Any) -> tl.dtype:
    if isinstance(dtype, tl.tensor) and dtype.dtype.is_ptr():
        return dtype.dtype
    if not isinstance(dtype, tl.dtype):
        raise TypeError(f"dtype must be a type such as tl.float32, or a pointer, but is {_describe(dtype)}")
    return dtype if dtype.is_ptr() else tl.pointer_type(dtype)


@triton.constexpr_function
def _check_signal(word: object, value: Any) -> None:
    if not _points_to(word, tl.int32, tl.uint32, tl.int64, tl.uint64):
        raise TypeError(f"word must point to one 32- or 64-bit integer, but is {_describe(word)}")
    if not (value.type.is_int() if isinstance(value, tl.tensor) else isinstance(value, int)):
        raise TypeError(f"value must be one integer, but is {_describe(value)}")


@triton.constexpr_function
def _check_comparison(cmp: object) -> None:
    if not isinstance(cmp, str) or cmp not in ("==", "!=", "<", "<=", ">", ">="):
        known = "EQ, NE, LT, LE, GT or GE, or '==', '!=', '<', '<=', '>' or '>='"
        raise ValueError(f"cmp must be a constant, one of {known}, but is {_describe(cmp)}")


# On a GPU. Triton's own atomics will not do: one thread makes them, and need not wait for the others' stores. AMD's
# cache operations and waits are in assembly, where the compiler cannot drop them: see `release_fence` in the header.

_AWAIT_MEMORY = tl.constexpr("\ns_waitcnt vmcnt(0)\n")
_WAITING, _LATE, _PASSED = map(tl.constexpr, range(3))


@tl.core.builtin
def _architecture(_semantic: Any = None) -> tl.constexpr:
    """What the kernel is being compiled for. `tl.target_info` would give the GPU that is present."""
    options = _semantic.builder.options
    if options.num_ctas != 1:
        raise ValueError("signals and waits need num_ctas=1, since their barriers span one block of threads")
    if options.backend_name == "cuda":
        return tl.constexpr("nvidia")
    if options.arch not in ("gfx90a", "gfx942", "gfx950"):
        raise ValueError(f"signals and waits compile for NVIDIA, gfx90a, gfx942 and gfx950, but not for {options.arch}")
    return tl.constexpr(options.arch)


@tl.core.builtin
def _threads(_semantic: Any = None) -> tl.tensor:
    """A block with one element in each thread of the program: its number."""
    options = _semantic.builder.options
    return tl.arange(0, options.num_warps * options.warp_size, _semantic=_semantic)


@triton.jit
def _assembly(text: tl.constexpr, constraints: tl.constexpr, operands: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    """Instructions that no load or store is moved across. Triton requires a result, `$0`, even if none is written."""
    return tl.inline_asm_elementwise(text, constraints + ",~{memory}", operands, dtype.value, is_pure=False, pack=1)


@triton.jit
def _gather() -> None:
    """A barrier after which one thread's signal covers the whole program. On AMD that signal may be relaxed."""
    if _architecture() == "gfx90a":
        _assembly("buffer_wbl2" + _AWAIT_MEMORY, "=v", (), tl.int32)
    elif _architecture() != "nvidia":
        _assembly("buffer_wbl2 sc0 sc1" + _AWAIT_MEMORY, "=v", (), tl.int32)
    tl.debug_barrier()


@triton.jit
def _set_on_gpu(word: tl.tensor, value: tl.tensor) -> None:
    """A store and no exchange, since some links between GPUs have no atomics."""
    _gather()
    if _architecture() == "nvidia":
        wide: tl.constexpr = value.dtype.primitive_bitwidth == 64
        store: tl.constexpr = "st.release.sys.u64" if wide else "st.release.sys.u32"
        text: tl.constexpr = "{ .reg .pred first; setp.eq.u32 first, $3, 0; @first " + store + " [$1], $2; }"
        _assembly(text, "=r,l,l,r" if wide else "=r,l,r,r", (word, value, _threads()), tl.int32)
    else:
        tl.store(word, value, cache_modifier=".wt")


@triton.jit
def _add_on_gpu(word: tl.tensor, value: tl.tensor) -> tl.tensor:
    _gather()
    return tl.atomic_add(word, value, sem="release" if _architecture() == "nvidia" else "relaxed", scope="sys")


@triton.jit
def _load(word: tl.tensor) -> tl.tensor:
    """The signal as each thread reads it, with an acquire that is complete."""
    words = tl.broadcast_to(word, _threads().shape)
    dtype: tl.constexpr = word.dtype.element_ty
    wide: tl.constexpr = dtype.primitive_bitwidth == 64
    if _architecture() == "nvidia":
        load: tl.constexpr = "ld.acquire.sys.u64" if wide else "ld.acquire.sys.u32"
        return _assembly(load + " $0, [$1];", "=l,l" if wide else "=r,l", (words,), dtype)
    else:
        mi200: tl.constexpr = _architecture() == "gfx90a"
        name: tl.constexpr = "global_load_dwordx2" if wide else "global_load_dword"
        read: tl.constexpr = name + " $0, $1, off " + ("glc" if mi200 else "sc0 sc1")
        invalidate: tl.constexpr = "buffer_invl2\nbuffer_wbinvl1_vol" if mi200 else "buffer_inv sc0 sc1"
        return _assembly(read + _AWAIT_MEMORY + invalidate + _AWAIT_MEMORY, "=&v,v", (words,), dtype)


@triton.jit
def _now() -> tl.tensor:
    """Each thread's clock, in nanoseconds."""
    if _architecture() == "nvidia":
        return _assembly("mov.u64 $0, %globaltimer;", "=l,r", (_threads(),), tl.int64)
    else:
        ticks = _assembly("s_memrealtime $0\ns_waitcnt lgkmcnt(0)", "=s,v", (_threads(),), tl.int64)
        return ticks * (40 if _architecture() == "gfx90a" else 10)  # 25 or 100 MHz


@triton.jit
def _compare(a: tl.tensor, cmp: tl.constexpr, b: tl.tensor) -> tl.tensor:
    if cmp == EQ:
        return a == b
    elif cmp == NE:
        return a != b
    elif cmp == LT:
        return a < b
    elif cmp == LE:
        return a <= b
    elif cmp == GT:
        return a > b
    else:
        return a >= b


@triton.jit
def _wait_on_gpu(word: tl.tensor, cmp: tl.constexpr, value: tl.tensor, seconds: tl.tensor) -> tl.tensor:
    start = _now()
    state = _WAITING
    while state == _WAITING:
        in_time = (_now() - start).to(tl.float32) < seconds * 1e9
        passed = _compare(_load(word), cmp, value)
        # Threads may read different times and values. They must leave together, or a later barrier would hang.
        state = tl.max(tl.where(passed, _PASSED, tl.where(in_time, _WAITING, _LATE)))
    tl.debug_barrier()  # the others rely on the acquire of the thread that saw the signal
    return state == _PASSED


# In the interpreter, where a program is one thread of Python, and atomics are the processor's


def _set_on_host(word: tl.tensor, value: tl.tensor) -> None:
    tl.atomic_xchg(word, value, sem="release")


def _add_on_host(word: tl.tensor, value: tl.tensor) -> tl.tensor:
    return tl.atomic_add(word, value, sem="release")


def _wait_on_host(word: tl.tensor, cmp: tl.constexpr, value: tl.tensor, seconds: tl.tensor) -> tl.tensor:
    start = time.monotonic()
    while True:
        in_time = seconds > time.monotonic() - start
        passed = _compare(tl.atomic_add(word, 0, sem="acquire"), cmp, value)
        if passed or not in_time:
            return passed
        os.sched_yield()


if triton.knobs.runtime.interpret:
    _set, _add, _wait = _set_on_host, _add_on_host, _wait_on_host
else:
    _set, _add, _wait = _set_on_gpu, _add_on_gpu, _wait_on_gpu
