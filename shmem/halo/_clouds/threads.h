// How the threads of a block share a run of particles. Needs the macros REAL, POSITION and INDEX, three types, DIMS,
// ORDER, THREADS, and KNOWN: statements that set those members of `sweep` for which the kernel is compiled.
#pragma once

#include "shmem/halo/_clouds/clouds.h"

typedef REAL Real;
typedef POSITION Position;
typedef INDEX Index;
typedef Point<Position, DIMS> Particle;
typedef Cloud<Real, Index, DIMS, ORDER> ParticleCloud;

// A report is the number of rows from the first misfit to the end, so that it can begin at 0.
__device__ inline void report_misfit(const Sweep& sweep, Word row, unsigned long long* report) {
  atomicMax(report, static_cast<unsigned long long>(sweep.rows - row));
}

// Two adjacent threads take their two clouds together, one after the other. Their accesses then mostly fall into one
// sector, and memory serves them as one.
constexpr int kLanes = ORDER > 1 ? 2 : 1;

// All threads of the block must call this and the next.
template <class T>
__device__ inline T from_partner(T value) {
  if constexpr (kLanes == 1) return value;
#if defined(__CUDA_ARCH__) && !defined(__HIP_DEVICE_COMPILE__)
  return __shfl_xor_sync(~0u, value, 1);
#else
  return __shfl_xor(value, 1);
#endif
}

__device__ inline ParticleCloud partners_cloud(const ParticleCloud& own) {
  ParticleCloud cloud;
  cloud.first = from_partner(own.first);
#pragma unroll
  for (int axis = 0; axis < DIMS; ++axis) cloud.distances[axis] = from_partner(own.distances[axis]);
  return cloud;
}

// Member by member, which keeps both in registers.
__device__ inline ParticleCloud either(bool takes_first, const ParticleCloud& a, const ParticleCloud& b) {
  ParticleCloud cloud;
  cloud.first = takes_first ? a.first : b.first;
#pragma unroll
  for (int axis = 0; axis < DIMS; ++axis) cloud.distances[axis] = takes_first ? a.distances[axis] : b.distances[axis];
  return cloud;
}

// A run is taken in chunks of consecutive rows, sorted by their place along the last axis. Particles that are roughly
// in the order of the cells lie along whole lines of the block, whose surroundings no cache holds. Sorted so, the
// chunks that are taken at one time come from one strip across those lines.
constexpr int kChunk = 32, kMostChunks = 512, kStrips = 64, kStripCells = 16;
static_assert(kStrips <= THREADS && THREADS % kChunk == 0);

struct Run {
  int counts[kStrips];
  short chunks[kMostChunks];

  // For `rows` rows from `x` on, in so many turns of the block. It ends with a barrier.
  __device__ void sort(const Sweep& sweep, const Position* __restrict__ x, int rows, int turns) {
    static_assert(kMostChunks <= THREADS);
    const int chunk = threadIdx.x, middle = chunk * kChunk + kChunk / 2;
    const bool has_chunk = chunk < turns * (THREADS / kChunk);
    const Position along = middle < rows ? x[middle * sweep.x_row + (DIMS - 1) * sweep.x_axis] : 0;
    const int strip = SORTS && is_index<int>(along) ? unsigned(int(along)) / kStripCells % kStrips : 0;
    if (threadIdx.x < kStrips) counts[threadIdx.x] = 0;
    __syncthreads();
    int place = has_chunk ? atomicAdd(&counts[strip], 1) : 0;
    __syncthreads();
    if (has_chunk) {
      for (int earlier = 0; earlier < strip; ++earlier) place += counts[earlier];
      chunks[SORTS ? place : chunk] = chunk;
    }
    __syncthreads();
  }

  // This thread's, which may be past the end of the run.
  __device__ int row(int turn) const {
    return chunks[turn * (THREADS / kChunk) + threadIdx.x / kChunk] * kChunk + threadIdx.x % kChunk;
  }
};

__device__ inline int at_most(Word a, int b) { return a < b ? int(a) : b; }
