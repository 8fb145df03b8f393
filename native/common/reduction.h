// The reductions, and the dtypes that native code folds. Shared by host and device code.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "common/shape.h"

namespace shmem {

enum Operator : int32_t { kSum, kProduct, kMin, kMax, kAnd, kOr, kXor };  // as in shmem._protocol.signature

// In place of an operator, for a fold of one source: from bfloat16 to float, and back. As in shmem._engine.program.
// The source and the result lie apart, and the bytes that are counted are those of the bfloat16.
enum Conversion : int32_t { kWiden = -1, kNarrow = -2 };

struct Reduction {
  uint64_t dtype;  // its short name, as in a signature; 0: no reduction
  int64_t op;
};

template <class T>
struct Complex {
  T re, im;

  SHMEM_ANYWHERE Complex operator+(Complex b) const { return {re + b.re, im + b.im}; }
  SHMEM_ANYWHERE Complex operator*(Complex b) const { return {re * b.re - im * b.im, re * b.im + im * b.re}; }
};

template <Operator op, class T>
SHMEM_ANYWHERE T apply(T a, T b) {
  if constexpr (std::is_integral_v<T> && op == kSum) {
    return T(uint64_t(a) + uint64_t(b));  // wraps, where signed overflow would be undefined
  } else if constexpr (std::is_integral_v<T> && op == kProduct) {
    return T(uint64_t(a) * uint64_t(b));
  } else if constexpr (op == kSum) {
    return a + b;
  } else if constexpr (op == kProduct) {
    return a * b;
  } else if constexpr (op == kMin) {
    return ((a < b) | (a != a)) ? a : b;  // a NaN on either side wins
  } else if constexpr (op == kMax) {
    return ((a > b) | (a != a)) ? a : b;
  } else {
    return op == kAnd ? a & b : op == kOr ? a | b : a ^ b;
  }
}

template <Operator Op, class T>
struct Case {
  using Element = T;
  static constexpr Operator op = Op;
};

template <class T, class Visit>
SHMEM_ANYWHERE void visit_operator(int64_t op, Visit visit) {
  if (op == kSum) return visit(Case<kSum, T>());
  if (op == kProduct) return visit(Case<kProduct, T>());
  if constexpr (std::is_arithmetic_v<T>) {
    if (op == kMin) return visit(Case<kMin, T>());
    if (op == kMax) return visit(Case<kMax, T>());
  }
  if constexpr (std::is_integral_v<T>) {
    if (op == kAnd) return visit(Case<kAnd, T>());
    if (op == kOr) return visit(Case<kOr, T>());
    if (op == kXor) return visit(Case<kXor, T>());
  }
}

template <char... text>
constexpr uint64_t kDtype = [] {
  uint64_t code = 0, shift = 0;
  for (char letter : {text...}) code |= uint64_t(letter) << 8 * shift++;
  return code;
}();

// It is folded as float, and rounded once at the end. So it has loops of its own, and no `Case`.
constexpr uint64_t kBfloat16 = kDtype<'b', 'f', '1', '6'>;

// Calls `visit` with the `Case` of this reduction, if there is one.
template <class Visit>
SHMEM_ANYWHERE void visit_reduction(Reduction r, Visit visit) {
  switch (r.dtype) {
    case kDtype<'|', 'i', '1'>: return visit_operator<int8_t>(r.op, visit);
    case kDtype<'<', 'i', '2'>: return visit_operator<int16_t>(r.op, visit);
    case kDtype<'<', 'i', '4'>: return visit_operator<int32_t>(r.op, visit);
    case kDtype<'<', 'i', '8'>: return visit_operator<int64_t>(r.op, visit);
    case kDtype<'|', 'u', '1'>: return visit_operator<uint8_t>(r.op, visit);
    case kDtype<'<', 'u', '2'>: return visit_operator<uint16_t>(r.op, visit);
    case kDtype<'<', 'u', '4'>: return visit_operator<uint32_t>(r.op, visit);
    case kDtype<'<', 'u', '8'>: return visit_operator<uint64_t>(r.op, visit);
    case kDtype<'<', 'f', '4'>: return visit_operator<float>(r.op, visit);
    case kDtype<'<', 'f', '8'>: return visit_operator<double>(r.op, visit);
    case kDtype<'<', 'c', '8'>: return visit_operator<Complex<float>>(r.op, visit);
    case kDtype<'<', 'c', '1', '6'>: return visit_operator<Complex<double>>(r.op, visit);
  }
}

}  // namespace shmem
