"""What shmem.triton compiles to, for GPUs that need not be present."""

import importlib
import itertools
import re

import pytest
from machine_code import (
    ATOMIC,
    BARRIER,
    INVALIDATION,
    LOAD,
    STORE,
    WRITE_BACK,
    Listing,
    unfinished_accesses,
    unfinished_invalidations,
    unfinished_write_backs,
)
from support import ROOT

AMD = ["gfx90a", "gfx942"]
WORDS = {"int32": 32, "uint64": 64}
TABLES = {"boxes": "*u64", "flags": "*u64"}


@pytest.fixture(autouse=True)
def _import_triton(monkeypatch, tmp_path_factory):
    """Not during collection, where it would cost every other run a second."""
    global kernels, tl, triton
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    triton = pytest.importorskip("triton")
    tl, kernels = triton.language, importlib.import_module("kernels_in_triton")


def compile_for(architecture, kernel, types, constants=None, **options):
    """The listing, which Triton has also assembled. Arguments without a type or a constant are int32."""
    constants = constants or {}
    signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names}
    target = ("cuda", 90, 32) if architecture == "sm_90" else ("hip", architecture, 64)
    source = triton.compiler.ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, triton.backends.compiler.GPUTarget(*target), options)
    return compiled.asm["ptx" if architecture == "sm_90" else "amdgcn"]


def sender(architecture, word, *, add, **options):
    constants = {"WORD": getattr(tl, word), "ADD": add, "COUNT": 1024}
    return compile_for(architecture, kernels.send, {**TABLES, "src": "*i16"}, constants, **options)


def receiver(architecture, word):
    types = {**TABLES, "dst": "*i16", "seconds": "fp32"}
    return compile_for(architecture, kernels.receive, types, {"WORD": getattr(tl, word), "COUNT": 1024})


def release_faults(code):
    """Each wavefront must write its 16-bit data back, and wait, before the barrier that precedes the one signal."""
    data = code.places(rf"{STORE}_short")
    signals = code.places(STORE, ATOMIC) - data
    assert data and len(signals) == 1
    faults = unfinished_write_backs(code)
    if any(code.first_reached(store, signals, code.places(BARRIER)) for store in data):
        faults.append("the signal passes no barrier")
    if any(code.first_reached(store, code.places(BARRIER), code.places(WRITE_BACK)) for store in data):
        faults.append("the barrier comes before the write-back")
    return faults


@pytest.mark.parametrize("architecture", [*AMD, "gfx950"])
@pytest.mark.parametrize("word", WORDS)
@pytest.mark.parametrize("add", [False, True], ids=["set", "add"])
def test_triton_releases_the_whole_program_on_amd(architecture, word, add):
    code = Listing(sender(architecture, word, add=add))
    assert release_faults(code) == []
    wide = WORDS[word] == 64
    signal = f"global_atomic_add{'_x2' * wide} " if add else f"global_store_dword{'x2' * wide} "
    if add:
        assert unfinished_accesses(code) == []
    if architecture == "gfx90a":
        assert code.places(signal)
    else:
        assert code.places(signal + (".* sc1" if add else ".* sc0 sc1"))
        assert code.places("buffer_wbl2 sc0 sc1") == code.places(WRITE_BACK)


@pytest.mark.parametrize("architecture", AMD)
def test_triton_s_own_release_fails_the_check(architecture):
    text = compile_for(architecture, kernels.release_by_triton, {"data": "*i16", "flag": "*i32"})
    assert release_faults(Listing(text))
    assert unfinished_accesses(Listing(text))


@pytest.mark.parametrize("architecture", AMD)
def test_triton_s_code_fails_the_check_without_its_waits(architecture):
    def without_waits(text):
        return Listing(re.sub(r"(buffer_(wb|inv).*\n)\s*s_waitcnt vmcnt\(0\)", r"\1", text))

    assert unfinished_write_backs(without_waits(sender(architecture, "int32", add=False)))
    assert unfinished_invalidations(without_waits(receiver(architecture, "int32")))


@pytest.mark.parametrize(
    ("architecture", "scope", "invalidations", "tick"),
    [("gfx90a", "glc", ["buffer_invl2", "buffer_wbinvl1_vol"], 40), ("gfx942", "sc0 sc1", ["buffer_inv sc0 sc1"], 10)],
)
@pytest.mark.parametrize("word", WORDS)
def test_triton_acquires_for_the_whole_program_on_amd(architecture, scope, invalidations, tick, word):
    code = Listing(receiver(architecture, word))
    (poll,) = code.places(f"global_load_dword{'x2' * (WORDS[word] == 64)} .* {scope}$")
    data = code.places(rf"{LOAD}_[us]?short")
    assert code.first_reached(poll, data, set())
    for needed in [*invalidations, BARRIER]:
        assert code.first_reached(poll, data, code.places(needed)) is None
    assert code.without_wait({poll}, code.places(INVALIDATION)) + unfinished_invalidations(code) == []
    assert code.places("s_memrealtime") and code.places(rf"[sv]_(mul|mad)\w+ .*, {tick}\b")


def ptx_accesses(text):
    """Global accesses that are ordered or of 16 bits, and barriers, in their order and without repeats."""
    found = re.findall(r"\b(?:(?:ld|st|atom|red)\.[\w.]*(?:sys|gpu|global[\w.]*16)[\w.]*|bar(?:rier)?\.sync)", text)
    names = ["barrier" if name.startswith("bar") else re.sub(r"\.global.*16$", " data", name) for name in found]
    return [name for name, _ in itertools.groupby(names)]


@pytest.mark.parametrize("word", WORDS)
def test_triton_orders_at_system_scope_on_nvidia(word):
    bits, store, add = WORDS[word], sender("sm_90", word, add=False), sender("sm_90", word, add=True)
    assert ptx_accesses(store) == ["ld data", "st data", "barrier", f"st.release.sys.u{bits}"]
    assert re.search(r"@\S+ st\.release", store)
    *before, atomic = ptx_accesses(add)[:4]
    assert before == ["ld data", "st data", "barrier"]
    assert {"sys", "release", "add", f"u{bits}"} <= set(atomic.split("."))
    assert len(re.findall(r"@\S+ (atom|red)\.", add)) == 1
    wait = receiver("sm_90", word)
    assert ptx_accesses(wait)[-4:] == [f"ld.acquire.sys.u{bits}", "barrier", "ld data", "st data"]
    assert "%globaltimer" in wait


@pytest.mark.parametrize("architecture", ["gfx942", "sm_90"])
def test_triton_compiles_the_jacobi_example(architecture, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    sweep = importlib.import_module("jacobi_triton_kernel").sweep
    types = dict.fromkeys(["new", "u", "f"], "*fp64")
    types |= {"halos": "*u64", "arrived": "*u64", "patience": "fp32", "late": "*i32"}
    text = compile_for(architecture, sweep, types, {"HEIGHT": 2, "WIDTH": 512})
    if architecture == "sm_90":
        assert (text.count("ld.acquire.sys"), text.count("st.release.sys")) == (2, 2)
    else:
        code = Listing(text)
        assert (len(code.places(INVALIDATION)), len(code.places(WRITE_BACK))) == (2, 2)
        assert unfinished_write_backs(code) + unfinished_invalidations(code) == []


WAIT = {"cmp": "==", "COUNT": 1}


@pytest.mark.parametrize(
    ("kernel", "types", "constants", "words"),
    [
        ("wait", {"word": "*fp32"}, WAIT, "word must point to one 32- or 64-bit integer, but is .*pointer<fp32>"),
        ("wait", {"word": "*i16"}, WAIT, "word must point to one 32- or 64-bit integer, but is .*pointer<int16>"),
        ("wait", {"word": "i64"}, WAIT, "word must point to .* value of int64"),
        ("wait", {"word": "*i32", "value": "fp32"}, WAIT, "value must be one integer, but is .*fp32"),
        ("wait", {"word": "*i32"}, {**WAIT, "value": 0.5}, "value must be one integer, but is 0.5"),
        ("wait", {"word": "*i32"}, {**WAIT, "cmp": "=>"}, "cmp must be .* but is '=>'"),
        ("wait", {"word": "*i32"}, {"COUNT": 1}, "cmp must be a constant, .* but is a run-time value"),
        ("signal_each", {"words": "*i32"}, {}, "word must point to one .* but is a block"),
        ("point", {"table": "*fp64"}, {"dtype": "int32"}, "table must point to the 64-bit addresses"),
        ("point", {"table": "*u64"}, {"dtype": "int32"}, "dtype must be a type such as tl.float32, .* is 'int32'"),
    ],
)
def test_triton_names_a_bad_argument(kernel, types, constants, words):
    with pytest.raises(triton.CompilationError) as caught:
        compile_for("sm_90", getattr(kernels, kernel), {"passed": "*i32", **types}, constants)
    assert re.search(words, kernels.first_cause(caught.value))


@pytest.mark.parametrize(
    ("architecture", "options", "words"), [("gfx1100", {}, "not for gfx1100"), ("sm_90", {"num_ctas": 2}, "num_ctas=1")]
)
def test_triton_refuses_a_target_that_it_cannot_order(architecture, options, words):
    with pytest.raises(triton.CompilationError) as caught:
        sender(architecture, "int32", add=False, **options)
    assert words in kernels.first_cause(caught.value)
