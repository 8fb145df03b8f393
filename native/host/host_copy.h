// Copies between strided regions of host memory.
#pragma once

#include <vector>

#include "common/shape.h"

namespace shmem {

// `streaming` writes around the cache. The stores are ordered before any later release.
void host_copy(const Move& move, bool streaming);

// Moves of short runs advance in turns, since those at the two ends of an array's rows share their cache lines.
void host_copy(const std::vector<Move>& moves);

}  // namespace shmem
