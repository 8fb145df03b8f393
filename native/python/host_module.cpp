// shmem._host: bindings. shmem/_host.pyi documents them.

#include <sched.h>

#include <system_error>

#include "python/binding.h"
#include "engine/mpi.h"
#include "host/host_copy.h"
#include "host/host_channel.h"
#include "host/host_reduce.h"
#include "python/host_module.h"
#include "host/shared_memory.h"

using namespace shmem;
namespace nb = nanobind;
using namespace nb::literals;

namespace {

// Drops axes of length 1, and merges those that step through memory as one.
void make_shape(Shape* shape, const std::vector<int64_t>& extents, const std::vector<int64_t>& strides,
                int64_t itemsize, int64_t origin) {
  *shape = {origin, itemsize, 0, 0, {}, {}};
  if (itemsize == 0 || std::count(extents.begin(), extents.end(), 0)) return;
  for (size_t d = extents.size(); d-- > 0;) {
    const int64_t n = shape->ndim, extent = extents[d], stride = strides.at(d);
    if (extent == 1) continue;
    if (n == 0 && stride == shape->run) {
      shape->run *= extent;
    } else if (n > 0 && stride == shape->stride[n - 1] * shape->extent[n - 1]) {
      shape->extent[n - 1] *= extent;
    } else if (n == kMaxDims) {
      throw std::invalid_argument("an array may have at most " + std::to_string(kMaxDims) +
                                  " strided dimensions that cannot be merged. Pass a contiguous copy.");
    } else {
      shape->extent[n] = extent;
      shape->stride[n] = stride;
      shape->grain |= stride;
      ++shape->ndim;
    }
  }
  shape->grain |= shape->run;
}

template <auto kMove>
void move_rows(uintptr_t to, uintptr_t from, int64_t pitch, int64_t width, int64_t count, uintptr_t list,
               int64_t listed) {
  nb::gil_scoped_release unlocked;
  kMove(reinterpret_cast<char*>(to), reinterpret_cast<const char*>(from),
        {pitch, width, count, reinterpret_cast<const int64_t*>(list), listed});
}

// `numbers` has the first four members of each `Traffic`.
void make_exchange(Exchange* exchange, int place, const std::vector<int64_t>& numbers, uint16_t flags, bool counted,
                   const Shape& dst_shape, const Shape& src_shape, uintptr_t boxes, int box_count,
                   std::pair<uint64_t, int64_t> reduction) {
  const Call call{
      {},        nullptr, nullptr, reinterpret_cast<const Box*>(boxes), {reduction.first, reduction.second}, src_shape,
      dst_shape, nullptr, 0};
  new (exchange) Exchange{call, {}, flags, counted, box_count};
  for (size_t j = 0; j < numbers.size() / 4; ++j) {
    const int64_t* row = &numbers[4 * j];
    exchange->traffic.push_back({row[0], row[1], row[2], row[3], 0});
    if (counted) exchange->call.envelope.balance += weight(place, j, row[1]) - weight(j, place, row[3]);
  }
}

void bind_descriptions(nb::module_& m) {
  nb::class_<Shape>(m, "Shape")
      .def("__init__", make_shape)
      .def_ro("origin", &Shape::origin)
      .def_prop_ro("contiguous", [](const Shape& shape) { return shape.ndim == 0; })
      .def("tobytes", [](const Shape& shape) { return nb::bytes(&shape, sizeof shape); });

  nb::class_<Exchange>(m, "Exchange")
      .def("__init__", make_exchange)
      .def_rw("flat_blocks", &Exchange::flat_blocks)
      .def("set_tiles",
           [](Exchange& exchange, uintptr_t tiles, int64_t count) {
             exchange.call.tiles = reinterpret_cast<const Tile*>(tiles);
             exchange.call.tile_count = count;
           })
      .def("bind", [](Exchange& exchange, std::tuple<uint16_t, uint64_t, int64_t, int64_t> signature, uint16_t flags,
                      uintptr_t dst, uintptr_t src) {
        const auto [op, dtype, count, argument] = signature;
        exchange.sign(op, dtype, count, argument, flags);
        exchange.bind(reinterpret_cast<char*>(dst), reinterpret_cast<char*>(src));
      });
  m.def("weight", weight);

  nb::class_<Heard>(m, "Heard")
      .def_prop_ro("signature",
                   [](const Heard& heard) {
                     const Envelope& e = heard.envelope;
                     return std::tuple(e.op, e.dtype, e.count, e.argument);
                   })
      .def_prop_ro("flags", [](const Heard& heard) { return heard.envelope.flags; })
      .def_prop_ro("sent", [](const Heard& heard) { return heard.envelope.sent; })
      .def_ro("expected", &Heard::expected);

  nb::class_<Geometry>(m, "Geometry")
      .def("__init__", [](Geometry* self, int rank, int size, int64_t inline_bytes,
                          int64_t chunk_bytes) { *self = {rank, size, inline_bytes, chunk_bytes, inline_bytes}; })
      .def_prop_ro("mailbox_bytes", &Geometry::mailbox_bytes)
      .def_prop_ro("scratch_bytes", &Geometry::scratch_bytes);

  nb::class_<Placement>(m, "Placement").def(nb::init<uintptr_t, std::vector<uintptr_t>, std::vector<uintptr_t>>());

  nb::class_<Atlas>(m, "Atlas")
      .def(nb::init<>())
      .def("add",
           [](Atlas& atlas, uintptr_t start, int64_t bytes, int64_t common_bytes, int64_t team, bool direct_atomics,
              std::shared_ptr<Placement> placement) {
             atlas.add({start, bytes, common_bytes, team, direct_atomics, std::move(placement)});
           })
      .def("set_carved", &Atlas::set_carved)
      .def("remove", &Atlas::remove)
      .def("find", [](const Atlas& atlas, uintptr_t address, int64_t bytes) {
        const Atlas::Entry* entry = atlas.find(address, bytes);
        return entry ? entry->start : 0;
      });

  nb::class_<Roster>(m, "Roster").def(nb::init<Geometry, std::vector<int>, std::vector<int>, std::shared_ptr<Atlas>>());
}

void bind_channel(nb::module_& m) {
  nb::class_<Mover>(m, "Mover");

  nb::class_<HostChannel>(m, "Channel")
      .def(nb::init<Roster, const std::vector<uintptr_t>&, const std::vector<uintptr_t>&, std::shared_ptr<Mover>,
                    int64_t, uint32_t>(),
           "roster"_a, "mailboxes"_a, "scratches"_a, "mover"_a.none(), "streaming_bytes"_a, "sequence"_a = 0)
      .def("start", &HostChannel::start)
      .def("advance",
           [](HostChannel& channel) -> int {
             Status status = kWaiting;
             for (bool moved = true; moved && status == kWaiting;) status = channel.step(moved);
             return status == kWaiting ? channel.look_for_revocation() : status;
           })
      .def("revoke", &HostChannel::revoke)
      .def("restore", &HostChannel::restore)
      .def_prop_ro("revoked", &HostChannel::revoked)
      .def_rw("tag", &HostChannel::tag)
      .def("missing", &HostChannel::missing)
      .def("set_neighbours", &HostChannel::set_neighbours)
      .def("heard", &HostChannel::heard);
}

void bind_memory(nb::module_& m) {
  nb::class_<SharedMemory>(m, "SharedMemory", nb::is_weak_referenceable())
      .def(nb::init<int, int64_t>())
      .def_prop_ro("address", &SharedMemory::address);
  m.def("advise_huge_pages", advise_huge_pages);
  m.def("copy", [](const nb::list& list) {
    const std::vector<Move> moves = moves_from(list);
    nb::gil_scoped_release unlocked;
    for (const Move& move : moves) host_copy(move, false);
  });
  m.def("take_rows", move_rows<take_rows>);
  m.def("put_rows", move_rows<put_rows>);
  m.def("sched_yield", sched_yield, nb::call_guard<nb::gil_scoped_release>());
  m.def("fence", [] { __atomic_thread_fence(__ATOMIC_SEQ_CST); });
  m.def("can_reduce", [](uint64_t dtype, int op) { return find_reducer({dtype, op}) != nullptr; });
}

}  // namespace

NB_MODULE(_host, m) {
  nb::set_leak_warnings(false);  // memory that a peer may still touch is kept until exit on purpose
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
    } catch (const MpiError& error) {
      const nb::object type = nb::module_::import_("mpi4py.MPI").attr("Exception");
      PyErr_SetObject(type.ptr(), type(error.code).ptr());
    }
  });
  bind_descriptions(m);
  bind_channel(m);
  bind_memory(m);
  bind_clouds(m);
  bind_engine(m);
  bind_entry(m);
  bind_fft(m);
  bind_method(m);
  bind_one_sided(m);
  bind_noise(m);
  bind_owners(m);
  bind_strips(m);
  bind_process_exit(m);
}
