// Copies between strided regions of host memory.
#pragma once

#include <vector>

#include "common/shape.h"

namespace shmem {

// `streaming` writes around the cache. The stores are ordered before any later release.
void host_copy(const Move& move, bool streaming);

// Moves of short runs advance in turns, since those at the two ends of an array's rows share their cache lines.
void host_copy(const std::vector<Move>& moves);

// Writes around the cache, as far as the bytes fill whole cache lines.
void stream_run(char* to, const char* from, int64_t bytes);
// Orders those stores before any later release.
void finish_streaming();

// `count` rows of `width` bytes, out of an array whose rows lie `pitch` bytes apart. With `listed` below 0, the k-th is
// row `list[k]`. Otherwise they are all but the `listed` ones, which are in rising order.
struct RowChoice {
  int64_t pitch, width, count;
  const int64_t* list;
  int64_t listed;
};

// Packs the chosen rows of `from`; puts packed rows into the chosen ones of `to`. As shmem/particles/rows.hip does.
void take_rows(char* to, const char* from, const RowChoice& rows);
void put_rows(char* to, const char* from, const RowChoice& rows);

}  // namespace shmem
