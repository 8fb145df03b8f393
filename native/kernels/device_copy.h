// The copy loop of every kernel.
#pragma once

#include "gpu/names.h"
#include "common/shape.h"

namespace shmem {

constexpr int kThreads = 256;
constexpr int kUnroll = 8;  // loads in flight per thread
constexpr int64_t kTileBytes = kThreads * kUnroll * 16;

#if defined(__CUDACC__) || defined(__HIP__)

// On AMD a kernel that needs scratch may have it allocated and freed at every launch, and scripts/check-hip fails.
// An array of HIP's uint4 lands there, and so do the registers that a function has to save. So all is inlined
// there, and each further call of `device_copy` in the exchange kernel adds a quarter to its time to compile.
#ifdef SHMEM_HIP
using Word16 = unsigned __attribute__((ext_vector_type(4)));
#define SHMEM_OUT_OF_LINE_ON_NVIDIA __attribute__((always_inline))
#else
using Word16 = uint4;
#define SHMEM_OUT_OF_LINE_ON_NVIDIA __attribute__((noinline))
#endif

// `lanes` threads, a power of two, work on a tile together, and take every `step`-th tile from `first` on.
struct Share {
  int lane, lanes, first, step;
  uint32_t* drawn;  // a zeroed counter from which whole blocks may draw their later tiles instead, or null
};

__device__ inline Share whole_grid(int first, uint32_t* drawn = nullptr) {
  return {int(threadIdx.x), kThreads, first, int(gridDim.x), drawn};
}

// Calls `body(tile, draw)`, which calls `draw()` while its loads are in flight. With a fixed deal, blocks
// drift apart in memory, which costs several percent.
template <class Body>
__device__ inline void for_each_tile(unsigned tiles, Share share, Body body) {
  __shared__ unsigned next[2];
  const bool draws = share.drawn && tiles > 4u * share.step;  // not worth its latency for a few tiles each
  for (unsigned tile = share.first, side = 0; tile < tiles; side ^= 1) {
    body(tile, [&] {
      if (draws && share.lane == 0) next[side] = atomicAdd(share.drawn, 1u);
    });
    if (draws) __syncthreads();
    tile = (draws ? next[side] : tile) + share.step;
  }
  if (draws) __syncthreads();
}

// One thread's part of a tile: every `lanes`-th word from `i` on. `to` and `from` are pointers, or lattices.
// `kWhole` spares the branches, so that the addresses in a lattice are worked out side by side.
template <class Word, int kDepth = kUnroll, bool kWhole = false, class To, class From, class Index, class Midway>
__device__ inline void copy_tile(const To& to, const From& from, Index i, int lanes, Index words, Midway midway) {
  Word word[kDepth] = {};
#pragma unroll
  for (int u = 0; u < kDepth; ++u)
    if (kWhole || i + u * lanes < words) word[u] = from[i + u * lanes];
  midway();
#pragma unroll
  for (int u = 0; u < kDepth; ++u)
    if (kWhole || i + u * lanes < words) to[i + u * lanes] = word[u];
}

// Calls `body(start, length, draw)` for each of this share's tiles, in words.
template <int kDepth = kUnroll, class Index, class Body>
__device__ inline void for_each_span(Index words, Share share, Body body) {
  const int length = share.lanes * kDepth, bits = __ffs(length) - 1;
  for_each_tile((words + length - 1) >> bits, share, [&](unsigned tile, auto draw) {
    const Index start = Index(tile) << bits;
    body(start, words - start < Index(length) ? int(words - start) : length, draw);
  });
}

template <class Word, class Index>
__device__ inline void copy_loop(Word* to, const Word* from, Index words, Share share) {
  for_each_span(words, share, [&](Index start, int length, auto draw) {
    copy_tile<Word>(to + start, from + start, share.lane, share.lanes, length, draw);
  });
}

// A GPU has no instruction for division. Multiplying by the reciprocal is at most one short.
struct Divisor {
  uint32_t value, reciprocal;

  __device__ explicit Divisor(uint32_t divisor) : value(divisor), reciprocal(UINT32_MAX / divisor) {}
  __device__ uint32_t divide(uint32_t& rest) const {
    uint32_t quotient = __umulhi(rest, reciprocal);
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
    const int64_t most = larger(larger(shape.run / kBytes, shape.extent[0]), region.start / kBytes + words);
    const int64_t widest = larger(larger(shape.stride[0], -shape.stride[0]), larger(shape.stride[1], -shape.stride[1]));
    return shape.ndim <= 2 && larger(most, widest / kBytes) <= INT32_MAX;
  }

  __device__ explicit Lattice(const Region& region)
      : Lattice(region.contiguous() ? region.flat() : region.base + region.shape->origin,
                region.contiguous() ? nullptr : region.shape, region.start) {}

  __device__ Word& operator[](uint32_t i) const {
    i += start_;
    uint32_t row = run_.divide(i);
    const uint32_t plane = rows_.divide(row);
    return base_[i + int64_t(int32_t(row)) * row_stride_ + int64_t(int32_t(plane)) * plane_stride_];
  }

  __device__ bool is_one_run(uint32_t i, uint32_t words) const {
    i += start_;
    run_.divide(i);
    return i + words <= run_.value;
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

// The same for any region, at half the speed. Its code is long, so one copy of it serves words of every width.
struct AnyLattice {
  struct Word {
    char* at;
    int width;

    __device__ operator Word16() const {
      if (width == 16) return *reinterpret_cast<Word16*>(at);
      const uint64_t low = width == 8   ? *reinterpret_cast<uint64_t*>(at)
                           : width == 4 ? *reinterpret_cast<uint32_t*>(at)
                                        : *at;
      return Word16{uint32_t(low), uint32_t(low >> 32), 0, 0};
    }
    __device__ void operator=(Word16 word) const {
      if (width == 16)
        *reinterpret_cast<Word16*>(at) = word;
      else if (width == 8)
        *reinterpret_cast<uint64_t*>(at) = uint64_t(word.y) << 32 | word.x;
      else if (width == 4)
        *reinterpret_cast<uint32_t*>(at) = word.x;
      else
        *at = char(word.x);
    }
  };

  Region region;
  int width;

  __device__ Word operator[](int64_t i) const { return {region.at(i * width), width}; }
};

// On NVIDIA each loop is out of line, so that its registers do not crowd out another's.
template <class Word>
__device__ SHMEM_OUT_OF_LINE_ON_NVIDIA void copy_contiguous(char* to, const char* from, int64_t bytes, Share share) {
  const int64_t words = bytes / sizeof(Word);
  if (share.first == 0)
    for (int64_t i = words * sizeof(Word) + share.lane; i < bytes; i += share.lanes) to[i] = from[i];
  copy_loop(reinterpret_cast<Word*>(to), reinterpret_cast<const Word*>(from), words, share);
}

template <class Word>
__device__ SHMEM_OUT_OF_LINE_ON_NVIDIA void copy_lattice(Region to, Region from, uint32_t words, Share share) {
  const Lattice<Word> target(to), source(from);
  for_each_span(words, share, [&](uint32_t start, int length, auto draw) {
    if (target.is_one_run(start, length) && source.is_one_run(start, length))
      copy_tile<Word>(&target[start], &source[start], share.lane, share.lanes, length, draw);
    else if (length == share.lanes * kUnroll)
      copy_tile<Word, kUnroll, true>(target, source, start + share.lane, share.lanes, words, draw);
    else
      copy_tile<Word>(target, source, start + share.lane, share.lanes, words, draw);
  });
}

__device__ SHMEM_OUT_OF_LINE_ON_NVIDIA inline void copy_any(Region to, Region from, int64_t words, int width,
                                                            Share share) {
  for_each_span<2>(words, share, [&](int64_t start, int, auto draw) {
    copy_tile<Word16, 2>(AnyLattice{to, width}, AnyLattice{from, width}, start + share.lane, share.lanes, words, draw);
  });
}

// False if it takes `copy_any`.
template <class Word>
__device__ __forceinline__ bool copy_words(const Region& to, const Region& from, int64_t bytes, Share share) {
  const int64_t words = bytes / sizeof(Word);
  if (to.contiguous() && from.contiguous())
    copy_contiguous<Word>(to.flat(), from.flat(), bytes, share);
  else if (Lattice<Word>::fits(to, words) && Lattice<Word>::fits(from, words))
    copy_lattice<Word>(to, from, words, share);
  else
    return false;
  return true;
}

// Uses the widest words that both sides' alignment allows.
__device__ SHMEM_OUT_OF_LINE_ON_NVIDIA inline void device_copy(const Move move, Share share) {
  if (move.bytes == 0) return;
  const bool contiguous = move.to.contiguous() && move.from.contiguous();
  const uint64_t grain = move.to.grain() | move.from.grain() | (contiguous ? 0 : move.bytes);
  const int bits = grain % 16 == 0 ? 4 : grain % 8 == 0 ? 3 : grain % 4 == 0 ? 2 : 0;
  const bool copied = bits == 4   ? copy_words<Word16>(move.to, move.from, move.bytes, share)
                      : bits == 3 ? copy_words<uint64_t>(move.to, move.from, move.bytes, share)
                      : bits == 2 ? copy_words<uint32_t>(move.to, move.from, move.bytes, share)
                                  : copy_words<uint8_t>(move.to, move.from, move.bytes, share);
  if (!copied) copy_any(move.to, move.from, move.bytes >> bits, 1 << bits, share);
}

// Brings a kernel's arguments into shared memory, where they can be indexed and pointed to.
template <class T>
__device__ inline void stage(T& shared, const T& argument) {
  for (unsigned i = threadIdx.x; i < sizeof(T) / 8; i += kThreads)
    reinterpret_cast<uint64_t*>(&shared)[i] = reinterpret_cast<const uint64_t*>(&argument)[i];
}

#endif

}  // namespace shmem
