// Adds the clouds of particles to a field. Needs the macros of threads.h, BLOCKS for each multiprocessor, and the
// table's sizes SLOTS, SPARE_SLOTS and RECENT.
//
// Atomics in the GPU's memory cost about the same for one number as for a whole sector. So a block first sums in a
// hash table of sectors in shared memory. That needs no box around its particles, and suits any shape that they form.

#include "shmem/halo/_clouds/threads.h"

constexpr int kSector = 32 / sizeof(Real), kSectorBits = sizeof(Real) == 4 ? 3 : 2;

template <int kBytes>
struct Bits {
  typedef unsigned Type;
};

template <>
struct Bits<8> {
  typedef unsigned long long Type;
};

typedef Bits<sizeof(Index)>::Type Tag;
constexpr Tag kFree = Tag(1) << (8 * sizeof(Tag) - 1);  // no sector has it, though negative strides give negative ones

#if defined(__CUDA_ARCH__) && !defined(__HIP_DEVICE_COMPILE__)
__device__ inline void add_to_field(Real* point, Real value) { atomicAdd(point, value); }
#else
// Most AMD GPUs drop float atomics in fine-grained memory, and a compiler's option may turn atomicAdd into one.
__device__ inline void add_to_field(Real* point, Real value) {
  typedef Bits<sizeof(Real)>::Type Number;
  Number* const bits = reinterpret_cast<Number*>(point);
  for (Number seen = *bits, expected;;) {
    Real sum;
    __builtin_memcpy(&sum, &(expected = seen), sizeof sum);
    sum += value;
    __builtin_memcpy(&seen, &sum, sizeof sum);
    if ((seen = atomicCAS(bits, expected, seen)) == expected) return;
  }
}
#endif

struct Table {
  static constexpr int kAllSlots = SLOTS + SPARE_SLOTS;
  static constexpr unsigned kMixer = 0x9E3779B9u;

  Real sums[kAllSlots * kSector];
  Tag tags[kAllSlots];
  unsigned recent[RECENT];  // the first points of some clouds

  __device__ void clear() {
    for (int i = threadIdx.x; i < kAllSlots * kSector; i += THREADS) sums[i] = 0;
    for (int slot = threadIdx.x; slot < kAllSlots; slot += THREADS) tags[slot] = kFree;
    for (int i = threadIdx.x; i < RECENT; i += THREADS) recent[i] = ~0u;
  }

  // Whether the slot is the sector's now.
  __device__ bool claim(unsigned slot, Tag sector) {
    Tag tag = *static_cast<volatile Tag*>(&tags[slot]);
    if (tag == kFree) tag = atomicCAS(&tags[slot], kFree, sector);
    return tag == kFree || tag == sector;
  }

  // Whether a recent cloud began at the same point.
  __device__ bool is_crowded(Index first) {
    volatile unsigned& latest = recent[(unsigned(first) * kMixer >> 16) % RECENT];
    const bool was_there = latest == unsigned(first);
    latest = unsigned(first);
    return was_there;
  }

  // A sector has two slots to try. `hash` is a multiplier that gives adjacent sectors adjacent slots.
  // A crowded one's second is a spare slot, since a float in the field would round away its single shares.
  __device__ void add(Real* field, unsigned hash, bool is_crowded, Index at, Real value) {
    const Tag sector = at >> kSectorBits;
    unsigned slot = static_cast<unsigned long long>(unsigned(sector) * hash) * SLOTS >> 32;
    bool has_slot = claim(slot, sector);
    if (!has_slot) {
      slot = slot < SLOTS / 8 * 5 ? slot + SLOTS / 8 * 3 : slot - SLOTS / 8 * 5;
      if (is_crowded) slot = SLOTS + (unsigned(sector) * kMixer >> 16) % SPARE_SLOTS;
      has_slot = claim(slot, sector);
    }
    if (has_slot)
      atomicAdd(&sums[slot * kSector + (at & (kSector - 1))], value);
    else
      add_to_field(field + at, value);
  }

  // Skips zeros, for the rest of a sector need not belong to the field.
  __device__ void flush(Real* field) const {
#pragma unroll 8
    for (unsigned i = threadIdx.x; i < kAllSlots * kSector; i += THREADS) {
      const Real sum = sums[i];
      const Index at = Index(tags[i / kSector] * kSector + i % kSector);
      if (sum != 0) add_to_field(field + at, sum);
    }
  }
};

// A block has a run of `turns` rows for each thread, and one component.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    deposit_clouds(Sweep sweep, Real* field, const Position* __restrict__ x, const Real* __restrict__ weights,
                   int turns, unsigned hash) {
  extern __shared__ Word memory[];
  Table& table = *reinterpret_cast<Table*>(memory);
  const unsigned component = blockIdx.x % unsigned(sweep.components);
  const Word first = Word(blockIdx.x / unsigned(sweep.components)) * turns * THREADS;
  const int rows = at_most(sweep.rows - first, turns * THREADS), lane = threadIdx.x % kLanes;
  x += first * sweep.x_row;
  weights += first * sweep.values_row + component * sweep.values_component;
  field += component * sweep.field_component;
  // So that `field` begins a sector.
  const Index skew = reinterpret_cast<unsigned long long>(field) / sizeof(Real) % kSector;
  field -= skew;

  // Adjacent particles often share a cell. So every other pair takes its clouds backwards along the first axis.
  const bool is_mirrored = DIMS > 1 && !DERIVED && threadIdx.x / kLanes % 2;
  Sweep walk = sweep;
  if (is_mirrored) walk.axes[0].stride *= -1;
  const Index start = skew + (is_mirrored ? (ORDER - 1) * Index(sweep.axes[0].stride) : 0);

  int row = threadIdx.x;
  Particle next(sweep, x, at_most(row, rows - 1));
  Real next_weight = row < rows ? weights[row * sweep.values_row] : 0;
  table.clear();
  __syncthreads();
#pragma unroll 1
  for (int turn = 1; turn <= turns; ++turn) {
    ParticleCloud own;
    const Real own_weight = own.place(sweep, next) ? next_weight : 0;
    if (is_mirrored) own.distances[0] = (ORDER % 2 ? 0 : 1) - own.distances[0];
    if (turn < turns) {
      row += THREADS;
      next = Particle(sweep, x, at_most(row, rows - 1));
      next_weight = row < rows ? weights[row * sweep.values_row] : 0;
    }
    const ParticleCloud other = partners_cloud(own);
    const Real other_weight = from_partner(own_weight);
#pragma unroll
    for (int owner = 0; owner < kLanes; ++owner) {
      const ParticleCloud cloud = either(lane == owner, own, other);
      const Real weight = lane == owner ? own_weight : other_weight;
      if (weight == 0) continue;
      const bool is_crowded = sizeof(Real) == 4 && table.is_crowded(cloud.first);
      auto add = [&](Index at, Real share) { table.add(field, hash, is_crowded, at, share); };
      cloud.spread<kLanes, DERIVED>(walk, lane, start + cloud.first, weight, add);
    }
  }
  __syncthreads();
  table.flush(field);
}
