#include "host/host_reduce.h"

#include <cstring>
#include <iterator>

#include "common/bfloat16.h"

namespace shmem {
namespace {

// `out` is either apart from an operand or exactly it. NumPy arrays need not be aligned.
template <Operator op, class T>
void combine(char* out, const char* left, const char* right, int64_t bytes) {
#ifdef __clang__
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
  for (int64_t i = 0; i < bytes; i += sizeof(T)) {
    T a, b;
    std::memcpy(&a, left + i, sizeof(T));
    std::memcpy(&b, right + i, sizeof(T));
    a = apply<op>(a, b);
    std::memcpy(out + i, &a, sizeof(T));
  }
}

template <Operator op, class T>
void reduce(char* out, const char* const* sources, int count, int64_t bytes) {
  if (count == 1) {
    std::memmove(out, sources[0], bytes);
    return;
  }
  // Partial results stay apart from `out`, which may be a source that has yet to be read.
  alignas(64) char partial[4096];
  for (int64_t at = 0; at < bytes; at += sizeof partial) {
    const int64_t size = smaller(sizeof partial, bytes - at);
    for (int i = 1; i < count; ++i)
      combine<op, T>(i + 1 < count ? partial : out + at, i > 1 ? partial : sources[0] + at, sources[i] + at, size);
  }
}

template <class T>
T load(const char* array, int64_t index) {
  T value;
  std::memcpy(&value, array + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void store(char* array, int64_t index, T value) {
  std::memcpy(array + index * sizeof(T), &value, sizeof(T));
}

void widen_all(char* out, const char* const* sources, int, int64_t bytes) {
  const char* source = sources[0];
  for (int64_t i = 0; i < bytes / 2; ++i) store(out, i, widen(load<uint16_t>(source, i)));
}

void narrow_all(char* out, const char* const* sources, int, int64_t bytes) {
  const char* source = sources[0];
  for (int64_t i = 0; i < bytes / 2; ++i) store(out, i, narrow(load<float>(source, i)));
}

template <Operator op>
void reduce_bfloat16(char* out, const char* const* sources, int count, int64_t bytes) {
  alignas(64) float partial[1024];
  for (int64_t at = 0; at < bytes; at += 2 * std::size(partial)) {
    const int64_t size = smaller(std::size(partial), (bytes - at) / 2);
    const char* first = sources[0] + at;
    for (int64_t i = 0; i < size; ++i) partial[i] = widen(load<uint16_t>(first, i));
    for (int j = 1; j < count; ++j) {
      const char* source = sources[j] + at;
      for (int64_t i = 0; i < size; ++i) partial[i] = apply<op>(partial[i], widen(load<uint16_t>(source, i)));
    }
    for (int64_t i = 0; i < size; ++i) store(out + at, i, narrow(partial[i]));
  }
}

Reducer find_bfloat16_reducer(int64_t op) {
  Reducer found = op == kWiden ? widen_all : op == kNarrow ? narrow_all : nullptr;
  visit_operator<float>(op, [&](auto which) { found = reduce_bfloat16<decltype(which)::op>; });
  return found;
}

}  // namespace

Reducer find_reducer(Reduction reduction) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  if (reduction.dtype == kBfloat16) return find_bfloat16_reducer(reduction.op);
  Reducer found = nullptr;
  visit_reduction(reduction,
                  [&](auto which) { found = reduce<decltype(which)::op, typename decltype(which)::Element>; });
  return found;
}

}  // namespace shmem
