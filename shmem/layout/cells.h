// From positions to cells, for the host and for kernels. A host compiler must define __device__ as nothing.
#pragma once

// Rounded down.
template <class Real>
__device__ inline Real whole_part(Real x) {
  if constexpr (sizeof(Real) == 4)
    return floorf(x);
  else
    return floor(x);
}

// Whether a whole number, which may be NaN, converts to Index with room to spare.
template <class Index, class Real>
__device__ inline bool is_index(Real whole) {
  constexpr Real most = Index(1) << (8 * sizeof(Index) - 2);
  return whole > -most && whole < most;
}

// The image in [0, length) of a whole number, exact at any distance. It is -1 for NaN and infinity.
template <class Index, class Real>
__device__ inline Index wrapped(Real whole, Index length) {
  Index cell;
  if (is_index<Index>(whole)) {
    cell = Index(whole);
    if (cell >= 0 && cell < length) return cell;
    cell %= length;
  } else {
    if (!(whole - whole == 0)) return -1;
    cell = Index(fmod(double(whole), double(length)));
  }
  return cell < 0 ? cell + length : cell;
}
