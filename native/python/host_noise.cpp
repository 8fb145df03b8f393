// Fills a block with standard normal noise, on the host.

#include <math.h>

#include <algorithm>

#include "python/binding.h"
#include "python/host_module.h"

#define __device__
#include "shmem/layout/noise.h"

namespace nb = nanobind;

namespace shmem {
namespace {

constexpr int kStrip = 128;  // pairs. The loops that call no function then run in vectors

template <class Real>
void fill_run(Real* out, const Noise& noise, int64_t field, int64_t start) {
  const int64_t end = (start + noise.run + 1) / 2;
  Words words[kStrip];
  double uniforms[kStrip];
  Pair directions[kStrip];
  for (int64_t first = start / 2; first < end; first += kStrip) {
    const int count = std::min<int64_t>(kStrip, end - first);
    for (int i = 0; i < count; ++i) words[i] = philox(noise.seed, first + i, field);
    for (int i = 0; i < count; ++i) uniforms[i] = uniform_of(words[i]), directions[i] = direction_of(words[i]);
    for (int i = 0; i < count; ++i)
      store_pair(out, noise.run, 2 * (first + i) - start, radius_of(uniforms[i], noise.variance), directions[i]);
  }
}

template <class Real>
void fill(uintptr_t address, const Noise& noise) {
  Real* out = reinterpret_cast<Real*>(address);
  for (int64_t field = 0; field < noise.fields; ++field)
    for (int64_t run = 0; run < noise.runs; ++run, out += noise.run) fill_run(out, noise, field, start_of(noise, run));
}

void fill_normal(uintptr_t out, int itemsize, uintptr_t noise) {
  (itemsize == 4 ? fill<float> : fill<double>)(out, *reinterpret_cast<const Noise*>(noise));
}

}  // namespace

void bind_noise(nb::module_& m) { m.def("fill_normal", fill_normal, nb::call_guard<nb::gil_scoped_release>()); }

}  // namespace shmem
