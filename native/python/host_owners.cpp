// The owner of each row of cells or positions, on the host.

#include <math.h>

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

constexpr int kMostAxes = 32;

struct Rows {
  const char* start;
  int64_t count, row_stride, axis_stride;
  int ndim;
};

// kNdim is 0 for any number of axes.
template <class Index, class Value, int kNdim>
void find(int64_t* __restrict__ ranks, Rows rows, const Bins* lookup) {
  Axis axes[kNdim ? kNdim : kMostAxes];  // a copy, which the compiler knows to be constant
  std::memcpy(axes, lookup + 1, (kNdim ? kNdim : rows.ndim) * sizeof(Axis));
  Index cells[kMostAxes];
  for (int64_t i = 0; i < rows.count; ++i) {
    const auto read = [&](int axis) {
      Value value;  // NumPy's arrays need not be aligned
      std::memcpy(&value, rows.start + i * rows.row_stride + axis * rows.axis_stride, sizeof value);
      return value;
    };
    ranks[i] = owner_of(read, kNdim ? kNdim : rows.ndim, axes, *lookup, cells);
  }
}

template <class Value>
auto finder(int ndim, bool is_wide) {
  if (is_wide) return find<long long, Value, 0>;
  if constexpr (sizeof(Value) >= 4) {
    if (ndim == 2) return find<int, Value, 2>;
    if (ndim == 3) return find<int, Value, 3>;
  }
  return find<int, Value, 0>;
}

auto finder(const std::string& dtype, int ndim, bool is_wide) {
  if (dtype == "f4") return finder<float>(ndim, is_wide);
  if (dtype == "f8") return finder<double>(ndim, is_wide);
  if (dtype == "i1") return finder<int8_t>(ndim, is_wide);
  if (dtype == "u1") return finder<uint8_t>(ndim, is_wide);
  if (dtype == "i2") return finder<int16_t>(ndim, is_wide);
  if (dtype == "u2") return finder<uint16_t>(ndim, is_wide);
  if (dtype == "i4") return finder<int32_t>(ndim, is_wide);
  if (dtype == "u4") return finder<uint32_t>(ndim, is_wide);
  if (dtype == "i8" || dtype == "u8") return finder<uint64_t>(ndim, is_wide);
  throw std::invalid_argument("no cell or position has dtype " + dtype);
}

void find_owners(uintptr_t ranks, uintptr_t rows, const std::string& dtype, std::pair<int64_t, int> shape,
                 std::pair<int64_t, int64_t> strides, uintptr_t lookup, bool is_wide) {
  if (shape.second > kMostAxes) throw std::invalid_argument("too many axes");
  const auto run = finder(dtype, shape.second, is_wide);
  nb::gil_scoped_release unlocked;
  run(reinterpret_cast<int64_t*>(ranks),
      {reinterpret_cast<const char*>(rows), shape.first, strides.first, strides.second, shape.second},
      reinterpret_cast<const Bins*>(lookup));
}

}  // namespace

void bind_owners(nb::module_& m) { m.def("find_owners", find_owners); }

}  // namespace shmem
