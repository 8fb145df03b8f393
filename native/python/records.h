// Reads the plain records that Python passes to the engine's steps, as tuples.
#pragma once

#include "engine/executor.h"
#include "python/binding.h"

namespace shmem {

template <class T>
T item(nb::handle tuple, int index) {
  return nb::cast<T>(tuple[index]);
}

template <class Convert>
auto each(nb::handle items, Convert convert) {
  std::vector<decltype(convert(items))> converted;
  for (nb::handle one : items) converted.push_back(convert(one));
  return converted;
}

// Takes a `Span` of shmem/_routes/base.py: the array, the shape, the start and the offset.
inline Position base(nb::handle span) { return {item<int>(span, 0), item<int64_t>(span, 3)}; }

}  // namespace shmem
