"""Compiles a run-time kernel for an AMD GPU, with clang alone."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from machine_code import LOAD, STORE, Listing, unfinished_accesses, unfinished_invalidations, unfinished_write_backs

# What the kernels use of HIP's headers, which Debian has only in a version that knows no gfx942.
PRELUDE = """
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(threads, ...) \\
  __attribute__((amdgpu_flat_work_group_size(1, threads) __VA_OPT__(, amdgpu_waves_per_eu(__VA_ARGS__))))
struct Dimension { unsigned x, y = 0, z = 0; };
#define threadIdx Dimension{__builtin_amdgcn_workitem_id_x()}
#define blockIdx Dimension{__builtin_amdgcn_workgroup_id_x()}
#define blockDim Dimension{__builtin_amdgcn_workgroup_size_x(), 1, 1}
#define gridDim Dimension{__builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x()}
#define atomicAdd(word, value) __hip_atomic_fetch_add(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT)
template <class T>
__device__ __forceinline__ T atomicCAS(T* word, T expected, T value) {
  __hip_atomic_compare_exchange_strong(word, &expected, value, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                       __HIP_MEMORY_SCOPE_AGENT);
  return expected;
}
template <class T>
__device__ __forceinline__ T __shfl_xor(T value, int mask) {
  int words[sizeof(T) / 4];
  __builtin_memcpy(words, &value, sizeof value);
  for (int& word : words) word = __builtin_amdgcn_ds_bpermute((threadIdx.x % 64 ^ mask) * 4, word);
  __builtin_memcpy(&value, words, sizeof value);
  return value;
}
struct alignas(16) uint4 { unsigned x, y, z, w; };
__device__ __forceinline__ void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
"""
UNARY = "fabs rint floor ceil trunc exp exp2 expm1 sqrt cbrt log log2 log10 log1p sin cos tan sinh cosh tanh"
UNARY += " asin acos atan asinh acosh atanh"
BINARY = "atan2 hypot copysign pow fmod nextafter"


def _math(real: str, suffix: str, bits: int) -> str:
    """C's functions of one type, over AMD's library OCML, as HIP's headers have them."""
    kinds = [(UNARY, f"{real} a", "a"), (BINARY, f"{real} a, {real} b", "a, b"), ("ldexp", f"{real} a, int b", "a, b")]
    text = ""
    for names, parameters, arguments in kinds:
        for name in names.split():
            text += f'extern "C" __device__ {real} __ocml_{name}_f{bits}({parameters});\n'
            text += f"__device__ __forceinline__ {real} {name}{suffix}({parameters}) "
            text += f"{{ return __ocml_{name}_f{bits}({arguments}); }}\n"
    private = f"__attribute__((address_space(5))) {real}*"
    return f"""{text}extern "C" __device__ {real} __ocml_sincos_f{bits}({real}, {private});
__device__ __forceinline__ void sincos{suffix}({real} a, {real}* sine, {real}* cosine) {{
  {real} second;
  *sine = __ocml_sincos_f{bits}(a, ({private})&second), *cosine = second;
}}
"""


def _math_options(architecture: str) -> str:
    """Links OCML and the files that hold its settings. Skips the test if there is none."""
    places = [*Path("/usr/lib").glob("*/amdgcn/bitcode"), *Path("/opt").glob("rocm*/amdgcn/bitcode")]
    if not places:
        pytest.skip("needs rocm-device-libs")
    version = architecture.removeprefix("gfx")
    if not (places[0] / f"oclc_isa_version_{version}.bc").exists():
        version = "940"  # Debian's libraries are older than gfx942, and this is of the same family
    settings = "daz_opt_on unsafe_math_off finite_only_off correctly_rounded_sqrt_on wavefrontsize64_on"
    files = ["ocml", *(f"oclc_{setting}" for setting in settings.split()), f"oclc_isa_version_{version}"]
    return " ".join(f"-Xclang -mlink-builtin-bitcode -Xclang {places[0] / name}.bc" for name in files)


def _clang(options: str, text: str) -> str:
    """Skips the test if there is none."""
    compiler = shutil.which("amdclang++") or shutil.which("clang++-19")
    if not compiler:
        pytest.skip("needs amdclang++ or clang++-19")
    done = subprocess.run([compiler, *options.split(), "-"], input=text, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def compile_for(architecture: str, text: str, further: str = "", *, uses_math: bool = False) -> str:
    """The listing of a HIP source, with any further options."""
    options = "-x hip -std=c++17 -O3 -Wall -Werror --cuda-device-only -nogpuinc -nogpulib -S -o -"
    if uses_math or "namespace np" in text:  # the fused kernels' library of numbers
        options += f" {_math_options(architecture)}"
        text = _math("float", "f", 32) + _math("double", "", 64) + text
    return _clang(f"{options} {further} --offload-arch={architecture}", PRELUDE + text)


def assert_sound(architecture: str, text: str, *, has_ring: bool) -> None:
    """A generated kernel has no scratch, no shared memory beside its launch's, and all its waits."""
    listing = compile_for(architecture, text)
    sizes = r"\.(vgpr_spill_count|private_segment_fixed_size|group_segment_fixed_size): +(\d+)"
    used = dict(re.findall(sizes, listing))
    assert len(used) == 3 and set(used.values()) == {"0"}, used
    code = Listing(listing)
    missing = unfinished_write_backs(code) + unfinished_invalidations(code)
    if has_ring:
        missing += unfinished_accesses(code)
        assert code.places("buffer_wbl2 sc1") or architecture == "gfx90a"  # which has only one L2 cache
    assert not missing, missing


def assert_stores_together(text: str, count: int) -> None:
    """On gfx90a a thread has so many stores, and neither waits for memory nor loads between them."""
    code = Listing(compile_for("gfx90a", text))
    stores, pauses = code.places(STORE), code.places(r"s_waitcnt .*vmcnt", LOAD)
    assert len(stores) == count
    for store in stores:
        pause = code.first_reached(store, pauses, set())
        assert pause is None or code.first_reached(pause, stores, set()) is None, code.code[pause]


def assemble_for(architecture: str, listing: str) -> None:
    """Fails on an instruction that the architecture lacks. `compile_for` lets inline assembly through unread."""
    _clang(f"-x assembler --target=amdgcn-amd-amdhsa -mcpu={architecture} -c -o /dev/null", listing)
