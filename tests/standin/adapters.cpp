// The interfaces that shmem._gpu implements in C++, open to Python, so that the stand-in can serve the real executor.

#include "host/host_reduce.h"
#include "python/binding.h"
#include "python/entry.h"

using namespace shmem;

namespace {

// Calls a method of a Python object, from a thread that may have given up the GIL.
struct Forwarding {
  explicit Forwarding(nb::object target) : target(std::move(target)) {}

  template <class... Arguments>
  bool call(const char* name, Arguments... arguments) const {
    nb::gil_scoped_acquire locked;
    return target.attr(name)(arguments...).is(Py_True);
  }

  nb::object target;
};

struct PythonMarker : Marker, Forwarding {
  using Forwarding::Forwarding;
  void record(uintptr_t stream) override { call("record", stream); }
  void block(uintptr_t stream) const override { call("block", stream); }
  bool done() const override { return call("done"); }
};

struct PythonDevice : Device, Forwarding {
  using Forwarding::Forwarding;

  void copy(const std::vector<Move>& moves, bool engines, uintptr_t stream) override {
    const auto region = [](const Region& r) {
      return std::tuple(uintptr_t(r.base), r.shape ? *r.shape : Shape{}, r.start);
    };
    std::vector<std::tuple<decltype(region({})), decltype(region({})), int64_t>> list;
    for (const Move& move : moves) list.emplace_back(region(move.to), region(move.from), move.bytes);
    nb::gil_scoped_acquire locked;
    call(engines ? "transfer" : "copy", nb::cast(std::move(list), nb::rv_policy::move), stream);
  }
  void fold(Reduction reduction, char* out, const std::vector<const char*>& sources, int64_t bytes,
            uintptr_t stream) override {
    std::vector<uintptr_t> addresses;
    for (const char* source : sources) addresses.push_back(uintptr_t(source));
    call("fold", reduction.dtype, reduction.op, uintptr_t(out), addresses, bytes, stream);
  }
  void launch(const Kernel& kernel, std::vector<void*>& arguments, uintptr_t stream) override {
    std::vector<uintptr_t> addresses;
    for (void* argument : arguments) addresses.push_back(uintptr_t(argument));
    call("launch", kernel.function, kernel.grid, kernel.block, kernel.shared_bytes, addresses, stream);
  }
  std::unique_ptr<Marker> new_marker() override {
    nb::gil_scoped_acquire locked;
    return std::make_unique<PythonMarker>(target.attr("new_marker")());
  }
  bool is_idle(uintptr_t stream) override { return call("is_idle", stream); }
  void hold(uintptr_t stream, const Held& objects) override { call("hold", stream, objects); }
  void precede(uintptr_t stream) override { call("precede", stream); }
  bool reap() override { return call("reap"); }
};

// A subclass in Python has `launch` and `succeeded`.
struct PythonChannel : QueuedChannel {
  // A launch takes its arguments by value.
  void start(const Exchange& exchange, uintptr_t stream, bool captured) override {
    const Envelope& envelope = exchange.call.envelope;
    nb::find(this).attr("launch")(Exchange(exchange), envelope.op, envelope.flags, stream, captured);
  }
  bool has_succeeded() const override {
    nb::gil_scoped_acquire locked;
    return nb::cast<bool>(nb::find(this).attr("succeeded")());
  }
};

// `address_of(array)` and `find_stream(stream)` return None to decline.
struct PythonIntake : Intake {
  PythonIntake(nb::object encode_dtype, nb::object address_of, nb::object find_stream)
      : Intake(std::move(encode_dtype)), address_of_(std::move(address_of)), find_stream_(std::move(find_stream)) {}

  bool read_array(nb::handle array, bool, Operand& operand, Key& key) override {
    const nb::object address = address_of_(array);
    if (address.is_none()) return false;
    const nb::object shape = array.attr("shape"), strides = array.attr("strides");
    const auto axis = [&](int d) { return std::pair(nb::cast<int64_t>(shape[d]), nb::cast<int64_t>(strides[d])); };
    return describe(array.attr("dtype"), reinterpret_cast<void*>(nb::cast<uintptr_t>(address)), nb::len(shape), axis,
                    operand, key);
  }

  bool read_stream(nb::handle given, OwnedStream& stream) override {
    stream.owner = find_stream_(given);
    if (stream.owner.is_none()) return false;
    stream.ptr = nb::cast<uintptr_t>(stream.owner.attr("ptr"));
    return true;
  }

  nb::object address_of_, find_stream_;
};

}  // namespace

NB_MODULE(adapters, m) {
  nb::module_::import_("shmem._host");
  nb::class_<PythonDevice, Device>(m, "Device").def(nb::init<nb::object>());
  nb::class_<PythonChannel, QueuedChannel>(m, "Channel").def(nb::init<>()).def("start", &PythonChannel::start);
  nb::class_<PythonIntake, Intake>(m, "Intake").def(nb::init<nb::object, nb::object, nb::object>());
  m.def("geometry", [](const Roster& roster) { return roster.geometry; });
  m.def("fold", [](uint64_t dtype, int op, uintptr_t out, const std::vector<uintptr_t>& sources, int64_t bytes) {
    std::vector<const char*> operands;
    for (uintptr_t source : sources) operands.push_back(reinterpret_cast<const char*>(source));
    find_reducer({dtype, op})(reinterpret_cast<char*>(out), operands.data(), operands.size(), bytes);
  });
}
