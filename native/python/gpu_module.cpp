// shmem._gpu: bindings. shmem/_gpu.pyi documents them.

#include "gpu/kernel_channel.h"
#include "python/binding.h"
#include "python/gpu_intake.h"

using namespace shmem;

namespace {

using Unlocked = nb::call_guard<nb::gil_scoped_release>;

void bind_runtime(nb::module_& m) {
  m.attr("BACKEND") = SHMEM_BACKEND;
  m.def("device_count", device_count);
  m.def("runtime_version", runtime_version);
  m.def("properties", device_properties);
  m.def("memory_info", memory_info);
  m.def("synchronize", synchronize_device, Unlocked());
  m.def("is_idle", is_idle);
  m.def("is_capturing", is_capturing);
  m.def("capture_number", capture_number);
  m.def("set_device", [](int device) { CHECK(hipSetDevice(device)); });
  m.def("load_kernels", [](int device) {
    OnDevice on(device);
    load_memory_kernels();
    load_signal_kernels();
    return load_exchange_kernels();
  });

  nb::class_<GraphLife>(m, "GraphLife").def(nb::init<int, uintptr_t>()).def("ended", &GraphLife::ended);

  nb::class_<Stream>(m, "Stream")
      .def(nb::init<int, int, bool>())
      .def_prop_ro("ptr", &Stream::ptr)
      .def_prop_ro("priority", &Stream::priority);

  nb::class_<Event>(m, "Event")
      .def(nb::init<int, bool, bool>())
      .def("record", &Event::record)
      .def("block", &Event::block)
      .def("done", &Event::done)
      .def("seconds_until", &Event::seconds_until);

  nb::class_<Gpu, Device>(m, "Device").def(nb::init<int>());
}

void bind_memory(nb::module_& m) {
  nb::class_<Memory>(m, "Memory", nb::is_weak_referenceable())
      .def_static(
          "allocate",
          [](int device, int origin, int64_t bytes) { return new Memory(device, Memory::Origin(origin), bytes); },
          Unlocked())
      .def_static(
          "open",
          [](int device, nb::bytes handle) { return new Memory(device, std::string(handle.c_str(), handle.size())); })
      .def_static(
          "register", [](int device, uintptr_t host, int64_t bytes) { return new Memory(device, host, bytes); },
          Unlocked())
      .def_prop_ro("address", &Memory::address)
      .def("export",
           [](const Memory& memory) {
             const std::string handle = memory.export_handle();
             return nb::bytes(handle.data(), handle.size());
           })
      .def("release", &Memory::release, Unlocked());

  m.def("locate", locate);
  m.def("advise_coarse_grain", advise_coarse_grain);
  m.def("transfer", [](int device, const nb::list& list, uintptr_t stream) {
    const std::vector<Move> moves = moves_from(list);
    nb::gil_scoped_release unlocked;
    transfer(device, moves, stream);
  });
  m.def("fill", [](int device, nb::handle to, int byte, int64_t bytes, uintptr_t stream) {
    fill(device, region_from(to), byte, bytes, stream);
  });
  m.def("copy", [](int device, const nb::list& moves, uintptr_t stream) { copy(device, moves_from(moves), stream); });
  m.def("atomic", [](int device, uintptr_t word, int width, int op, uint64_t value, uint64_t expected, uintptr_t result,
                     int repeat, uintptr_t stream) {
    launch_atomic(device, word, width, Atomic(op), value, expected, result, repeat, stream);
  });
}

void bind_channels(nb::module_& m) {
  m.attr("MAX_KERNEL_RANKS") = kMaxKernelRanks;
  m.attr("STATE_BYTES") = kStateBytes;

  nb::class_<KernelChannel, QueuedChannel>(m, "Channel")
      .def(nb::init<int, Roster, const std::vector<uintptr_t>&, uintptr_t, int, int, bool, double>())
      .def("start", &KernelChannel::start)
      .def("set_neighbours", &KernelChannel::set_neighbours)
      .def("wait_until", &KernelChannel::wait_until)
      .def("has_run", &KernelChannel::has_run)
      .def("abort", &KernelChannel::abort)
      .def("answer", &KernelChannel::answer)
      .def("revoke", &KernelChannel::revoke)
      .def("restore", &KernelChannel::restore)
      .def_rw("tag", &KernelChannel::tag)
      .def_prop_ro("alarm", &KernelChannel::alarm)
      .def_prop_ro("exchanges", &KernelChannel::exchanges)
      .def("has_failed", &KernelChannel::has_failed)
      .def("faults", &KernelChannel::faults)
      .def("take_faults", &KernelChannel::take_faults)
      .def("waiting", &KernelChannel::waiting)
      .def("stall", &KernelChannel::stall);

  nb::class_<CupyIntake, Intake>(m, "Intake")
      .def(nb::init<int, nb::object, nb::object, nb::object, nb::object, nb::object>());
}

}  // namespace

NB_MODULE(_gpu, m) {
  nb::module_::import_("shmem._host");  // binds the types that both modules use
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const DeviceError& error) {
      const char* name = error.out_of_memory ? "OutOfMemoryError" : "DeviceError";
      PyErr_SetString(nb::module_::import_("shmem.errors").attr(name).ptr(), error.what());
    }
  });
  bind_runtime(m);
  bind_memory(m);
  bind_channels(m);
}
