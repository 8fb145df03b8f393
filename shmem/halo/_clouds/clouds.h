// The cloud of a particle: the points of a padded block that its B-spline covers. For the host and for kernels.
#pragma once

#include "shmem/layout/cells.h"

typedef long long Word;

// These two are packed by sweeps.py. Strides count real numbers.
struct CloudAxis {
  Word origin;  // the cell of a particle whose cloud begins at the first ghost
  Word places;  // the number of points at which a cloud may begin. Never 0
  Word period;  // 0 between walls
  Word stride;
  Word derivative;  // how often a derived cloud is differentiated by the position
  float low, high;  // between these, a cloud fits where it is
};

// One pass over the particles. The values are a deposit's weights, or the results of an interpolation.
struct Sweep {
  Word rows, components, field_component, values_component;
  Word x_row, x_axis, values_row, values_axis;
  CloudAxis axes[3];
};

// The first point of a cloud in its lowest image that begins within the ghosts, or -1 if that does not fit.
template <class Index, class Position>
__device__ inline Index first_point(const CloudAxis& axis, Position whole, bool rounds_up) {
  const Index origin = Index(axis.origin) - rounds_up, period = Index(axis.period);
  Index first = -1;
  if (period) {
    const Index cell = wrapped(whole, period);
    if (cell < 0) return -1;
    first = (cell - origin) % period;
    if (first < 0) first += period;
  } else if (is_index<Index>(whole)) {
    first = Index(whole) - origin;
  }
  return first >= 0 && first < Index(axis.places) ? first : -1;
}

// The weight of a cloud's k-th point along one axis. `t` is from 0 to 1 for an even order, and else from -1/2 to 1/2.
template <int kOrder, class Real>
__device__ inline Real spline(int k, Real t) {
  if constexpr (kOrder == 1) {
    return 1;
  } else if constexpr (kOrder == 2) {
    return k ? t : 1 - t;
  } else if constexpr (kOrder == 3) {
    const Real side = Real(0.5) + (k ? t : -t);
    return k == 1 ? Real(0.75) - t * t : side * side / 2;
  } else {
    const Real s = k % 2 ? t : 1 - t;
    return k == 0 || k == 3 ? s * s * s * Real(1. / 6) : Real(2. / 3) - s * s * (1 - s / 2);
  }
}

// Its derivative by the particle's position.
template <int kOrder, class Real>
__device__ inline Real spline_slope(int k, Real t) {
  if constexpr (kOrder == 1) {
    return 0;
  } else if constexpr (kOrder == 2) {
    return k ? 1 : -1;
  } else if constexpr (kOrder == 3) {
    return k == 1 ? -2 * t : t + Real(k ? 0.5 : -0.5);
  } else {
    const Real s = k % 2 ? t : 1 - t, slope = k == 0 || k == 3 ? s * s / 2 : s * (Real(1.5) * s - 2);
    return k % 2 ? slope : -slope;
  }
}

// Its n-th derivative, wherever that is finite.
template <int kOrder, class Real>
__device__ inline Real spline_derivative(int n, int k, Real t) {
  if (n >= kOrder) return 0;
  if (n < 2) return n ? spline_slope<kOrder>(k, t) : spline<kOrder>(k, t);
  if (kOrder == 3) return k == 1 ? -2 : 1;
  const bool is_outer = k == 0 || k == 3;
  const Real s = k % 2 ? t : 1 - t;
  return n == 2 ? (is_outer ? s : 3 * s - 2) : Real((k % 2 ? 1 : -1) * (is_outer ? 1 : 3));
}

template <class Position, int kDims>
struct Point {
  Position x[kDims];

  __device__ Point(const Sweep& sweep, const Position* __restrict__ positions, Word row) {
#pragma unroll
    for (int axis = 0; axis < kDims; ++axis) x[axis] = positions[row * sweep.x_row + axis * sweep.x_axis];
  }

  // Whether its cloud is known to fit where it is. That holds for nearly all particles, and for no NaN.
  __device__ bool is_near(const Sweep& sweep) const {
    bool near = true;
#pragma unroll
    for (int axis = 0; axis < kDims; ++axis)
      near &= (x[axis] >= sweep.axes[axis].low) & (x[axis] < sweep.axes[axis].high);
    return near;
  }
};

// `kLanes` threads may share the work on one cloud. They take turns along its last axis.
// With `kDerived`, it is differentiated as the sweep's axes say.
template <class Real, class Index, int kDims, int kOrder>
struct Cloud {
  static constexpr bool kIsSmall = kDims < 3 || kOrder < 3;  // the points of a larger one would exhaust the registers

  Index first;  // the offset of its first point
  Real distances[kDims];

  // False if no image of the cloud fits the block and its ghosts. Its points are within the array even then.
  template <class Position>
  __device__ bool place(const Sweep& sweep, const Point<Position, kDims>& point) {
    Position whole[kDims];
    bool rounds_up[kDims];
#pragma unroll
    for (int axis = 0; axis < kDims; ++axis) {
      const Position x = point.x[axis];
      whole[axis] = whole_part(x);
      rounds_up[axis] = kOrder % 2 && x >= whole[axis] + Position(0.5) && x != whole[axis];
      typedef decltype(Real() + Position()) Wider;  // just below 0, the difference has more digits than x
      distances[axis] = Real(Wider(x) - whole[axis] - rounds_up[axis]);
    }
    first = 0;
    if (point.is_near(sweep)) {
#pragma unroll
      for (int axis = 0; axis < kDims; ++axis) {
        const CloudAxis& along = sweep.axes[axis];
        first += (Index(whole[axis]) + rounds_up[axis] - Index(along.origin)) * Index(along.stride);
      }
      return true;
    }
#pragma unroll
    for (int axis = 0; axis < kDims; ++axis) {
      const Index index = first_point<Index>(sweep.axes[axis], whole[axis], rounds_up[axis]);
      if (index < 0) return false;
      first += index * Index(sweep.axes[axis].stride);
    }
    return true;
  }

  // The weight of the k-th point along an axis, differentiated `kFurther` times more.
  template <bool kDerived, int kFurther, int kAxis>
  __device__ Real factor(const Sweep& sweep, int k) const {
    if (kDerived) return spline_derivative<kOrder>(int(sweep.axes[kAxis].derivative) + kFurther, k, distances[kAxis]);
    return kFurther ? spline_slope<kOrder>(k, distances[kAxis]) : spline<kOrder>(k, distances[kAxis]);
  }

  // Calls add(offset, share of the weight) for each point. `at` is the offset of the first.
  template <int kLanes, bool kDerived, int kAxis = 0, class Add>
  __device__ void spread(const Sweep& sweep, int lane, Index at, Real weight, Add& add) const {
    if constexpr (kAxis == kDims) {
      add(at, weight);
    } else {
      constexpr int kStep = kAxis == kDims - 1 ? kLanes : 1;
      [[maybe_unused]] constexpr int kUnrolled = kAxis || kIsSmall ? kOrder : 1;
#pragma unroll kUnrolled
      for (int base = 0; base < kOrder; base += kStep) {
        const int k = kStep > 1 ? base + lane : base;
        if (kOrder % kStep && k >= kOrder) break;
        const Real share = weight * factor<kDerived, 0, kAxis>(sweep, k);
        spread<kLanes, kDerived, kAxis + 1>(sweep, lane, at + k * Index(sweep.axes[kAxis].stride), share, add);
      }
    }
  }

  // The field's value and its derivatives, or a lane's part of those sums. What the caller ignores costs nothing.
  struct Sample {
    Real value, slopes[kDims];
  };

  // `point` is the first.
  template <int kLanes, bool kDerived, int kAxis = 0>
  __device__ Sample sample(const Sweep& sweep, int lane, const Real* __restrict__ point) const {
    Sample sum{};
    if constexpr (kAxis == kDims) {
      sum.value = *point;
    } else {
      constexpr int kStep = kAxis == kDims - 1 ? kLanes : 1;
      [[maybe_unused]] constexpr int kUnrolled = kAxis || kIsSmall ? kOrder : 1;
#pragma unroll kUnrolled
      for (int base = 0; base < kOrder; base += kStep) {
        const int k = kStep > 1 ? base + lane : base;
        if (kOrder % kStep && k >= kOrder) break;
        const Sample part =
            sample<kLanes, kDerived, kAxis + 1>(sweep, lane, point + k * Index(sweep.axes[kAxis].stride));
        const Real weight = factor<kDerived, 0, kAxis>(sweep, k);
        sum.value += weight * part.value;
        sum.slopes[kAxis] += factor<kDerived, 1, kAxis>(sweep, k) * part.value;
#pragma unroll
        for (int axis = kAxis + 1; axis < kDims; ++axis) sum.slopes[axis] += weight * part.slopes[axis];
      }
    }
    return sum;
  }
};
