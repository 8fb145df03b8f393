// Copying many small boxes, as a halo has them, from a table of tiles. A block then goes straight to its own tiles,
// where otherwise each would walk through all boxes.
#pragma once

#include "common/protocol.h"
#include "kernels/device_copy.h"

namespace shmem {

template <class Word>
struct TileWords {
  char* base;
  int32_t row_step, plane_step;
  Divisor run, rows;

  __device__ Word& operator[](uint32_t i) const {
    uint32_t row = run.divide(i);
    const uint32_t plane = rows.divide(row);
    const int32_t offset = int32_t(i * sizeof(Word)) + int32_t(row) * row_step + int32_t(plane) * plane_step;
    return *reinterpret_cast<Word*>(base + offset);
  }
};

template <class Word>
__device__ inline void copy_tile_words(const Tile& tile, char* dst, char* src) {
  const Divisor run(tile.run / sizeof(Word)), rows(tile.rows);
  const TileWords<Word> to{dst + tile.to, tile.to_row, tile.to_plane, run, rows};
  const TileWords<Word> from{src + tile.from, tile.from_row, tile.from_plane, run, rows};
  const uint32_t words = tile.bytes / sizeof(Word);
  for (uint32_t i = threadIdx.x; i < words; i += kThreads * kUnroll)
    copy_tile<Word>(to, from, i, kThreads, words, [] {});
}

// For the whole grid. `destinations` has an array for each place, or null where that peer's tiles are left out.
__device__ SHMEM_OUT_OF_LINE_ON_NVIDIA inline void copy_tiles(const Tile* tiles, unsigned count, char* src,
                                                              char* const* destinations) {
  constexpr unsigned kStaged = 16;
  __shared__ Tile staged[kStaged];
  for (unsigned first = blockIdx.x; first < count; first += kStaged * gridDim.x) {
    if (const unsigned t = first + threadIdx.x * gridDim.x; threadIdx.x < kStaged && t < count)
      staged[threadIdx.x] = tiles[t];
    __syncthreads();
    for (unsigned k = 0; k < kStaged && first + k * gridDim.x < count; ++k) {
      const Tile& tile = staged[k];
      char* const dst = destinations[tile.place];
      if (!dst) continue;
      const unsigned grain = tile.word | unsigned(uintptr_t(dst) | uintptr_t(src));
      if (grain % 16 == 0)
        copy_tile_words<Word16>(tile, dst, src);
      else if (grain % 8 == 0)
        copy_tile_words<uint64_t>(tile, dst, src);
      else if (grain % 4 == 0)
        copy_tile_words<uint32_t>(tile, dst, src);
      else
        copy_tile_words<uint8_t>(tile, dst, src);
    }
    __syncthreads();
  }
}

}  // namespace shmem
