// The copy loop of every kernel.
#pragma once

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

template <class Word>
__device__ inline void copy_contiguous(Word* to, const Word* from, int64_t words, Share share) {
  const int64_t tile = share.lanes * kUnroll;
  int64_t i = share.first * tile + share.lane;
  for (; i + (kUnroll - 1) * share.lanes < words; i += share.step * tile) {
    Word word[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) word[u] = from[i + u * share.lanes];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) to[i + u * share.lanes] = word[u];
  }
  for (; i < words; i += share.lanes) to[i] = from[i];  // the last tile, if it is ours
}

template <class Word>
__device__ inline void copy_strided(Region to, Region from, int64_t words, Share share) {
  const int64_t tile = share.lanes * kUnroll;
  for (int64_t i = share.first * tile + share.lane; i < words; i += share.step * tile) {
    Word word[kUnroll] = {};
#pragma unroll
    for (int u = 0; u < kUnroll; ++u)
      if (const int64_t at = i + u * share.lanes; at < words)
        word[u] = *reinterpret_cast<const Word*>(from.at(at * sizeof(Word)));
#pragma unroll
    for (int u = 0; u < kUnroll; ++u)
      if (const int64_t at = i + u * share.lanes; at < words)
        *reinterpret_cast<Word*>(to.at(at * sizeof(Word))) = word[u];
  }
}

template <class Word>
__device__ __attribute__((noinline)) void copy_words(Region to, Region from, int64_t bytes, Share share) {
  const int64_t words = bytes / sizeof(Word);
  if (!to.contiguous() || !from.contiguous()) return copy_strided<Word>(to, from, words, share);
  char *target = to.at(0), *source = from.at(0);
  copy_contiguous(reinterpret_cast<Word*>(target), reinterpret_cast<const Word*>(source), words, share);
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
