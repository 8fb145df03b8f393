// What the kernels on clouds share. Needs the macros REAL, POSITION and INDEX, three types, and DIMS, ORDER,
// DERIVED and THREADS.
#pragma once

#include "shmem/halo/_clouds/clouds.h"

typedef REAL Real;
typedef POSITION Position;
typedef INDEX Index;
typedef Point<Position, DIMS> Particle;
typedef Cloud<Real, Index, DIMS, ORDER> ParticleCloud;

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

__device__ inline int at_most(Word a, int b) { return a < b ? int(a) : b; }
