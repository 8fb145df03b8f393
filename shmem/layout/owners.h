// The rank that owns a cell or a position, for the host and for kernels. _owners.py fills in the structs.
//
// Each axis is cut into parts, and a part of every axis is a bin. On a grid, the bin's number is the rank.
// Needs the macro UNROLLED, which stands before each loop whose length a kernel knows.
#pragma once

#include "shmem/layout/cells.h"

// Division of a number below 2^30, as a product and a shift. Larger ones use `value`.
struct Divisor {
  long long value, factor, shift;
};

struct Axis {
  long long length, is_periodic, parts;
  const long long* by_cell;  // the part of each cell. Null on a grid, and along a long axis
  const long long* edges;    // where each part begins. Null on a grid, which has the members below instead
  long long origin, step;    // cell i is cell origin + i * step of an evenly cut axis
  long long rest;            // the first `rest` parts of that axis are one longer than the others
  Divisor longer, shorter;
};

// All null on a grid.
struct Bins {
  const long long* ranks;   // those that reach into each bin, bin after bin
  const long long* first;   // each bin's place in `ranks`. Null if every bin has one rank
  const long long* bounds;  // the start and the stop of each axis of each rank's block
};

// The cell of an integer index or a float position that lies inside the axis, or else -1.
// If the length rounds down as a float, the last cells get -1 too, and `cell_anywhere` finds them.
template <class Index, class Value>
__device__ inline Index cell_inside(Value value, Index length) {
  if constexpr (Value(0.5) == 0) {
    typedef unsigned long long Unsigned;  // a negative index becomes a huge one
    return Unsigned(value) < Unsigned(length) ? Index(value) : -1;
  } else {
    return value >= 0 && value < Value(length) ? Index(value) : -1;
  }
}

// The cell of any position, or -1.
template <class Index, class Real>
__device__ inline Index cell_anywhere(Real x, Index length, bool is_periodic) {
  const Real whole = whole_part(x);
  if (is_periodic) return wrapped(whole, length);
  return whole >= 0 && is_index<Index>(whole) && Index(whole) < length ? Index(whole) : -1;
}

template <class Index>
__device__ inline Index quotient(Index number, const Divisor& divisor) {
  if constexpr (sizeof(Index) == 4)
    return Index(static_cast<unsigned long long>(unsigned(number)) * unsigned(divisor.factor) >> int(divisor.shift));
  else
    return number / divisor.value;
}

template <class Index>
__device__ inline int even_part(Index cell, const Axis& axis) {
  const Index index = Index(axis.origin) + cell * Index(axis.step);
  if (!axis.rest) return int(quotient(index, axis.shorter));
  // Neither quotient is too large where the other is right, so no branch has to be guessed.
  const Index early = quotient(index, axis.longer);
  const Index late = quotient(index > Index(axis.rest) ? index - Index(axis.rest) : 0, axis.shorter);
  return int(early > late ? early : late);
}

// Fills `found` with the rank of each of `count` rows, or -1. `read(row, axis)` gives their values.
//
// `cells` is room for `ndim` axes. Index is int if no axis is longer than 2^30, and else long long. Each step goes over
// all rows, so that they share its branches and their loads overlap.
template <class Index, int kRows, class Read>
__device__ inline void owners_of(int (&found)[kRows], int count, Read read, int ndim, const Axis* axes,
                                 const Bins& bins, Index (*cells)[kRows]) {
  Index signs[kRows];  // negative for a row that has no owner. It goes on with cell 0
  UNROLLED for (int u = 0; u < count; ++u) found[u] = 0, signs[u] = 0;
  UNROLLED for (int a = 0; a < ndim; ++a) {
    const Axis axis = axes[a];
    const Index length = Index(axis.length);
    Index *cell = cells[a], any_sign = 0;
    UNROLLED for (int u = 0; u < count; ++u) any_sign |= cell[u] = cell_inside(read(u, a), length);
    if (any_sign < 0) {
      UNROLLED for (int u = 0; u < count; ++u) {
        if constexpr (decltype(read(u, a))(0.5) != 0) {
          if (cell[u] < 0) cell[u] = cell_anywhere(read(u, a), length, axis.is_periodic);
        }
        signs[u] |= cell[u];
        cell[u] = cell[u] < 0 ? 0 : cell[u];
      }
    }

    const int parts = int(axis.parts);
    if (parts == 1) continue;
    if (!axis.edges) {
      UNROLLED for (int u = 0; u < count; ++u) found[u] = found[u] * parts + even_part(cell[u], axis);
    } else if (axis.by_cell) {
      UNROLLED for (int u = 0; u < count; ++u) found[u] = found[u] * parts + int(axis.by_cell[cell[u]]);
    } else {
      int part[kRows] = {};
      for (int left = parts; left > 1; left -= left / 2) {
        UNROLLED for (int u = 0; u < count; ++u) part[u] += left / 2 & -int(axis.edges[part[u] + left / 2] <= cell[u]);
      }
      UNROLLED for (int u = 0; u < count; ++u) found[u] = found[u] * parts + part[u];
    }
  }

  if (bins.first) {
    int place[kRows];
    UNROLLED for (int u = 0; u < count; ++u) place[u] = int(bins.first[found[u]]);
    UNROLLED for (int u = 0; u < count; ++u) found[u] = int(bins.ranks[place[u]]);
    UNROLLED for (int u = 0; u < count; ++u) {
      for (;; found[u] = int(bins.ranks[++place[u]])) {  // the blocks cover the array, so this ends
        const long long* bounds = bins.bounds + 2ll * ndim * found[u];
        bool holds = true;
        UNROLLED for (int a = 0; a < ndim; ++a) {
          holds &= (cells[a][u] >= bounds[2 * a]) & (cells[a][u] < bounds[2 * a + 1]);
        }
        if (holds) break;
      }
    }
  } else if (bins.ranks) {
    UNROLLED for (int u = 0; u < count; ++u) found[u] = int(bins.ranks[found[u]]);
  }
  UNROLLED for (int u = 0; u < count; ++u) found[u] = signs[u] < 0 ? -1 : found[u];
}
