// bfloat16, which is the upper half of a float. Shared by host and device code.
#pragma once

#include "common/shape.h"

namespace shmem {

SHMEM_ANYWHERE float widen(uint16_t bfloat16) {
  const uint32_t bits = uint32_t(bfloat16) << 16;
  float value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

// To the nearest, and from a tie to the even one. A NaN is cut off instead, since a carry could make it a number.
SHMEM_ANYWHERE uint16_t narrow(float value) {
  constexpr uint32_t kQuiet = 1 << 22;
  uint32_t bits;
  __builtin_memcpy(&bits, &value, sizeof bits);
  return uint16_t((value != value ? bits | kQuiet : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

}  // namespace shmem
