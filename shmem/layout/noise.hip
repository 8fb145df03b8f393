// Fills a block with standard normal noise. Needs the macros REAL and THREADS.

#include "shmem/layout/noise.h"

// Each run has `pairs` turns, which is enough wherever it begins. A thread takes one turn at a time.
extern "C" __global__ void __launch_bounds__(THREADS) fill_normal(REAL* out, long long pairs, const Noise noise) {
  const long long turns = noise.fields * noise.runs * pairs, threads = static_cast<long long>(gridDim.x) * THREADS;
  for (long long turn = static_cast<long long>(blockIdx.x) * THREADS + threadIdx.x; turn < turns; turn += threads) {
    const long long run = turn / pairs, field = run / noise.runs;
    const long long start = start_of(noise, run - field * noise.runs), pair = start / 2 + (turn - run * pairs);
    const Words words = philox(noise.seed, pair, field);
    const double radius = radius_of(uniform_of(words), noise.variance);
    store_pair(out + run * noise.run, noise.run, 2 * pair - start, radius, direction_of(words));
  }
}
