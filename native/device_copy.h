// The copy loop of every kernel.
#pragma once

#include <type_traits>

#include "names.h"
#include "shape.h"

namespace shmem {

constexpr int kThreads = 256;
constexpr int kUnroll = 4;  // loads in flight per thread
constexpr int64_t kTileBytes = kThreads * kUnroll * 16;

#if defined(__CUDACC__) || defined(__HIP__)

// `lanes` threads work on a tile together, and take every `step`-th tile from `first` on.
struct Share {
  int lane, lanes, first, step;
};

__device__ inline Share whole_grid(int first) { return {int(threadIdx.x), kThreads, first, int(gridDim.x)}; }

// `to` and `from` are pointers, or lattices.
template <int kDepth = kUnroll, class To, class From, class Index>
__device__ inline void copy_loop(const To to, const From from, Index words, Share share) {
  const Index tile = share.lanes * kDepth;
  Index i = share.first * tile + share.lane;
  for (; i + (kDepth - 1) * share.lanes < words; i += share.step * tile) {
    std::remove_reference_t<decltype(to[0])> word[kDepth];
#pragma unroll
    for (int u = 0; u < kDepth; ++u) word[u] = from[i + u * share.lanes];
#pragma unroll
    for (int u = 0; u < kDepth; ++u) to[i + u * share.lanes] = word[u];
  }
  for (; i < words; i += share.lanes) to[i] = from[i];  // the last tile, if it is ours
}

// A GPU has no instruction for division. Multiplying by the reciprocal is at most one short.
struct Divisor {
  uint32_t value, reciprocal;

  __device__ explicit Divisor(uint32_t divisor) : value(divisor), reciprocal(UINT32_MAX / divisor) {}
  __device__ uint32_t divide(uint32_t& rest) const {
    uint32_t quotient = uint64_t(rest) * reciprocal >> 32;
    rest -= quotient * value;
    if (rest >= value) rest -= value, ++quotient;
    return quotient;
  }
};

// Finds the words of a region from registers alone. It covers the transposes of three dimensions.
template <class Word>
class Lattice {
 public:
  __device__ static bool fits(const Region& region, int64_t words) {
    if (region.contiguous()) return words <= INT32_MAX;
    const Shape& shape = *region.shape;
    const int64_t most = larger(larger(shape.run, region.start) / sizeof(Word), larger(words, shape.extent[0]));
    const int64_t widest = larger(larger(shape.stride[0], -shape.stride[0]), larger(shape.stride[1], -shape.stride[1]));
    return shape.ndim <= 2 && larger(most, widest / sizeof(Word)) <= INT32_MAX;
  }

  __device__ explicit Lattice(const Region& region)
      : Lattice(region.contiguous() ? region.at(0) : region.base + region.shape->origin,
                region.contiguous() ? nullptr : region.shape, region.start) {}

  __device__ Word& operator[](uint32_t i) const {
    i += start_;
    uint32_t row = run_.divide(i);
    const uint32_t plane = rows_.divide(row);
    return base_[i + int64_t(row) * row_stride_ + int64_t(plane) * plane_stride_];
  }

 private:
  static constexpr int64_t kBytes = sizeof(Word);

  __device__ Lattice(char* base, const Shape* shape, int64_t start)
      : base_(reinterpret_cast<Word*>(base)),
        start_(shape ? start / kBytes : 0),
        run_(shape ? shape->run / kBytes : UINT32_MAX),
        rows_(shape ? shape->extent[0] : 1),
        row_stride_(shape ? shape->stride[0] / kBytes : 0),
        plane_stride_(shape ? shape->stride[1] / kBytes : 0) {}

  Word* base_;
  uint32_t start_;
  Divisor run_, rows_;
  int32_t row_stride_, plane_stride_;
};

// The same for any region, at half the speed.
template <class Word>
struct AnyLattice {
  Region region;

  __device__ Word& operator[](int64_t i) const { return *reinterpret_cast<Word*>(region.at(i * sizeof(Word))); }
};

template <class Word>
__device__ __attribute__((noinline)) void copy_words(Region to, Region from, int64_t bytes, Share share) {
  const int64_t words = bytes / sizeof(Word);
  if (!to.contiguous() || !from.contiguous()) {
    if (Lattice<Word>::fits(to, words) && Lattice<Word>::fits(from, words))
      return copy_loop<2 * kUnroll>(Lattice<Word>(to), Lattice<Word>(from), uint32_t(words), share);
    return copy_loop<2>(AnyLattice<Word>{to}, AnyLattice<Word>{from}, words, share);
  }
  char *target = to.at(0), *source = from.at(0);
  copy_loop(reinterpret_cast<Word*>(target), reinterpret_cast<const Word*>(source), words, share);
  if (share.first == 0)
    for (int64_t i = words * sizeof(Word) + share.lane; i < bytes; i += share.lanes) target[i] = source[i];
}

// Uses the widest words that both sides' alignment allows.
__device__ inline void device_copy(const Move& move, Share share) {
  if (move.bytes == 0) return;
  const bool contiguous = move.to.contiguous() && move.from.contiguous();
  const uint64_t grain = move.to.grain() | move.from.grain() | (contiguous ? 0 : move.bytes);
  if (grain % 16 == 0)
    copy_words<uint4>(move.to, move.from, move.bytes, share);
  else if (grain % 8 == 0)
    copy_words<uint64_t>(move.to, move.from, move.bytes, share);
  else if (grain % 4 == 0)
    copy_words<uint32_t>(move.to, move.from, move.bytes, share);
  else
    copy_words<uint8_t>(move.to, move.from, move.bytes, share);
}

// Brings a kernel's arguments into shared memory, where they can be indexed and pointed to.
template <class T>
__device__ inline void stage(T& shared, const T& argument) {
  for (unsigned i = threadIdx.x; i < sizeof(T) / 8; i += kThreads)
    reinterpret_cast<uint64_t*>(&shared)[i] = reinterpret_cast<const uint64_t*>(&argument)[i];
}

#endif

}  // namespace shmem
