// The kernels of tile.h, for the macros SCALAR and VECTOR_BYTES.
//
// All code here must stay local to the file. The linker keeps one copy of a shared inline function, such as the
// standard library's, and that could be the one for an instruction set that the machine lacks.

#include <utility>

#include "fft/tile.h"

#define DEVICE inline __attribute__((always_inline))
#define OUT_OF_LINE __attribute__((noinline, flatten))
#define UNROLLED _Pragma("GCC unroll 16")

namespace shmem::fft {
namespace {

using Scalar = SCALAR;
constexpr int kVectorBytes = VECTOR_BYTES;

#include "fft/kernels/vectors.h"
// The GPU's butterflies, with a vector for each real number.
#include "shmem/fft/_local/generated/butterflies.h"
// This needs both of the above.
#include "fft/kernels/steps.h"
// And this needs the steps.
#include "fft/kernels/moves.h"

}  // namespace

template <>
const Kernels& kernels<Scalar, kVectorBytes>() {
  static constexpr Kernels kKernels{kLanes,           move_lines<false>, move_lines<true>,
                                    move_rows<false>, move_rows<true>,   compute};
  return kKernels;
}

}  // namespace shmem::fft
