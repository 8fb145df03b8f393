// Sets `misfit` if the cloud of any particle does not fit. Needs the macros of threads.h, and ROWS for each thread.

#include "shmem/halo/_clouds/threads.h"

extern "C" __global__ void __launch_bounds__(THREADS)
    check_clouds(Sweep sweep, const Position* __restrict__ x, int* misfit) {
  const Word first = Word(blockIdx.x) * (THREADS * ROWS);
  const int rows = at_most(sweep.rows - first, THREADS * ROWS);
  x += first * sweep.x_row;
  bool all_near = true;  // a loop without branches has all its loads in flight at once
#pragma unroll
  for (int u = 0; u < ROWS; ++u)
    all_near &= Particle(sweep, x, at_most(u * THREADS + threadIdx.x, rows - 1)).is_near(sweep);
  if (all_near) return;
#pragma unroll 1
  for (int row = threadIdx.x; row < rows; row += THREADS)
    if (!ParticleCloud().place(sweep, Particle(sweep, x, row))) *misfit = 1;
}
