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

using Place = std::pair<uintptr_t, npy_intp>;  // an address, and a stride

char* start_of(Place place) { return reinterpret_cast<char*>(place.first); }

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

// Consecutive elements of the arrays, in C order.
struct Strip {
  struct Row {
    npy_intp position, count;
  };

  const std::vector<uintptr_t>& addresses;
  const std::vector<npy_intp>& strides;
  size_t ndim;
  npy_intp number = 0, count = 0;
  std::vector<Row> rows = {};
  std::vector<npy_intp> indices = {};  // at which each row begins

  // Calls visit(row, its address in that array, the stride).
  template <class Visit>
  void in_rows(size_t array, Visit visit) const {
    const npy_intp *steps = &strides[array * ndim], *index = indices.data();
    for (const Row& row : rows) {
      char* start = reinterpret_cast<char*>(addresses[array]);
      for (size_t axis = 0; axis < ndim; ++axis) start += *index++ * steps[axis];
      visit(row, start, steps[ndim - 1]);
    }
  }
};

class Strips {
 public:
  explicit Strips(npy_intp length) : length_(length) {}

  void load(Place to, size_t array, int itemsize) {
    steps_.push_back([=, copy = row_copier(itemsize)](const Strip& strip) {
      if (to.second == 0) return copy(start_of(to), 0, reinterpret_cast<char*>(strip.addresses[array]), 0, 1);
      strip.in_rows(array, [&](Strip::Row row, char* from, npy_intp step) {
        copy(start_of(to) + row.position * to.second, to.second, from, step, row.count);
      });
    });
  }

  void store(size_t array, Place from, int itemsize) {
    steps_.push_back([=, copy = row_copier(itemsize)](const Strip& strip) {
      strip.in_rows(array, [&](Strip::Row row, char* to, npy_intp step) {
        copy(to, step, start_of(from) + row.position * from.second, from.second, row.count);
      });
    });
  }

  void copy(Place to, Place from, int itemsize) {
    steps_.push_back([=, copy = row_copier(itemsize)](const Strip& strip) {
      copy(start_of(to), to.second, start_of(from), from.second, strip.count);
    });
  }

  void apply(nb::handle ufunc, int loop, const std::vector<Place>& places, npy_intp parts) {
    std::array<char*, 3> starts = {};
    std::array<npy_intp, 3> strides = {};
    for (size_t i = 0; i < places.size(); ++i) starts.at(i) = start_of(places[i]), strides.at(i) = places[i].second;
    steps_.push_back(
        [=, call = loop_of(ufunc, loop)](const Strip& strip) { call(starts, strip.count * parts, strides); });
  }

  void fold(nb::handle ufunc, int loop, size_t array, Place from, int itemsize) {
    steps_.push_back([=, call = loop_of(ufunc, loop)](const Strip& strip) {
      char* const total = reinterpret_cast<char*>(strip.addresses[array]) + strip.number * itemsize;
      call({total, start_of(from), total}, strip.count, {0, from.second, 0});
    });
  }

  void call(nb::callable function) {
    steps_.push_back([function](const Strip&) {
      nb::gil_scoped_acquire locked;
      function();
    });
  }

  void run(const std::vector<npy_intp>& shape, const std::vector<uintptr_t>& addresses,
           const std::vector<npy_intp>& strides) const {
    {
      nb::gil_scoped_release unlocked;
      Strip strip{addresses, strides, shape.size()};
      for (std::vector<npy_intp> index(shape.size()); index[0] < shape[0]; ++strip.number) {
        strip.count = 0, strip.rows.clear(), strip.indices.clear();
        while (strip.count < length_ && index[0] < shape[0]) {
          const npy_intp count = std::min(length_ - strip.count, shape.back() - index.back());
          strip.rows.push_back({strip.count, count});
          strip.indices.insert(strip.indices.end(), index.begin(), index.end());
          strip.count += count, index.back() += count;
          for (size_t axis = shape.size() - 1; axis > 0 && index[axis] == shape[axis]; --axis)
            index[axis] = 0, ++index[axis - 1];
        }
        for (const auto& step : steps_) step(strip);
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

  static Loop loop_of(nb::handle ufunc, int loop) {
    const auto* object = reinterpret_cast<PyUFuncObject*>(ufunc.ptr());
    return {object->functions[loop], object->data ? object->data[loop] : nullptr};
  }

  npy_intp length_;
  std::vector<std::function<void(const Strip&)>> steps_;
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
