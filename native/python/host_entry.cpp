#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/arrayobject.h>

#include "python/binding.h"
#include "python/entry.h"
#include "python/host_module.h"

namespace shmem {
namespace {

// A longer argument is a mistake, which Python refuses without a copy.
constexpr size_t kLongestKey = 1 << 24;

bool is_numpy_integer(PyObject* value) {
  return PyArray_IsScalar(value, Integer) && !PyArray_IsScalar(value, Timedelta) && PyArray_CheckAnyScalarExact(value);
}

// Takes None, integers, strings, and sequences of those. Exact types only, since 1.0 is no root.
bool read_argument(PyObject* value, Key& key, int depth = 0) {
  if (key.view().size() > kLongestKey) return false;
  if (value == Py_None) return true;
  if (PyLong_CheckExact(value) || is_numpy_integer(value)) {
    int overflow;
    key.add('i');
    key.add(intptr_t(Py_TYPE(value)));
    key.add(PyLong_AsLongLongAndOverflow(value, &overflow));
    return !overflow;
  }
  if (PyUnicode_CheckExact(value) && PyUnicode_IS_ASCII(value) && size_t(PyUnicode_GET_LENGTH(value)) <= kLongestKey) {
    key.add('s');
    key.add(PyUnicode_GET_LENGTH(value));
    key.append(PyUnicode_DATA(value), PyUnicode_GET_LENGTH(value));
    return true;
  }
  if (PyArray_CheckExact(value)) {
    auto* array = reinterpret_cast<PyArrayObject*>(value);
    if (PyArray_NDIM(array) != 1 || !PyArray_ISINTEGER(array) || PyArray_ISBYTESWAPPED(array)) return false;
    if (size_t(PyArray_DIM(array, 0) * PyArray_ITEMSIZE(array)) > kLongestKey) return false;
    key.add('a');
    key.add(PyArray_TYPE(array));
    key.add(PyArray_DIM(array, 0));
    const npy_intp run = PyArray_IS_C_CONTIGUOUS(array) ? PyArray_DIM(array, 0) : 1;
    for (npy_intp i = 0; i < PyArray_DIM(array, 0); i += run)
      key.append(PyArray_GETPTR1(array, i), run * PyArray_ITEMSIZE(array));
    return true;
  }
  if (depth == 2 || !(PyTuple_CheckExact(value) || PyList_CheckExact(value))) return false;
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i) {
    key.add(',');
    if (!read_argument(PySequence_Fast_GET_ITEM(value, i), key, depth + 1)) return false;
  }
  key.add(')');
  return true;
}

class NumpyIntake : public Intake {
 public:
  NumpyIntake(nb::object encode_dtype, nb::object find_stream, nb::object labelled_type)
      : Intake(std::move(encode_dtype)),
        find_stream_(std::move(find_stream)),
        labelled_type_(std::move(labelled_type)) {}

  bool read_array(nb::handle handle, bool written, Operand& operand, Key& key) override {
    if (!PyArray_CheckExact(handle.ptr()) && !handle.type().is(labelled_type_)) return false;
    auto* array = reinterpret_cast<PyArrayObject*>(handle.ptr());
    key.add(written && !PyArray_ISWRITEABLE(array));  // Python refuses that, except where it stays unwritten
    const auto axis = [&](int d) { return std::pair(PyArray_DIM(array, d), PyArray_STRIDE(array, d)); };
    return describe(reinterpret_cast<PyObject*>(PyArray_DESCR(array)), PyArray_DATA(array), PyArray_NDIM(array), axis,
                    operand, key);
  }

  bool read_stream(nb::handle given, OwnedStream& stream) override {
    stream.owner = nb::none();  // all streams of the host are alike
    return given.is_none() || !find_stream_(given).is_none();
  }

 private:
  nb::object find_stream_, labelled_type_;
};

}  // namespace

Entry::Entry(nb::object engine, nb::list requests, std::shared_ptr<Intake> intake, std::shared_ptr<ProgramCache> cache,
             std::shared_ptr<Executor> executor, std::shared_ptr<Atlas> atlas, std::shared_ptr<Alarm> alarm,
             nb::object counts)
    : engine_(std::move(engine)),
      requests_(std::move(requests)),
      intake_(std::move(intake)),
      cache_(std::move(cache)),
      executor_(std::move(executor)),
      atlas_(std::move(atlas)),
      alarm_(std::move(alarm)),
      counts_array_(std::move(counts)),
      counts_(static_cast<int64_t*>(PyArray_DATA(reinterpret_cast<PyArrayObject*>(counts_array_.ptr())))) {}

template <class Body>
nb::object Entry::guarded(int op, bool outer, nb::handle dst, nb::handle src, Body body) {
  const unsigned long thread = PyThread_get_thread_ident();
  if (in_call_ || (depth_ && thread != thread_)) {
    open = false;
    clashed_ = true;
    return engine_.attr("clashed")(op);
  }
  struct Inside {
    Entry& entry;
    ~Inside() {
      --entry.depth_;
      entry.in_call_ = entry.clashed_ = false;
    }
  } inside{*this};
  caller = thread_ = thread;
  ++depth_;
  in_call_ = !outer;
  counts_[0] += !outer;
  counts_[op] += !outer;
  try {
    nb::object value = body();
    // The other ranks may have let their threads in in another order, so the data is not to be trusted.
    return clashed_ ? engine_.attr("clashed")(op) : value;
  } catch (nb::python_error& error) {
    const bool was_open = std::exchange(open, false);  // stays so, should the handler be interrupted too
    open = nb::cast<bool>(engine_.attr("escaped")(op, error.value(), outer, dst, src)) && was_open;
    throw;
  }
}

nb::object Entry::guard(int kind, nb::handle function, bool outer) {
  return guarded(kind, outer, nb::none(), nb::none(), [&] { return function(); });
}

inline bool Entry::describe_array(int64_t owner, nb::handle array, bool written, Operand& operand, Key& key) {
  key.add(array.is_none());
  if (!array.is_none() && !intake_->read_array(array, written, operand, key)) return false;
  if (owner < ProgramCache::kFirstObject) return true;
  // A plan's steps need aligned arrays, and it refuses a part of an in-place pair.
  const Atlas::Entry* allocation = atlas_->find(uintptr_t(operand.data), 1);
  const int64_t carving = allocation ? allocation->carving : 0;
  key.add(carving);
  key.add(carving ? uintptr_t(operand.data) - allocation->start : uintptr_t(operand.data) % 16);
  return true;
}

// Addresses enter the key only as the distances of arrays that interleave, which decide whether those overlap.
bool Entry::describe_tuple(int64_t owner, nb::handle arrays, Arguments& arguments) {
  Key& key = arguments.key;
  const Py_ssize_t count = PyTuple_GET_SIZE(arrays.ptr());
  key.add(-1 - count);  // an array's part of a key never begins with a negative number
  arguments.further.resize(larger(count - 1, 0));
  const auto operand = [&](Py_ssize_t i) -> Operand& { return i ? arguments.further[i - 1] : arguments.dst; };
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (!describe_array(owner, PyTuple_GET_ITEM(arrays.ptr(), i), true, operand(i), key)) return false;
    for (Py_ssize_t j = 0; j < i; ++j) {
      if (!operand(i).may_overlap(operand(j))) continue;
      key.add(-1 - j);
      key.add(operand(i).data - operand(j).data);
    }
  }
  return true;
}

bool Entry::describe(int op, int64_t owner, nb::handle dst, nb::handle src, nb::handle argument, Arguments& arguments) {
  Key& key = arguments.key;
  Operand &to = arguments.dst, &from = arguments.src;
  key.add(op);
  const bool has_dst =
      PyTuple_Check(dst.ptr()) ? describe_tuple(owner, dst, arguments) : describe_array(owner, dst, true, to, key);
  const bool may_write_src = owner >= ProgramCache::kFirstObject;  // as a plan does in place
  if (!has_dst || !describe_array(owner, src, may_write_src, from, key)) return false;
  const bool overlap = to.may_overlap(from);
  key.add(overlap);
  if (overlap) key.add(from.data - to.data);
  return read_argument(argument.ptr(), key);
}

// Null if the call must go through Python. The entry lasts until any Python code runs.
const ProgramCache::Entry* Entry::look_up(int op, int64_t owner, nb::handle dst, nb::handle src, nb::handle argument,
                                          nb::handle stream, Arguments& arguments) {
  const bool is_usual =
      describe(op, owner, dst, src, argument, arguments) && intake_->read_stream(stream, arguments.stream);
  if (!is_usual || !open || PyList_GET_SIZE(requests_.ptr()) || alarm_->rings()) return nullptr;
  if (only_thread && only_thread != PyThread_get_thread_ident()) return nullptr;
  return cache_->find(owner, arguments.key.view());
}

nb::object Entry::replay(const ProgramCache::Entry& entry, Arguments& arguments, nb::handle dst, nb::handle src) {
  const nb::object program = entry.program, result = entry.result;
  entry.native->places[0] = {arguments.dst.data, arguments.dst.data};
  entry.native->places[1] = {arguments.src.data, arguments.src.data};
  auto place = entry.native->places.end() - arguments.further.size();
  for (const Operand& operand : arguments.further) *place++ = {operand.data, operand.data};
  Outcome outcome = Outcome::kDone;
  try {
    executor_->start(entry.native, 0, arguments.stream.ptr, false,
                     {arguments.stream.owner, nb::borrow(dst), nb::borrow(src), entry.held});
    outcome = executor_->advance(true);
  } catch (...) {  // an error of MPI or the GPU must reach `guarded` as Python's. The executor keeps the arrays
    nb::cpp_function([] { throw; })();
  }
  if (outcome != Outcome::kDone) engine_.attr("resume")(program, int(outcome), arguments.stream.owner);
  if (executor_->verdicts) executor_->verdicts->mid_call = false;
  return result.is_none() ? result : result.attr("copy")();
}

nb::object Entry::run(int op, int64_t owner, nb::handle dst, nb::handle src, nb::handle argument, nb::handle stream,
                      nb::handle prepare) {
  return guarded(op, false, dst, src, [&]() -> nb::object {
    Arguments arguments;
    if (const auto* entry = open ? look_up(op, owner, dst, src, argument, stream, arguments) : nullptr)
      return replay(*entry, arguments, dst, src);
    return engine_.attr("first_call")(op, owner, dst, src, argument, stream, prepare);
  });
}

bool Entry::repeat(int op, int64_t owner, nb::handle dst, nb::handle src, nb::handle argument, nb::handle stream) {
  Arguments arguments;
  const auto* entry = open ? look_up(op, owner, dst, src, argument, stream, arguments) : nullptr;
  if (entry) guarded(op, false, dst, src, [&] { return replay(*entry, arguments, dst, src); });
  return entry;
}

nb::object Entry::find(int op, int64_t owner, nb::handle dst, nb::handle src, nb::handle argument) {
  Arguments arguments;
  const auto* entry =
      describe(op, owner, dst, src, argument, arguments) ? cache_->find(owner, arguments.key.view()) : nullptr;
  if (!entry) return nb::none();
  const nb::object program = entry->program;
  nb::list addresses;
  addresses.append(uintptr_t(arguments.dst.data));
  addresses.append(uintptr_t(arguments.src.data));
  for (const Operand& operand : arguments.further) addresses.append(uintptr_t(operand.data));
  return nb::make_tuple(program, addresses);
}

void Entry::remember(int op, int64_t owner, nb::handle dst, nb::handle src, nb::handle argument, nb::handle program,
                     nb::handle held) {
  Arguments arguments;
  if (describe(op, owner, dst, src, argument, arguments))
    cache_->add(owner, arguments.key.view(),
                {nb::borrow(program), nb::borrow(held), nb::cast<std::shared_ptr<Program>>(program.attr("native")),
                 program.attr("result")});
}

void bind_entry(nb::module_& m) {
  if (_import_array() < 0) throw nb::python_error();
  const auto any = [] { return nb::arg().none(); };
  nb::class_<Intake>(m, "Intake");
  nb::class_<NumpyIntake, Intake>(m, "NumpyIntake").def(nb::init<nb::object, nb::object, nb::object>());
  nb::class_<Alarm>(m, "Alarm")
      .def(nb::init<nb::list>())
      .def("watch", &Alarm::watch)
      .def("unwatch", &Alarm::unwatch)
      .def("rings", &Alarm::rings);

  // Python's keys begin with a byte that no call's does.
  const auto key_of = [](nb::bytes key) { return std::string("p").append(key.c_str(), key.size()); };
  nb::class_<ProgramCache>(m, "ProgramCache")
      .def(nb::init<size_t, size_t>())
      .def("find",
           [=](ProgramCache& cache, int64_t owner, nb::bytes key) {
             const auto* entry = cache.find(owner, key_of(key));
             return entry ? entry->program : nb::none();
           })
      .def("add", [=](ProgramCache& cache, int64_t owner, nb::bytes key,
                      nb::object program) { cache.add(owner, key_of(key), {program, {}, {}, {}}); })
      .def("forget", &ProgramCache::forget)
      .def("clear", &ProgramCache::clear);

  nb::class_<Entry>(m, "Entry")
      .def(nb::init<nb::object, nb::list, std::shared_ptr<Intake>, std::shared_ptr<ProgramCache>,
                    std::shared_ptr<Executor>, std::shared_ptr<Atlas>, std::shared_ptr<Alarm>, nb::object>())
      .def_prop_ro("busy", &Entry::busy)
      .def_rw("caller", &Entry::caller)
      .def_rw("only_thread", &Entry::only_thread)
      .def_rw("open", &Entry::open)
      .def("guard", &Entry::guard)
      .def("run", &Entry::run, nb::arg(), nb::arg(), any(), any(), any(), any(), nb::arg())
      .def("repeat", &Entry::repeat, nb::arg(), nb::arg(), any(), any(), any(), any())
      .def("find", &Entry::find, nb::arg(), nb::arg(), any(), any(), any())
      .def("remember", &Entry::remember, nb::arg(), nb::arg(), any(), any(), any(), nb::arg(), nb::arg());
}

}  // namespace shmem
