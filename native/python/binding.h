// Conversions that both modules use.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "common/exchange.h"

namespace shmem {

// shmem._device.arrays.Region and Move: (address, shape, start) and (to, from, bytes).
inline Region region_from(nanobind::handle region) {
  return {reinterpret_cast<char*>(nanobind::cast<uintptr_t>(region[0])), nanobind::cast<const Shape*>(region[1]),
          nanobind::cast<int64_t>(region[2])};
}

inline std::vector<Move> moves_from(const nanobind::list& list) {
  std::vector<Move> moves;
  for (nanobind::handle move : list)
    moves.push_back({region_from(move[0]), region_from(move[1]), nanobind::cast<int64_t>(move[2])});
  return moves;
}

}  // namespace shmem
