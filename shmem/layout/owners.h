// The rank that owns a cell or a position, for the host and for kernels. _owners.py fills in the structs.
//
// Each axis is cut into parts, and a part of every axis is a bin. On a grid, the bin's number is the rank.
// Needs the macro UNROLLED, which stands before each loop over the axes.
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

// The cell of an integer index or a float position, or -1.
template <class Index, class Value>
__device__ inline Index cell_of(Value value, const Axis& axis) {
  const Index length = Index(axis.length);
  if constexpr (Value(0.5) == 0) {
    typedef unsigned long long Unsigned;  // a negative index becomes a huge one
    return Unsigned(value) < Unsigned(axis.length) ? Index(value) : -1;
  } else {
    if (value >= 0 && value < Value(length)) return Index(value);
    const Value whole = whole_part(value);
    if (axis.is_periodic) return wrapped(whole, length);
    // The comparison above may have rounded the length down.
    return whole >= 0 && is_index<Index>(whole) && Index(whole) < length ? Index(whole) : -1;
  }
}

template <class Index>
__device__ inline Index quotient(Index number, const Divisor& divisor) {
  if constexpr (sizeof(Index) == 4)
    return Index(static_cast<unsigned long long>(unsigned(number)) * unsigned(divisor.factor) >> int(divisor.shift));
  else
    return number / divisor.value;
}

template <class Index>
__device__ inline int part_of(Index cell, const Axis& axis) {
  if (axis.edges) {
    if (axis.by_cell) return int(axis.by_cell[cell]);
    int part = 0;
    for (int count = int(axis.parts); count > 1; count -= count / 2)  // with a mask, since a branch would be a toss-up
      part += count / 2 & -int(Index(axis.edges[part + count / 2]) <= cell);
    return part;
  }
  const Index index = Index(axis.origin) + cell * Index(axis.step);
  if (!axis.rest) return int(quotient(index, axis.shorter));
  // Neither quotient is too large where the other is right, so no branch has to be guessed.
  const Index early = quotient(index, axis.longer);
  const Index late = quotient(index > Index(axis.rest) ? index - Index(axis.rest) : 0, axis.shorter);
  return int(early > late ? early : late);
}

// The rank for the `ndim` values that `read` gives, or -1. `cells` has room for as many.
// Index is int if no axis is longer than 2^30, and else long long.
template <class Index, class Read>
__device__ inline int owner_of(Read read, int ndim, const Axis* axes, const Bins& bins, Index* cells) {
  int bin = 0;
  UNROLLED for (int a = 0; a < ndim; ++a) {
    const Index cell = cells[a] = cell_of<Index>(read(a), axes[a]);
    if (cell < 0) return -1;
    if (int(axes[a].parts) > 1) bin = bin * int(axes[a].parts) + part_of(cell, axes[a]);
  }
  if (!bins.ranks) return bin;
  if (!bins.first) return int(bins.ranks[bin]);
  for (const long long* rank = bins.ranks + bins.first[bin];; ++rank) {  // the blocks cover the array, so this ends
    const long long* bounds = bins.bounds + *rank * 2 * ndim;
    bool holds = true;
    UNROLLED for (int a = 0; a < ndim; ++a) holds &= (cells[a] >= bounds[2 * a]) & (cells[a] < bounds[2 * a + 1]);
    if (holds) return int(*rank);
  }
}
