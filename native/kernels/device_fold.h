// Folds arrays inside a kernel, 16 bytes at a time.
#pragma once

#include "common/bfloat16.h"
#include "common/reduction.h"
#include "gpu/names.h"

namespace shmem {

struct Sixteen {
  uint64_t low, high;
};

// Missing bytes are zeros.
__device__ inline Sixteen read_sixteen(const char* from, int bytes) {
  if (bytes == 16 && uintptr_t(from) % 16 == 0) {
    const ulonglong2 word = *reinterpret_cast<const ulonglong2*>(from);
    return {word.x, word.y};
  }
  Sixteen word{};
#pragma unroll
  for (int i = 0; i < 16; ++i)
    if (i < bytes) (i < 8 ? word.low : word.high) |= uint64_t(uint8_t(from[i])) << 8 * (i % 8);
  return word;
}

__device__ inline void write_sixteen(char* to, Sixteen word, int bytes) {
  if (bytes == 16 && uintptr_t(to) % 16 == 0) {
    *reinterpret_cast<ulonglong2*>(to) = make_ulonglong2(word.low, word.high);
    return;
  }
#pragma unroll
  for (int i = 0; i < 16; ++i)
    if (i < bytes) to[i] = char((i < 8 ? word.low : word.high) >> 8 * (i % 8));
}

struct Combine {
  Sixteen &left, &right;

  template <class Which>
  __host__ __device__ void operator()(Which) const {
    using Element = typename Which::Element;
    constexpr int kCount = 16 / sizeof(Element);
    Element a[kCount], b[kCount];
    __builtin_memcpy(a, &left, 16);
    __builtin_memcpy(b, &right, 16);
    for (int i = 0; i < kCount; ++i) a[i] = apply<Which::op>(a[i], b[i]);
    __builtin_memcpy(&left, a, 16);
  }
};

// Eight bfloat16 as floats.
struct Widened {
  Sixteen first, second;
};

__device__ inline Widened widen_eight(Sixteen word) {
  uint16_t given[8];
  float values[8];
  __builtin_memcpy(given, &word, sizeof given);
  for (int i = 0; i < 8; ++i) values[i] = widen(given[i]);
  Widened result;
  __builtin_memcpy(&result, values, sizeof values);
  return result;
}

__device__ inline Sixteen narrow_eight(Widened words) {
  float values[8];
  uint16_t rounded[8];
  __builtin_memcpy(values, &words, sizeof values);
  for (int i = 0; i < 8; ++i) rounded[i] = narrow(values[i]);
  Sixteen result;
  __builtin_memcpy(&result, rounded, sizeof rounded);
  return result;
}

template <class Operand>
__device__ inline void fold_bfloat16(int64_t op, char* out, int count, int64_t bytes, int64_t thread, int64_t threads,
                                     Operand operand) {
  for (int64_t at = 16 * thread; at < bytes; at += 16 * threads) {
    const int length = smaller(16, bytes - at);
    Sixteen first = read_sixteen(operand(0) + at, length), next = read_sixteen(operand(1) + at, length);
    Widened total = widen_eight(first);
    for (int j = 1; j < count; ++j) {
      Widened current = widen_eight(next);
      if (j + 1 < count) next = read_sixteen(operand(j + 1) + at, length);
      visit_operator<float>(op, Combine{total.first, current.first});
      visit_operator<float>(op, Combine{total.second, current.second});
    }
    write_sixteen(out + at, narrow_eight(total), length);
  }
}

// Folds `operand(0)` to `operand(count - 1)` in that order, so that every rank gets the same bits.
// `out` may be one of them. This is thread number `thread` of `threads`.
template <class Operand>
__device__ inline void device_fold(Reduction reduction, char* out, int count, int64_t bytes, int64_t thread,
                                   int64_t threads, Operand operand) {
  if (reduction.dtype == kBfloat16) return fold_bfloat16(reduction.op, out, count, bytes, thread, threads, operand);
  for (int64_t at = 16 * thread; at < bytes; at += 16 * threads) {
    const int length = smaller(16, bytes - at);
    Sixteen total = read_sixteen(operand(0) + at, length), next = read_sixteen(operand(1) + at, length);
    for (int j = 1; j < count; ++j) {
      Sixteen current = next;
      if (j + 1 < count) next = read_sixteen(operand(j + 1) + at, length);  // in flight during the arithmetic
      visit_reduction(reduction, Combine{total, current});
    }
    write_sixteen(out + at, total, length);
  }
}

}  // namespace shmem
