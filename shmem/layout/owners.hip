// The owner of each row of cells or positions. Needs the macros VALUE and INDEX, two types, NDIM, THREADS and ROWS.

#define UNROLLED _Pragma("unroll")
#include "shmem/layout/owners.h"

struct Lookup {
  Bins bins;
  Axis axes[NDIM];
};

// The strides are in bytes. A thread loads its ROWS rows before it looks at any, so that their loads overlap.
extern "C" __global__ void __launch_bounds__(THREADS)
    find_owners(long long* __restrict__ ranks, const char* __restrict__ rows, long long count, long long row_stride,
                long long axis_stride, const Lookup lookup) {
  const long long first = static_cast<long long>(blockIdx.x) * (THREADS * ROWS) + threadIdx.x;
  if (first >= count) return;
  VALUE values[ROWS][NDIM];
  UNROLLED for (int u = 0; u < ROWS; ++u) {
    const char* row = rows + (first + u * THREADS < count ? first + u * THREADS : first) * row_stride;
    UNROLLED for (int a = 0; a < NDIM; ++a) values[u][a] = *reinterpret_cast<const VALUE*>(row + a * axis_stride);
  }
  int found[ROWS];
  INDEX cells[NDIM][ROWS];
  owners_of(found, ROWS, [&](int u, int a) { return values[u][a]; }, NDIM, lookup.axes, lookup.bins, cells);
  UNROLLED for (int u = 0; u < ROWS; ++u) {
    if (first + u * THREADS < count) ranks[first + u * THREADS] = found[u];
  }
}
