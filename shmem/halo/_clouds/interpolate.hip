// Weighs a field with the clouds of particles. Needs the macros of threads.h, GRADIENT, and GROUP: the number of
// components that a thread takes at a time.

#include "shmem/halo/_clouds/threads.h"

constexpr int kResults = GRADIENT ? DIMS : 1;
constexpr int kSamples = 32, kFar = 16;  // pairs of rows; cells

// A run is taken in chunks of consecutive rows, sorted by their place along the last axis. Particles that are roughly
// in the order of the cells lie along whole lines of the block, whose surroundings no cache holds. Sorted so, the
// chunks that are taken at one time come from one strip across those lines.
constexpr int kChunk = 32, kMostChunks = 512, kStrips = 64, kStripCells = 16;
static_assert(kMostChunks <= THREADS && THREADS % kChunk == 0);

struct Run {
  int counts[kStrips];
  short chunks[kMostChunks];

  // For `rows` rows from `x` on, in so many turns of the block. It ends with a barrier.
  __device__ void sort(const Sweep& sweep, const Position* __restrict__ x, int rows, int turns) {
    const int chunk = threadIdx.x, middle = chunk * kChunk + kChunk / 2;
    const bool has_chunk = chunk < turns * (THREADS / kChunk);
    const Position along = middle < rows ? x[middle * sweep.x_row + (DIMS - 1) * sweep.x_axis] : 0;
    const int strip = is_index<int>(along) ? unsigned(int(along)) / kStripCells % kStrips : 0;
    if (threadIdx.x < kStrips) counts[threadIdx.x] = 0;
    __syncthreads();
    int place = has_chunk ? atomicAdd(&counts[strip], 1) : 0;
    __syncthreads();
    if (has_chunk) {
      for (int earlier = 0; earlier < strip; ++earlier) place += counts[earlier];
      chunks[place] = chunk;
    }
    __syncthreads();
  }

  // This thread's, which may be past the end of the run.
  __device__ int row(int turn) const {
    return chunks[turn * (THREADS / kChunk) + threadIdx.x / kChunk] * kChunk + threadIdx.x % kChunk;
  }
};

// Whether consecutive particles are mostly far apart. All blocks look at the same rows, and so agree.
__device__ inline bool are_scattered(const Sweep& sweep, const Position* __restrict__ x) {
  __shared__ bool is_far[kSamples];
  if (threadIdx.x < kSamples) {
    const Word row = (sweep.rows - 1) / kSamples * threadIdx.x + (sweep.rows - 1) / (2 * kSamples + 1);
    const Particle a(sweep, x, row), b(sweep, x, row + (sweep.rows > 1));
    bool far = false;
#pragma unroll
    for (int axis = 0; axis < DIMS; ++axis) far |= a.x[axis] - b.x[axis] > kFar || b.x[axis] - a.x[axis] > kFar;
    is_far[threadIdx.x] = far;
  }
  __syncthreads();
  int count = 0;
#pragma unroll
  for (int i = 0; i < kSamples; ++i) count += is_far[i];
  return count > kSamples / 2;
}

// The components from `begin` to `end`, for one run.
template <int kGroup>
__device__ inline void interpolate_run(const Sweep& sweep, const Real* __restrict__ field,
                                       const Position* __restrict__ x, Real* __restrict__ values, int turns,
                                       int* misfit, Run& run, Word first, int begin, int end) {
  const int rows = at_most(sweep.rows - first, turns * THREADS), lane = threadIdx.x % kLanes;
  x += first * sweep.x_row;
  values += first * sweep.values_row;
  run.sort(sweep, x, rows, turns);
  int next_row = run.row(0);
  Particle next(sweep, x, at_most(next_row, rows - 1));
#pragma unroll 1
  for (int turn = 1; turn <= turns; ++turn) {
    const int row = next_row;
    ParticleCloud own;
    if (!own.place(sweep, next)) *misfit = 1;
    if (turn < turns) next = Particle(sweep, x, at_most(next_row = run.row(turn), rows - 1));
    const ParticleCloud other = partners_cloud(own), even = either(lane, other, own), odd = either(lane, own, other);
#pragma unroll 1
    for (int group = begin; group < end; group += kGroup) {
      Real results[kGroup][kResults];
#pragma unroll
      for (int k = 0; k < kGroup; ++k) {
        const Real* const component = field + (group + k) * sweep.field_component;
        const auto a = even.sample<kLanes, DERIVED>(sweep, lane, component + even.first);
        const auto b = odd.sample<kLanes, DERIVED>(sweep, lane, component + odd.first);
#pragma unroll
        for (int i = 0; i < kResults; ++i) {
          const Real of_even = GRADIENT ? a.slopes[i] : a.value, of_odd = GRADIENT ? b.slopes[i] : b.value;
          results[k][i] = kLanes == 1 ? of_even : (lane ? of_odd : of_even) + from_partner(lane ? of_even : of_odd);
        }
      }
      if (row >= rows) continue;
#pragma unroll
      for (int k = 0; k < kGroup; ++k) {
#pragma unroll
        for (int i = 0; i < kResults; ++i)
          values[row * sweep.values_row + (group + k) * sweep.values_component + i * sweep.values_axis] = results[k][i];
      }
    }
  }
}

// There is a block for each run of `turns` rows a thread. GROUP divides the number of components.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    interpolate_clouds(Sweep sweep, const Real* __restrict__ field, const Position* __restrict__ x,
                       Real* __restrict__ values, int turns, int* misfit) {
  __shared__ Run run;
  const int components = sweep.components, length = turns * THREADS;
  if (components == 1 || !are_scattered(sweep, x))
    return interpolate_run<GROUP>(sweep, field, x, values, turns, misfit, run, Word(blockIdx.x) * length, 0,
                                  components);

  // The whole grid then takes one component after the other, which leaves the caches more of each.
#pragma unroll 1
  for (Word task = Word(blockIdx.x) * components; task < Word(blockIdx.x + 1) * components; ++task) {
    const int component = task / gridDim.x;
    interpolate_run<1>(sweep, field, x, values, turns, misfit, run, task % gridDim.x * length, component,
                       component + 1);
  }
}
