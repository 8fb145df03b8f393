// Pointwise work on strips that stay in the first-level cache, by the inner loops of NumPy's ufuncs.

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/ndarraytypes.h>
#define NO_IMPORT_UFUNC
#include <numpy/ufuncobject.h>

#include <algorithm>
#include <cstring>
#include <functional>

#include "host/host_copy.h"
#include "python/binding.h"
#include "python/host_module.h"

namespace nb = nanobind;

namespace shmem {
namespace {

// An address in the strips' own memory, a stride, and the array that may stand in for it there, or else -1.
using Place = std::tuple<uintptr_t, npy_intp, int>;

constexpr npy_intp kCacheLine = 64;

npy_intp stride_of(const Place& place) { return std::get<1>(place); }

template <size_t kSize>
void copy_row(char* to, npy_intp to_step, const char* from, npy_intp from_step, npy_intp count) {
  if (to_step == kSize && from_step == kSize) {
    host_copy({{to, nullptr, 0}, {const_cast<char*>(from), nullptr, 0}, int64_t(count * kSize)}, false);
  } else {
    for (npy_intp i = 0; i < count; ++i) std::memcpy(to + i * to_step, from + i * from_step, kSize);
  }
}

auto row_copier(int itemsize) {
  switch (itemsize) {
    case 1: return copy_row<1>;
    case 2: return copy_row<2>;
    case 4: return copy_row<4>;
    case 8: return copy_row<8>;
    case 16: return copy_row<16>;
  }
  throw std::invalid_argument("no dtype of a strip has that size");
}

// The arrays of one run, which all have its shape.
struct Arrays {
  const std::vector<npy_intp>& shape;
  const std::vector<uintptr_t>& addresses;
  const std::vector<npy_intp>& strides;

  const npy_intp* strides_of(size_t array) const { return &strides[array * shape.size()]; }
  bool is_contiguous(size_t array, npy_intp itemsize) const {
    for (size_t axis = shape.size(); axis-- > 0; itemsize *= shape[axis])
      if (strides_of(array)[axis] != itemsize) return false;
    return true;
  }
};

// Consecutive elements of the arrays, in C order.
struct Strip {
  struct Row {
    npy_intp position, count;
  };

  const Arrays* arrays;
  npy_intp number = 0, count = 0;
  std::vector<Row> rows = {};
  std::vector<npy_intp> indices = {};  // at which each row begins
  std::vector<uintptr_t> shifts = {};  // by array: from its place to its elements, where those were not copied

  // Takes up to `length` elements from the index on, and moves that past them.
  void begin_at(std::vector<npy_intp>& index, npy_intp length) {
    const std::vector<npy_intp>& shape = arrays->shape;
    count = 0, rows.clear(), indices.clear(), shifts.resize(arrays->addresses.size());
    while (count < length && index[0] < shape[0]) {
      rows.push_back({count, std::min(length - count, shape.back() - index.back())});
      indices.insert(indices.end(), index.begin(), index.end());
      count += rows.back().count, index.back() += rows.back().count;
      for (size_t axis = shape.size() - 1; axis > 0 && index[axis] == shape[axis]; --axis)
        index[axis] = 0, ++index[axis - 1];
    }
  }

  char* start_of(const Place& place) const {
    const auto [address, stride, array] = place;
    return reinterpret_cast<char*>(address + (array < 0 ? 0 : shifts[array]));
  }

  char* row_start(size_t array, size_t row) const {
    const size_t ndim = arrays->shape.size();
    char* start = reinterpret_cast<char*>(arrays->addresses[array]);
    for (size_t axis = 0; axis < ndim; ++axis) start += indices[row * ndim + axis] * arrays->strides_of(array)[axis];
    return start;
  }

  // Calls visit(row, its address in that array, the stride). The rows of a contiguous array are one.
  template <class Visit>
  void in_rows(size_t array, npy_intp itemsize, Visit visit) const {
    if (arrays->is_contiguous(array, itemsize)) return visit(Row{0, count}, row_start(array, 0), itemsize);
    const npy_intp step = arrays->strides_of(array)[arrays->shape.size() - 1];
    for (size_t row = 0; row < rows.size(); ++row) visit(rows[row], row_start(array, row), step);
  }
};

class Strips {
 public:
  explicit Strips(npy_intp length) : length_(length) {}

  // If the place names the array, later steps read that where it lies, as long as it is contiguous and aligned.
  void load(Place to, size_t array, int itemsize) {
    itemsizes_.emplace_back(array, itemsize);
    steps_.push_back([=, copy = row_copier(itemsize)](Strip& strip) {
      const auto [address, stride, stand_in] = to;
      char* const start = reinterpret_cast<char*>(address);
      if (stride == 0) return copy(start, 0, reinterpret_cast<char*>(strip.arrays->addresses[array]), 0, 1);
      const uintptr_t first = uintptr_t(strip.row_start(array, 0));
      const bool stays = stand_in >= 0 && strip.arrays->is_contiguous(array, itemsize) && first % itemsize == 0;
      strip.shifts[array] = stays ? first - address : 0;
      if (stays) return;
      strip.in_rows(array, itemsize, [&, stride = stride](Strip::Row row, char* from, npy_intp step) {
        copy(start + row.position * stride, stride, from, step, row.count);
      });
    });
  }

  void store(size_t array, Place from, int itemsize) {
    itemsizes_.emplace_back(array, itemsize);
    steps_.push_back([=, copy = row_copier(itemsize)](Strip& strip) {
      strip.in_rows(array, itemsize, [&](Strip::Row row, char* to, npy_intp step) {
        copy(to, step, strip.start_of(from) + row.position * stride_of(from), stride_of(from), row.count);
      });
    });
  }

  void copy(Place to, Place from, int itemsize) {
    steps_.push_back([=, copy = row_copier(itemsize)](Strip& strip) {
      copy(strip.start_of(to), stride_of(to), strip.start_of(from), stride_of(from), strip.count);
    });
  }

  void apply(nb::handle ufunc, int loop, const std::vector<Place>& places) {
    std::array<npy_intp, 3> strides = {};
    for (size_t i = 0; i < places.size(); ++i) strides.at(i) = stride_of(places[i]);
    steps_.push_back([=, call = loop_of(ufunc, loop)](Strip& strip) {
      std::array<char*, 3> starts = {};
      for (size_t i = 0; i < places.size(); ++i) starts[i] = strip.start_of(places[i]);
      call(starts, strip.count, strides);
    });
  }

  void fold(nb::handle ufunc, int loop, size_t array, Place from, int itemsize) {
    steps_.push_back([=, call = loop_of(ufunc, loop)](Strip& strip) {
      char* const total = reinterpret_cast<char*>(strip.arrays->addresses[array]) + strip.number * itemsize;
      call({total, strip.start_of(from), total}, strip.count, {0, stride_of(from), 0});
    });
  }

  void call(nb::callable function) {
    steps_.push_back([function](Strip&) {
      nb::gil_scoped_acquire locked;
      function();
    });
  }

  void run(const std::vector<npy_intp>& shape, const std::vector<uintptr_t>& addresses,
           const std::vector<npy_intp>& strides) const {
    {
      nb::gil_scoped_release unlocked;
      const Arrays arrays{shape, addresses, strides};
      Strip strip{&arrays}, next{&arrays};
      std::vector<npy_intp> index(shape.size());
      std::vector<Run> wanted;
      for (strip.begin_at(index, length_); strip.count; std::swap(strip, next)) {
        next.begin_at(index, length_), next.number = strip.number + 1;
        find_scattered_rows(next, wanted);
        size_t fetched = 0;
        for (size_t step = 0; step < steps_.size(); ++step) {
          for (; fetched * steps_.size() < (step + 1) * wanted.size(); ++fetched) fetch(wanted[fetched]);
          steps_[step](strip);
        }
      }
    }
    if (PyErr_Occurred()) throw nb::python_error();  // such as an integer's negative power
  }

 private:
  struct Loop {
    PyUFuncGenericFunction function;
    void* data;

    void operator()(std::array<char*, 3> starts, npy_intp count, std::array<npy_intp, 3> strides) const {
      function(starts.data(), &count, strides.data(), data);
    }
  };

  using Run = std::pair<const char*, npy_intp>;  // of so many bytes

  // The processor fetches a contiguous array ahead by itself, but not rows that lie far apart.
  void find_scattered_rows(const Strip& strip, std::vector<Run>& found) const {
    found.clear();
    for (const auto& [array, itemsize] : itemsizes_) {
      const npy_intp* const steps = strip.arrays->strides_of(array);
      const size_t last = strip.arrays->shape.size() - 1;
      if (last == 0 || steps[last] != itemsize || !steps[last - 1] || strip.arrays->is_contiguous(array, itemsize))
        continue;
      for (size_t row = 0; row < strip.rows.size(); ++row)
        found.emplace_back(strip.row_start(array, row), strip.rows[row].count * itemsize);
    }
  }

  static void fetch(Run run) {
    for (npy_intp at = 0; at < run.second; at += kCacheLine) __builtin_prefetch(run.first + at, 0, 2);
  }

  static Loop loop_of(nb::handle ufunc, int loop) {
    const auto* object = reinterpret_cast<PyUFuncObject*>(ufunc.ptr());
    return {object->functions[loop], object->data ? object->data[loop] : nullptr};
  }

  npy_intp length_;
  std::vector<std::function<void(Strip&)>> steps_;
  std::vector<std::pair<size_t, npy_intp>> itemsizes_;  // of the arrays that are loaded or stored
};

}  // namespace

void bind_strips(nb::module_& m) {
  nb::class_<Strips>(m, "Strips")
      .def(nb::init<npy_intp>())
      .def("load", &Strips::load)
      .def("store", &Strips::store)
      .def("copy", &Strips::copy)
      .def("apply", &Strips::apply)
      .def("fold", &Strips::fold)
      .def("call", &Strips::call)
      .def("run", &Strips::run);
}

}  // namespace shmem
