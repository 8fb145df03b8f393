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

// The type of the points in memory.
struct Element {
  bool is_complex;
  bool is_single;  // whatever the tile's precision
};

// A stretch of some lines in memory.
struct Lines {
  char* start;
  int64_t points, step;  // along a line: how many, and the bytes between two
  int64_t pitch;         // the bytes from line to line
  const int32_t* slots;  // of each real number
  Element element;
};

// Lines that lie side by side in memory, as they do in a tile. A row has one point of each.
//
// With a `step` of butterflies, the rows are in the order of its legs, and it is applied on their way.
struct Rows {
  char* const* starts;   // from row `first` on
  int64_t offset;        // of the first line in each row
  int64_t first, count;  // of the rows
  const int32_t* slots;  // of each real number, from row 0 on
  const TileStep* step;
  Element element;
};

// Memory to fetch into the cache while tiles are computed: `count` runs of so many bytes, `pitch` bytes apart.
struct Runs {
  uintptr_t start;
  int64_t bytes, count, pitch;
  bool is_written;  // other cores then give up their copies at once
};

// What is left to fetch. It goes through the runs, and uses them up.
struct Lookahead {
  uintptr_t at, end;  // in the current run
  bool is_written;
  Runs *runs, *last;
  int64_t pace;  // bytes for each point of a butterfly
};

// Only the stores apply their scale.
struct Kernels {
  // For one tile: `count` lines from the `first` on.
  using MoveLines = void(char* tile, const Lines& lines, int64_t first, int64_t count, double scale);
  // For `count` full tiles, which lie `apart` bytes apart.
  using MoveRows = void(char* tiles, int64_t apart, int64_t count, const Rows& rows, double scale, Lookahead&);

  int lanes;
  MoveLines *load_lines, *store_lines;
  MoveRows *load_rows, *store_rows;
  void (*compute)(char* tile, const TileStep* steps, const TileStep* end, Lookahead&);
};

// kernels/kernels.cpp is compiled once for each.
template <class Scalar, int kVectorBytes>
const Kernels& kernels();

}  // namespace shmem::fft
