"""The check of AMD's machine code: on small listings, and on what `shmem_device.h` compiles to."""

from pathlib import Path

import machine_code
import pytest
from amd_compiler import assemble_for, compile_for
from machine_code import Listing, unfinished_accesses, unfinished_invalidations, unfinished_write_backs

import shmem

WAIT, FLAG = "s_waitcnt vmcnt(0)", "global_store_dword v0, v1, s[6:7] sc0 sc1"
STORE, ADD = "global_store_dwordx2 v[0:1], v[2:3], off", "global_atomic_add v0, v1, s[2:3]"
FAR_BRANCH = (
    "s_getpc_b64 s[0:1] | .Lpost_getpc0: | s_add_u32 s0, s0, (.LBB0_2-.Lpost_getpc0)&4294967295"
    " | s_addc_u32 s1, s1, (.LBB0_2-.Lpost_getpc0)>>32 | s_setpc_b64 s[0:1]"
)

HEADER = (Path(shmem.get_include()) / "shmem_device.h").read_text().replace("#pragma once", "")
# Each release follows a load that is complete, where a compiler sees no reason for a wait.
RELEASES = {
    "signal_set": "if (data[threadIdx.x]) shmem::signal_set(flag, 1);",
    "signal_add": "if (data[threadIdx.x]) shmem::signal_add(flag, 1);",
    "gather_block": "if (data[threadIdx.x]) shmem::gather_block();",
    "put_signal_block": "if (data[threadIdx.x]) shmem::put_signal_block(data, data + 99, *data, flag, 1);",
}


def listing(code: str) -> Listing:
    return Listing(code.replace(" | ", "\n") + "\ns_endpgm")


def kernel(body: str) -> str:
    return HEADER + f'extern "C" __global__ void probe(int* data, int* flag) {{ {body} }}'


@pytest.mark.parametrize(
    "rest",
    [
        FLAG,
        ADD,
        "flat_atomic_cmpswap v0, v[0:1], v[2:3] sc0",
        "s_barrier",
        "s_swappc_b64 s[30:31], s[4:5]",
        "s_setpc_b64 s[30:31]",
        f"s_waitcnt lgkmcnt(0) | {FLAG}",
        f"s_waitcnt vmcnt(1) | {FLAG}",
        f"; {WAIT} | {FLAG}",
        f"{FLAG} | {WAIT}",
        f"s_cbranch_execz .LBB0_2 | {WAIT} | .LBB0_2: ; a comment | {FLAG}",
        f"s_cbranch_scc0 .LBB0_2 | {FLAG} | .LBB0_2: | {WAIT}",
        f"{FAR_BRANCH} | {WAIT} | .LBB0_2: | {FLAG}",
    ],
)
def test_a_write_back_without_its_wait_is_found(rest: str) -> None:
    assert len(unfinished_write_backs(listing(f"{WAIT} | buffer_wbl2 sc0 sc1 | {rest}"))) == 1


@pytest.mark.parametrize(
    "rest",
    [
        f"{WAIT} | {FLAG}",
        f"s_waitcnt vmcnt(0) lgkmcnt(0) | {ADD}",
        f"ds_write_b32 v0, v1 | ;;#ASMSTART | {WAIT} | ;;#ASMEND | s_barrier",
        f"s_endpgm | next_kernel: | {FLAG}",
        f"s_branch .LBB0_2 | {FLAG} | .LBB0_2: | {WAIT} | {FLAG}",
        f"{FAR_BRANCH} | {FLAG} | .LBB0_2: | {WAIT} | {FLAG}",
        f".LBB0_1: | s_cbranch_vccnz .LBB0_1 | {WAIT} | {FLAG}",
    ],
)
def test_a_wait_on_every_path_passes(rest: str) -> None:
    assert unfinished_write_backs(listing(f"buffer_wbl2 | {rest}")) == []


def test_a_loop_is_followed_back_to_its_start() -> None:
    (found,) = unfinished_write_backs(listing(f".LBB0_1: | {FLAG} | buffer_wbl2 | s_cbranch_scc1 .LBB0_1"))
    assert found == f"`buffer_wbl2` in line 3 reaches `{FLAG}` in line 2 without a wait"


@pytest.mark.parametrize("invalidation", ["buffer_inv sc0 sc1", "buffer_invl2", "buffer_wbinvl1_vol"])
def test_an_invalidation_must_end_before_a_barrier(invalidation: str) -> None:
    assert unfinished_invalidations(listing(f"{invalidation} | s_barrier"))
    assert not unfinished_invalidations(listing(f"{invalidation} | {WAIT} | s_barrier"))


@pytest.mark.parametrize("access", [STORE, "global_load_dword v0, v[0:1], off"])
def test_a_wait_behind_the_barrier_does_not_cover_the_block(access: str) -> None:
    assert unfinished_accesses(listing(f"{access} | s_barrier | buffer_wbl2 sc1 | {WAIT} | {ADD}"))
    assert not unfinished_accesses(listing(f"{access} | s_barrier | {WAIT} | s_barrier | {ADD}"))
    assert unfinished_accesses(listing(f"{access} | {WAIT} | s_barrier")) == ["no atomic follows a barrier"]


@pytest.mark.parametrize(
    ("code", "status"),
    [
        (f"buffer_wbl2\n{WAIT}\n{FLAG}\ns_endpgm", "^0$"),
        (f"buffer_wbl2\n{WAIT}\nbuffer_wbl2\n{FLAG}\ns_endpgm", "1 of 2 write-backs lack their wait"),
        ("buffer_invl2\ns_barrier\ns_endpgm", "1 of 1 invalidations lack their wait"),
        ("", "has no kernel"),
    ],
)
def test_the_command(tmp_path: Path, code: str, status: str) -> None:
    (tmp_path / "code.s").write_text(code)
    with pytest.raises(SystemExit, match=status):
        machine_code.main([str(tmp_path / "code.s")])


@pytest.mark.sampled(3)
@pytest.mark.parametrize("architecture", ["gfx90a", "gfx942"])
@pytest.mark.parametrize("name", RELEASES)
def test_the_headers_releases_wait(name: str, architecture: str) -> None:
    code = Listing(compile_for(architecture, kernel(RELEASES[name])))
    assert code.places(machine_code.WRITE_BACK)
    assert unfinished_write_backs(code) == []


@pytest.mark.parametrize("architecture", ["gfx90a", "gfx942"])
def test_one_thread_can_wait_and_signal_for_its_block(architecture: str) -> None:
    body = """
        if (threadIdx.x == 0) shmem::wait_until(flag, shmem::NE, 0, 1.0);
        __syncthreads();
        data[threadIdx.x] += 1;
        shmem::gather_block();
        if (threadIdx.x == 0) shmem::signal_add(flag, 1);"""
    code = Listing(compile_for(architecture, kernel(body)))
    assert code.places(machine_code.INVALIDATION)
    assert unfinished_invalidations(code) + unfinished_accesses(code) == []


@pytest.mark.parametrize(
    ("architecture", "wait"),
    [("gfx1030", "s_waitcnt_vscnt null, 0"), ("gfx1100", "s_waitcnt_vscnt null, 0"), ("gfx1200", "s_wait_storecnt 0")],
)
def test_radeon_waits_for_its_counter_of_stores(architecture: str, wait: str) -> None:
    text = compile_for(architecture, kernel(RELEASES["signal_set"]))
    assemble_for(architecture, text)
    code = Listing(text)
    (flag,) = code.places(machine_code.STORE)
    assert code.first_reached(0, {flag}, set()) == flag
    assert code.first_reached(0, {flag}, code.places(wait)) is None
