// The owner of each row of cells or positions, on the host.

#include <math.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "python/binding.h"
#include "python/host_module.h"

#define __device__
#define UNROLLED
#include "shmem/layout/owners.h"

namespace nb = nanobind;

namespace shmem {
namespace {

constexpr int kMostAxes = 32, kStrip = 64;

struct Rows {
  const char* start;
  int64_t count, row_stride, axis_stride;
  int ndim;
};

// The axes follow the bins in `lookup`.
template <class Index, class Value>
void find(int64_t* ranks, Rows rows, const Bins* lookup) {
  Index cells[kMostAxes][kStrip];
  int found[kStrip];
  for (int64_t first = 0; first < rows.count; first += kStrip) {
    const int count = std::min<int64_t>(kStrip, rows.count - first);
    const auto read = [&](int row, int axis) {
      Value value;  // NumPy's arrays need not be aligned
      std::memcpy(&value, rows.start + (first + row) * rows.row_stride + axis * rows.axis_stride, sizeof value);
      return value;
    };
    owners_of(found, count, read, rows.ndim, reinterpret_cast<const Axis*>(lookup + 1), *lookup, cells);
    std::copy_n(found, count, ranks + first);
  }
}

template <class Value>
auto finder(bool is_wide) {
  return is_wide ? find<long long, Value> : find<int, Value>;
}

auto finder(const std::string& dtype, bool is_wide) {
  if (dtype == "f4") return finder<float>(is_wide);
  if (dtype == "f8") return finder<double>(is_wide);
  if (dtype == "i1") return finder<int8_t>(is_wide);
  if (dtype == "u1") return finder<uint8_t>(is_wide);
  if (dtype == "i2") return finder<int16_t>(is_wide);
  if (dtype == "u2") return finder<uint16_t>(is_wide);
  if (dtype == "i4") return finder<int32_t>(is_wide);
  if (dtype == "u4") return finder<uint32_t>(is_wide);
  if (dtype == "i8" || dtype == "u8") return finder<uint64_t>(is_wide);
  throw std::invalid_argument("no cell or position has dtype " + dtype);
}

void find_owners(uintptr_t ranks, uintptr_t rows, const std::string& dtype, std::pair<int64_t, int> shape,
                 std::pair<int64_t, int64_t> strides, uintptr_t lookup, bool is_wide) {
  if (shape.second > kMostAxes) throw std::invalid_argument("too many axes");
  const auto run = finder(dtype, is_wide);
  nb::gil_scoped_release unlocked;
  run(reinterpret_cast<int64_t*>(ranks),
      {reinterpret_cast<const char*>(rows), shape.first, strides.first, strides.second, shape.second},
      reinterpret_cast<const Bins*>(lookup));
}

}  // namespace

void bind_owners(nb::module_& m) { m.def("find_owners", find_owners); }

}  // namespace shmem
