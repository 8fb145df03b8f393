// Deposits and interpolates the clouds of particles, on the host.

#include <math.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "python/binding.h"
#include "python/host_module.h"

#define __device__
#include "shmem/halo/_clouds/clouds.h"

namespace nb = nanobind;

namespace shmem {
namespace {

enum class Work { kCheck, kDeposit, kInterpolate, kGradient };

struct Job {
  Work work;
  Sweep sweep;
  size_t position_bytes;
  bool is_derived;
  uintptr_t field, x, values;
};

// A float that holds many particles would round away much of each further one, and at 2^24 all of it. What comes to
// such points is summed here first. They are few, so they seldom take each other's slots.
class CrowdedPoints {
 public:
  static constexpr float kParticles = 128;

  ~CrowdedPoints() {
    for (const Slot& slot : slots_) slot.flush();
  }

  __attribute__((noinline)) void add(float* point, float share) {
    if (slots_.empty()) slots_.resize(1 << kBits);
    Slot& slot = slots_[uint64_t(point) * 0x9E3779B97F4A7C15 >> (64 - kBits)];
    if (slot.point != point) {
      slot.flush();
      slot = {point, 0};
    }
    slot.sum += share;
  }

 private:
  struct Slot {
    float* point;
    double sum;

    void flush() const {
      if (point) *point = float(*point + sum);
    }
  };

  static constexpr int kBits = 14;
  std::vector<Slot> slots_;
};

// Clouds are placed a tile at a time, so that the points of those ahead can be fetched.
constexpr int kTile = 1024, kAhead = 16;

template <class Real, int kDims, int kOrder>
struct Tile {
  Cloud<Real, Word, kDims, kOrder> clouds[kTile];
  int count;

  // Returns the number that fit, up to the first that does not.
  template <class Position>
  __attribute__((flatten)) int place(const Sweep sweep, uintptr_t x, Word first, bool only_checks) {
    for (int i = 0; i < count; ++i) {
      const Point<Position, kDims> point(sweep, reinterpret_cast<const Position*>(x), first + i);
      if (!(only_checks && point.is_near(sweep)) && !clouds[i].place(sweep, point)) return i;
    }
    return count;
  }

  // The lines of a later cloud.
  void fetch_ahead(const Sweep& sweep, const Real* field, int i) const {
    const Real* const first = field + clouds[std::min(i + kAhead, count - 1)].first;
    for (int j = 0; j < (kDims > 1 ? kOrder : 1); ++j)
      for (int k = 0; k < (kDims > 2 ? kOrder : 1); ++k)
        __builtin_prefetch(first + j * sweep.axes[0].stride + k * sweep.axes[1].stride);
  }

  template <bool kDerived>
  __attribute__((flatten)) void deposit(const Sweep sweep, Real* field, const Real* weights,
                                        CrowdedPoints& crowded) const {
    for (int i = 0; i < count; ++i) {
      fetch_ahead(sweep, field, i);
      const auto cloud = clouds[i];
      const Real weight = weights[i * sweep.values_row];
      const auto add = [&](Word at, Real share) {
        if constexpr (sizeof(Real) == 4) {
          if (fabsf(field[at]) > CrowdedPoints::kParticles * fabsf(weight)) return crowded.add(field + at, share);
        }
        field[at] += share;
      };
      cloud.template spread<1, kDerived>(sweep, 0, cloud.first, weight, add);
    }
  }

  template <bool kDerived, bool kGradient>
  __attribute__((flatten)) void interpolate(const Sweep sweep, const Real* field, Real* values) const {
    for (int i = 0; i < count; ++i) {
      fetch_ahead(sweep, field, i);
      const auto sample = clouds[i].template sample<1, kDerived>(sweep, 0, field + clouds[i].first);
      for (int axis = 0; axis < (kGradient ? kDims : 1); ++axis)
        values[i * sweep.values_row + axis * sweep.values_axis] = kGradient ? sample.slopes[axis] : sample.value;
    }
  }

  template <bool kDerived>
  void sweep(const Job& job, Real* field, Real* values, CrowdedPoints& crowded) const {
    if (job.work == Work::kDeposit) deposit<kDerived>(job.sweep, field, values, crowded);
    if (job.work == Work::kInterpolate) interpolate<kDerived, false>(job.sweep, field, values);
    if (job.work == Work::kGradient) interpolate<kDerived, true>(job.sweep, field, values);
  }
};

template <class Real, int kDims, int kOrder>
Word run(const Job& job) {
  const Sweep& sweep = job.sweep;
  const bool checks = job.work == Work::kCheck;
  Tile<Real, kDims, kOrder> tile;
  CrowdedPoints crowded;
  for (Word first = 0; first < sweep.rows; first += kTile) {
    tile.count = std::min<Word>(kTile, sweep.rows - first);
    const int placed = job.position_bytes == 4 ? tile.template place<float>(sweep, job.x, first, checks)
                                               : tile.template place<double>(sweep, job.x, first, checks);
    if (placed < tile.count) return first + placed;
    for (Word k = 0; k < sweep.components && !checks; ++k) {
      Real* const field = reinterpret_cast<Real*>(job.field) + k * sweep.field_component;
      Real* const values = reinterpret_cast<Real*>(job.values) + first * sweep.values_row + k * sweep.values_component;
      if (job.is_derived)
        tile.template sweep<true>(job, field, values, crowded);
      else
        tile.template sweep<false>(job, field, values, crowded);
    }
  }
  return -1;
}

template <class Real, int kDims>
constexpr std::array kByOrder = {run<Real, kDims, 1>, run<Real, kDims, 2>, run<Real, kDims, 3>, run<Real, kDims, 4>};

template <class Real>
constexpr std::array kByDims = {kByOrder<Real, 1>, kByOrder<Real, 2>, kByOrder<Real, 3>};

Work work_named(const std::string& name) {
  if (name == "check") return Work::kCheck;
  if (name == "deposit") return Work::kDeposit;
  if (name == "interpolate") return Work::kInterpolate;
  if (name == "gradient") return Work::kGradient;
  throw std::invalid_argument("no sweep is called " + name);
}

// Stops at the first row whose cloud does not fit, and returns that, or else -1.
Word sweep_clouds(const std::string& work, std::array<size_t, 6> kind, nb::bytes sweep, uintptr_t field, uintptr_t x,
                  uintptr_t values) {
  const auto [real_bytes, position_bytes, index_bytes, ndim, order, derived] = kind;
  Job job{work_named(work), {}, position_bytes, derived != 0, field, x, values};
  if (sweep.size() != sizeof job.sweep) throw std::invalid_argument("that is no sweep");
  std::memcpy(&job.sweep, sweep.c_str(), sizeof job.sweep);
  const auto function = (real_bytes == 4 ? kByDims<float> : kByDims<double>).at(ndim - 1).at(order - 1);
  nb::gil_scoped_release unlocked;
  return function(job);
}

}  // namespace

void bind_clouds(nb::module_& m) { m.def("sweep_clouds", sweep_clouds); }

}  // namespace shmem
