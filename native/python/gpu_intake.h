// How a repeated call reads CuPy's arrays and streams.
#pragma once

#include "gpu/gpu_runtime.h"
#include "python/entry.h"

namespace shmem {

class CupyIntake : public Intake {
 public:
  CupyIntake(int device, nb::object encode_dtype, nb::object find_stream, nb::object array_type,
             nb::object labelled_type, nb::object current_stream)
      : Intake(std::move(encode_dtype)),
        device_(device),
        find_stream_(std::move(find_stream)),
        array_type_(std::move(array_type)),
        labelled_type_(std::move(labelled_type)),
        current_stream_(std::move(current_stream)) {}

  bool read_array(nb::handle array, bool, Operand& operand, Key& key) override {
    if (!array.type().is(array_type_) && !array.type().is(labelled_type_)) return false;
    const nb::object data = nb::getattr(array, data_);
    const auto shape = nb::borrow<nb::tuple>(nb::getattr(array, shape_));
    const auto strides = nb::borrow<nb::tuple>(nb::getattr(array, strides_));
    const auto axis = [&](int d) { return std::pair(nb::cast<int64_t>(shape[d]), nb::cast<int64_t>(strides[d])); };
    return nb::cast<int>(nb::getattr(data, device_id_)) == device_ &&
           describe(nb::getattr(array, dtype_), reinterpret_cast<void*>(nb::cast<uintptr_t>(nb::getattr(data, ptr_))),
                    shape.size(), axis, operand, key);
  }

  bool read_stream(nb::handle given, OwnedStream& stream) override {
    stream.owner = given.is_none() ? current_stream_(device_) : find_stream_(given);
    if (stream.owner.is_none()) return false;
    stream.ptr = nb::cast<uintptr_t>(nb::getattr(stream.owner, ptr_));
    return !is_capturing(device_, stream.ptr);
  }

 private:
  static nb::object intern(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

  int device_;
  nb::object find_stream_, array_type_, labelled_type_, current_stream_;
  nb::object strides_ = intern("strides"), data_ = intern("data"), ptr_ = intern("ptr"),
             device_id_ = intern("device_id"), shape_ = intern("shape"), dtype_ = intern("dtype");
};

}  // namespace shmem
