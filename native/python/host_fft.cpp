// The binding of the host's FFT step. Its records arrive as the tuples of shmem/fft/_local/host/phases.py.

#include "fft/transform.h"
#include "python/binding.h"
#include "python/host_module.h"
#include "python/records.h"

namespace shmem {
namespace {

template <class T>
T* data(nb::handle tuple, int index) {
  return reinterpret_cast<T*>(item<uintptr_t>(tuple, index));
}

fft::TileStep tile_step(nb::handle t) {
  return {fft::TileStep::Kind(item<int>(t, 0)),
          item<int64_t>(t, 1),
          data<int32_t>(t, 2),
          data<void>(t, 3),
          item<int64_t>(t, 4),
          item<int64_t>(t, 5),
          item<int64_t>(t, 6)};
}

fft::Piece piece(nb::handle t) {
  const auto peer = t[1].is_none() ? std::nullopt : std::optional(base(t[1]));
  return {base(t[0]), peer, item<int64_t>(t, 2), item<int64_t>(t, 3), item<std::vector<int64_t>>(t, 4)};
}

fft::Side side(nb::handle t) {
  return {each(t[0], piece),   {item<bool>(t, 1), item<bool>(t, 2)},
          data<int32_t>(t, 3), data<int32_t>(t, 4),
          item<size_t>(t, 5),  item<bool>(t, 6),
          item<bool>(t, 7),    item<bool>(t, 8),
          item<bool>(t, 9)};
}

std::shared_ptr<Step> transform(int vector_bytes, bool is_single, nb::handle phases, size_t shared, uintptr_t tiles,
                                uintptr_t staging) {
  const auto phase = [&](nb::handle t) {
    return fft::Phase(fft::find_kernels(vector_bytes, is_single), side(t[0]), side(t[1]), each(t[2], tile_step),
                      item<std::vector<int64_t>>(t, 3), item<int64_t>(t, 4), item<int64_t>(t, 5), item<double>(t, 6),
                      reinterpret_cast<char*>(tiles), reinterpret_cast<char*>(staging));
  };
  return std::make_shared<fft::Transform>(each(phases, phase), shared);
}

}  // namespace

void bind_fft(nb::module_& m) {
  m.def("vector_sizes", fft::vector_sizes);
  nb::borrow<nb::module_>(m.attr("steps")).def("transform", transform);
}

}  // namespace shmem
