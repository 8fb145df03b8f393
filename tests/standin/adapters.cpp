// shmem._host.adapters: the interfaces that the GPU module implements in C++, open to Python.
// The tests' stand-in for that module needs them to run the real channel and call cache without a GPU.

#include "python/binding.h"
#include "python/call_cache.h"
#include "python/host_module.h"

namespace shmem {
namespace {

// `start(moves, stream)` returns a function that tells whether the copies are done.
struct PythonMover : Mover {
  explicit PythonMover(nb::object start) : start_(std::move(start)) {}

  void start(const std::vector<Move>& moves) override {
    nb::gil_scoped_acquire locked;
    const auto region = [](const Region& r) {
      return nb::make_tuple(uintptr_t(r.base), r.shape ? Shape(*r.shape) : Shape{}, r.start);
    };
    nb::list list;
    for (const Move& move : moves) list.append(nb::make_tuple(region(move.to), region(move.from), move.bytes));
    done_ = start_(list, stream);
  }

  bool done() override {
    nb::gil_scoped_acquire locked;
    return !done_.is_valid() || nb::cast<bool>(done_());
  }

  uintptr_t stream = 0;
  nb::object start_, done_;
};

// `address_of(array)` and `find_stream(stream)` return None to decline.
struct PythonIntake : Intake {
  PythonIntake(nb::object encode_dtype, nb::object address_of, nb::object find_stream)
      : dtypes_(std::move(encode_dtype)), address_of_(std::move(address_of)), find_stream_(std::move(find_stream)) {}

  bool read_array(nb::handle array, bool, Flat& flat, Key& key) override {
    const nb::object address = address_of_(array);
    if (address.is_none()) return false;
    key.add(nb::cast<int64_t>(array.attr("ndim")));
    for (nb::handle extent : array.attr("shape")) key.add(nb::cast<int64_t>(extent));
    return dtypes_.read(array.attr("dtype"), nb::cast<int64_t>(array.attr("size")),
                        reinterpret_cast<void*>(nb::cast<uintptr_t>(address)), flat);
  }

  bool read_stream(nb::handle given, OwnedStream& stream) override {
    stream.owner = find_stream_(given);
    if (stream.owner.is_none()) return false;
    stream.ptr = nb::cast<uintptr_t>(stream.owner.attr("ptr"));
    return true;
  }

  Dtypes dtypes_;
  nb::object address_of_, find_stream_;
};

// `start` takes the arguments of `_gpu.Channel.start`.
struct PythonLauncher : Launcher {
  explicit PythonLauncher(nb::object start) : start_(std::move(start)) {}

  Status launch(const Exchange& exchange, const OwnedStream& stream, nb::handle dst, nb::handle src,
                nb::handle tables) override {
    start_(Exchange(exchange), stream.ptr, false, stream.owner, dst, src, tables);
    return kDone;
  }

  nb::object start_;
};

}  // namespace

void bind_adapters(nb::module_& host) {
  nb::module_ m = host.def_submodule("adapters");
  nb::class_<PythonMover, Mover>(m, "Mover").def(nb::init<nb::object>()).def_rw("stream", &PythonMover::stream);
  nb::class_<PythonIntake, Intake>(m, "Intake").def(nb::init<nb::object, nb::object, nb::object>());
  nb::class_<PythonLauncher, Launcher>(m, "Launcher").def(nb::init<nb::object>());
  m.def("geometry", [](const Roster& roster) { return roster.geometry; });
  // A launch takes its arguments by value: a copy, with its operation and flags.
  m.def("snapshot", [](const Exchange& e) { return std::tuple(e, e.call.envelope.op, e.call.envelope.flags); });
}

}  // namespace shmem
