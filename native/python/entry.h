// The way into every collective call of a team. It lets one call in at a time, tells Python of any
// exception that escapes one, and runs a repeated call from the program that its first run left in the cache.
//
// This is native because an asynchronous exception can land on any line of Python, a handler's included.
#pragma once

#include <cstring>

#include "engine/cache.h"
#include "python/intake.h"

namespace shmem {

// All that the checks and the schedule of a call depend on, as bytes.
class Key {
 public:
  void add(int64_t number) { append(&number, sizeof number); }
  void append(const void* data, size_t bytes) {
    if (size_ + bytes <= sizeof short_)
      std::memcpy(short_ + size_, data, bytes);
    else
      (long_.empty() ? long_.assign(short_, size_) : long_).append(static_cast<const char*>(data), bytes);
    size_ += bytes;
  }
  std::string_view view() const { return {long_.empty() ? short_ : long_.data(), size_}; }

 private:
  char short_[512];
  std::string long_;
  size_t size_ = 0;
};

// A stream, and the object that keeps it alive.
struct OwnedStream {
  nb::object owner;
  uintptr_t ptr = 0;
};

// An array argument. Its bytes lie from `low` to `high`.
struct Operand {
  char* data = nullptr;
  uintptr_t low = 0, high = 0;

  bool may_overlap(const Operand& other) const { return low < other.high && other.low < high; }
};

// Reads the arguments of one backend. False leaves the call to Python.
class Intake {
 public:
  explicit Intake(nb::object encode_dtype) : dtypes_(std::move(encode_dtype)) {}
  virtual ~Intake() = default;
  // Adds the array's dtype, shape and strides to the key.
  virtual bool read_array(nb::handle array, bool written, Operand& operand, Key& key) = 0;
  virtual bool read_stream(nb::handle given, OwnedStream& stream) = 0;

 protected:
  // `axis(d)` gives the length and the stride of an axis.
  template <class Axis>
  bool describe(nb::handle dtype, void* data, size_t ndim, Axis axis, Operand& operand, Key& key) {
    Flat element;
    if (!dtypes_.read(dtype, 1, data, element)) return false;
    operand = {element.data, uintptr_t(data), uintptr_t(data) + element.bytes};
    key.add(element.dtype);
    key.add(ndim);
    for (size_t d = 0; d < ndim; ++d) {
      const std::pair<int64_t, int64_t> both = axis(d);
      key.add(both.first);
      key.add(both.second);
      if (both.first) (both.second < 0 ? operand.low : operand.high) += (both.first - 1) * both.second;
    }
    return true;
  }

 private:
  Dtypes dtypes_;
};

// Tells quickly whether any team of a device has an error that no call has raised yet.
class Alarm {
 public:
  explicit Alarm(nb::list failed_requests) : failed_requests_(std::move(failed_requests)) {}

  // A word in pinned memory, which a failing kernel sets.
  void watch(uintptr_t word) { words_.push_back(reinterpret_cast<const uint32_t*>(word)); }
  void unwatch(uintptr_t word) {
    words_.erase(std::remove(words_.begin(), words_.end(), reinterpret_cast<const uint32_t*>(word)), words_.end());
  }

  bool rings() const {
    for (const uint32_t* word : words_)
      if (__atomic_load_n(word, __ATOMIC_ACQUIRE)) return true;
    return PyList_GET_SIZE(failed_requests_.ptr());
  }

 private:
  nb::list failed_requests_;
  std::vector<const uint32_t*> words_;
};

class Entry {
 public:
  // `engine` has the methods `first_call`, `resume`, `escaped` and `clashed`. `requests` is the list of unfinished
  // ones. `counts` is a NumPy array of int64 that counts the calls: all of them at index 0, and each kind at its
  // number.
  Entry(nb::object engine, nb::list requests, std::shared_ptr<Intake> intake, std::shared_ptr<ProgramCache> cache,
        std::shared_ptr<Executor> executor, std::shared_ptr<Atlas> atlas, std::shared_ptr<Alarm> alarm,
        nb::object counts);

  // Calls `function()` as one collective call of that kind or, if `outer`, as a series of them.
  nb::object guard(int kind, nb::handle function, bool outer);

  // Repeats the call, or else has the engine make it with `prepare`. If `dst` is a tuple, its first array is the
  // program's destination, and the others are its further arrays.
  nb::object run(int op, int64_t owner, nb::handle dst, nb::handle src, nb::handle argument, nb::handle stream,
                 nb::handle prepare);
  // Repeats the call if it can, and returns whether it did.
  bool repeat(int op, int64_t owner, nb::handle dst, nb::handle src, nb::handle argument, nb::handle stream);

  // For a request, which Python drives: the program of the same call and the addresses of its arrays, or None.
  nb::object find(int op, int64_t owner, nb::handle dst, nb::handle src, nb::handle argument);
  // Later calls with such arguments are repeated from the program. `held` keeps it and its memory alive.
  void remember(int op, int64_t owner, nb::handle dst, nb::handle src, nb::handle argument, nb::handle program,
                nb::handle held);

  bool busy() const { return in_call_; }

  bool open = true;               // false while the team is revoked, and once it or its device is closed or broken
  unsigned long caller = 0;       // the thread that made the latest call
  unsigned long only_thread = 0;  // if MPI allows one thread alone: Python refuses the calls of any other

 private:
  struct Arguments {
    Operand dst, src;
    std::vector<Operand> further;
    OwnedStream stream;
    Key key;
  };

  template <class Body>
  nb::object guarded(int op, bool outer, nb::handle dst, nb::handle src, Body body);
  bool describe_array(int64_t owner, nb::handle array, bool written, Operand& operand, Key& key);
  bool describe_tuple(int64_t owner, nb::handle arrays, Arguments& arguments);
  bool describe(int op, int64_t owner, nb::handle dst, nb::handle src, nb::handle argument, Arguments& arguments);
  const ProgramCache::Entry* look_up(int op, int64_t owner, nb::handle dst, nb::handle src, nb::handle argument,
                                     nb::handle stream, Arguments& arguments);
  nb::object replay(const ProgramCache::Entry& entry, Arguments& arguments, nb::handle dst, nb::handle src);

  nb::object engine_;
  nb::list requests_;
  std::shared_ptr<Intake> intake_;
  std::shared_ptr<ProgramCache> cache_;
  std::shared_ptr<Executor> executor_;
  std::shared_ptr<Atlas> atlas_;
  std::shared_ptr<Alarm> alarm_;
  nb::object counts_array_;
  int64_t* counts_;
  unsigned long thread_ = 0;
  int depth_ = 0;
  bool in_call_ = false, clashed_ = false;
};

}  // namespace shmem
