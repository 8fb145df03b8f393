// shmem._host: bindings of the executor and its steps. Plain records arrive as tuples.

#include "engine/direct_steps.h"
#include "engine/local_steps.h"
#include "engine/mpi_steps.h"
#include "python/binding.h"
#include "python/host_module.h"
#include "python/records.h"

namespace shmem {
namespace {

// These take a `Span`, as `base` does.
Span span(nb::handle span) { return {base(span), item<const Shape&>(span, 1), item<int64_t>(span, 2)}; }
Position first_byte(nb::handle span) {
  return {item<int>(span, 0), item<const Shape&>(span, 1).origin + item<int64_t>(span, 2) + item<int64_t>(span, 3)};
}

Copy::Item copy_item(nb::handle t) { return {span(t[0]), span(t[1]), item<int64_t>(t, 2)}; }
Rider rider(nb::handle t) { return {item<int>(t, 0), first_byte(t[1]), item<int>(t, 2)}; }
Piece piece(nb::handle t) { return {item<Shape>(t, 0), item<int64_t>(t, 1), item<int64_t>(t, 2), item<int64_t>(t, 3)}; }
Reduction reduction(nb::handle t) { return {item<uint64_t>(t, 0), item<int64_t>(t, 1)}; }
Place place(nb::handle t) { return {(char*)item<uintptr_t>(t, 0), (char*)item<uintptr_t>(t, 1)}; }
Signature signature(nb::handle t) {
  return {item<uint64_t>(t, 0), item<uint64_t>(t, 1), item<int64_t>(t, 2), item<int64_t>(t, 3)};
}
Messages::Message message(nb::handle t) {
  return {item<int>(t, 0), item<int>(t, 1), item<bool>(t, 2), item<int64_t>(t, 3)};
}

template <class Kind, class... Arguments>
std::shared_ptr<Step> step(Arguments... arguments) {
  return std::make_shared<Kind>(std::move(arguments)...);
}

void bind_steps(nb::module_ m) {
  using Object = nb::handle;
  nb::class_<Step>(m, "Step");
  m.def("copy", [](Object items, int agent) { return step<Copy>(each(items, copy_item), Agent(agent)); });
  m.def("fold", [](Object how, Object out, Object sources, int64_t bytes, bool on_host) {
    return step<Fold>(reduction(how), first_byte(out), each(sources, first_byte), bytes, on_host);
  });
  m.def("add_boxes", [](Object sum, Object items) { return step<AddBoxes>(reduction(sum), each(items, copy_item)); });
  m.def("launch", [](uintptr_t function, std::array<unsigned, 3> grid, std::array<unsigned, 3> block, unsigned shared,
                     bool early, std::vector<int64_t> words, std::vector<size_t> starts, Object patches) {
    const auto patch = [](Object t) { return Launch::Patch(item<size_t>(t, 0), first_byte(t[1])); };
    return step<Launch>(Kernel{function, grid, block, shared, early}, words, starts, each(patches, patch));
  });
  m.def("await_stream", step<AwaitStream, bool>);
  m.def("switch_stream", step<SwitchStream, std::optional<uintptr_t>>, nb::arg().none());
  m.def("callback", step<Callback>);
  m.def("begin", step<Begin, std::shared_ptr<Step>>);
  m.def("finish", step<Finish, size_t>);
  m.def("together", step<Together, std::vector<std::shared_ptr<Step>>>);

  m.def(
      "host_exchange",
      [](std::shared_ptr<HostChannel> channel, std::shared_ptr<StreamMover> mover, const Exchange& exchange, Object dst,
         Object src, bool awaits_stream) {
        return step<HostExchange>(channel, mover, exchange, base(dst), base(src), awaits_stream);
      },
      nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
  m.def("push", [](std::shared_ptr<HostChannel> channel, const Exchange& exchange, Object dst, Object src) {
    return step<Push>(channel, exchange, base(dst), base(src));
  });
  m.def("kernel_exchange", [](std::shared_ptr<QueuedChannel> channel, const Exchange& exchange, Object dst,
                              Object src) { return step<KernelExchange>(channel, exchange, base(dst), base(src)); });

  m.def(
      "vote", [](Object riders, std::optional<uint64_t> balance) { return step<Vote>(each(riders, rider), balance); },
      nb::arg(), nb::arg().none());
  m.def("greet", [](Object riders, Object dst, Object arrivals) {
    const auto arrival = [](Object t) { return Greet::Arrival(item<int>(t, 0), each(t[1], piece)); };
    return step<Greet>(each(riders, rider), base(dst), each(arrivals, arrival));
  });
  m.def("messages", [](const Communicator& comm, Object given, Object dst, Object src, uintptr_t buffer,
                       int64_t slot_bytes, bool staged) {
    std::vector<Messages::Batch> batches;
    std::vector<Messages::Window> windows;
    for (Object batch : given) {
      for (Object window : nb::object(batch.attr("windows")))
        windows.push_back({each(window[0], message), each(window[1], message), batches.size()});
      batches.push_back({each(batch.attr("packs"), piece), each(batch.attr("unpacks"), piece)});
    }
    return step<Messages>(comm, std::move(batches), std::move(windows), base(dst), base(src), (char*)buffer, slot_bytes,
                          staged);
  });
}

void bind_verdicts(nb::module_& m) {
  nb::class_<Communicator>(m, "Communicator").def(nb::init<std::array<uintptr_t, 4>, uintptr_t, uintptr_t>());

  nb::class_<Verdicts>(m, "Verdicts")
      .def(nb::init<const Communicator&, std::vector<Verdicts::Round>, int>())
      .def("inbox", [](const Verdicts& verdicts, int n) { return uintptr_t(verdicts.inbox(n)); })
      .def("tally",
           [](const Verdicts& verdicts) {
             const Tally& t = verdicts.tally();
             return std::tuple(t.flags, int32_t(t.culprit), t.culprit_op, bool(t.culprit_starved));
           })
      .def("withdraw", [](Verdicts& verdicts, uint16_t flags, int32_t culprit, uint8_t op,
                          bool starved) { verdicts.withdraw({0, 0, flags, op, starved, uint32_t(culprit)}); })
      .def("greetings",
           [](const Verdicts& verdicts) {
             std::vector<std::tuple<uint64_t, uint64_t, int64_t, int64_t, uint64_t>> heard;
             for (const auto& [s, flags] : verdicts.greetings())
               heard.emplace_back(s.op, s.dtype, s.count, s.argument, flags);
             return heard;
           })
      .def("say_goodbye",
           [](Verdicts& verdicts, uint64_t op, uint64_t flags) { verdicts.say_goodbye({{op, 0, 0, 0}, flags}); })
      .def("set_neighbours", &Verdicts::set_neighbours)
      .def("Test", &Verdicts::is_settled)
      .def_prop_ro("envelope_tag", &Verdicts::envelope_tag)
      .def_rw("tag", &Verdicts::tag)
      .def_rw("count", &Verdicts::count)
      .def_rw("mid_call", &Verdicts::mid_call)
      .def_rw("revoked", &Verdicts::revoked);
}

}  // namespace

void bind_engine(nb::module_& m) {
  const auto any = [] { return nb::arg().none(); };
  bind_verdicts(m);
  bind_steps(m.def_submodule("steps"));

  nb::class_<QueuedChannel>(m, "QueuedChannel");
  nb::class_<Device>(m, "Device")
      .def(
          "hold",
          [](Device& device, uintptr_t stream, nb::object owner, nb::object first, nb::object second) {
            device.hold(stream, {owner, first, second, nb::none()});
          },
          nb::arg(), any(), any(), any() = nb::none())
      .def("precede", &Device::precede)
      .def("reap", &Device::reap);
  nb::class_<StreamMover, Mover>(m, "StreamMover").def(nb::init<std::shared_ptr<Device>>());

  nb::class_<Program>(m, "Program")
      .def("__init__",
           [](Program* program, std::vector<std::shared_ptr<Step>> steps, nb::handle places, nb::handle given) {
             new (program) Program{std::move(steps), each(places, place), signature(given)};
           });

  nb::class_<Executor>(m, "Executor")
      .def(nb::init<std::shared_ptr<Device>, std::shared_ptr<Verdicts>, std::optional<Communicator>, uintptr_t,
                    uintptr_t, bool>(),
           any(), any(), any(), nb::arg(), nb::arg(), nb::arg())
      .def("start",
           [](Executor& executor, std::shared_ptr<Program> program, nb::handle places, nb::handle given, uint16_t flags,
              nb::object stream, bool captured, nb::object held) {
             program->places = each(places, place);
             program->signature = signature(given);
             executor.start(program, flags, nb::cast<uintptr_t>(stream.attr("ptr")), captured,
                            {stream, held, nb::none(), nb::none()});
           })
      .def("advance", [](Executor& executor, bool patient) { return int(executor.advance(patient)); })
      .def("go_to", &Executor::go_to)
      .def("replace", &Executor::replace)
      .def("stop", &Executor::stop)
      .def("hold", &Executor::hold)
      .def("missing", &Executor::missing)
      .def("addresses", &Executor::addresses)
      .def("Test", &Executor::is_settled)
      .def_prop_ro("position", &Executor::position)
      .def_prop_ro("progress", &Executor::progress)
      .def_prop_ro("running", &Executor::is_running);
}

}  // namespace shmem
