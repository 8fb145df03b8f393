// The host's FFT kernels. They work on a tile: as many lines, side by side, as a vector has lanes.
//
// A tile is an array of vectors, its slots. Each real number of a line has a slot, and a complex one has two. Tables
// from shmem/fft/_local/host/routines.py say which, so that reordering, padding and truncation cost nothing.
#pragma once

#include <cstdint>

namespace shmem::fft {

constexpr int64_t kCacheLine = 64;
constexpr int kLargestPrime = 127;  // as in routines.py

// One loop over a tile. The kinds are described in routines.py.
struct TileStep {
  enum Kind { kClear, kMix, kUntangle, kButterflies };

  Kind kind;
  int64_t count;
  const int32_t* slots;
  const void* weights;  // in the tile's precision
  int64_t radix, stride, period;
};

// A stretch of some lines in memory.
struct Lines {
  char* start;
  int64_t points, step;  // along a line: how many, and the bytes between two
  int64_t pitch;  // the bytes from line to line
  const int32_t* slots;  // of each real number
  bool is_complex;
  bool is_single;  // whatever the tile's precision
};

// Memory to fetch into the cache while a tile is computed: `count` runs of so many bytes, `pitch` bytes apart.
struct Runs {
  const char* start;
  int64_t bytes, count, pitch;
};

// What is left to fetch. It goes through the runs, and uses them up.
struct Lookahead {
  Runs *runs, *end;
  int64_t offset;  // in the current run
  int64_t pace;    // cache lines for every 16 points of a step
};

struct Kernels {
  // `count` lines from the `first` on, in as many tiles as they fill. Only a store applies the scale.
  using Move = void(char* tiles, int64_t tile_bytes, const Lines& lines, int64_t first, int64_t count, double scale);

  int lanes;
  Move* load;
  void (*compute)(char* tile, const TileStep& step, Lookahead& lookahead);
  Move* store;
};

// kernels.cpp is compiled once for each.
template <class Scalar, int kVectorBytes>
const Kernels& kernels();

}  // namespace shmem::fft
