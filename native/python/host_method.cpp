// shmem._host.repeating: wraps a public method of a team, so that a repeated call skips even that method's frame.

#include "python/entry.h"
#include "python/host_module.h"

// After Python.h.
#include <structmember.h>

namespace shmem {
namespace {

// Its parameters are `self`, one or two arrays, perhaps one more argument, and the stream.
struct Method {
  PyObject object;
  vectorcallfunc call;
  PyObject *attributes, *weak_references, *function;
  PyObject* usual;  // the argument's default
  int op, arrays, stream_at;
};

PyObject *entry_name, *entry_type;

PyObject* call(PyObject* callable, PyObject* const* given, size_t flagged_count, PyObject* keywords) {
  const Method& method = *reinterpret_cast<Method*>(callable);
  const int count = PyVectorcall_NARGS(flagged_count), argument_at = 1 + method.arrays;
  if (!keywords && count >= argument_at && count <= method.stream_at + 1) {
    try {
      PyObject* const src = method.arrays == 2 ? given[2] : Py_None;
      PyObject* const argument = argument_at < std::min(count, method.stream_at) ? given[argument_at] : method.usual;
      PyObject* const stream = method.stream_at < count ? given[method.stream_at] : Py_None;
      const nb::object entry = nb::getattr(given[0], entry_name);
      if (entry.type().is(entry_type) &&
          nb::inst_ptr<Entry>(entry)->repeat(method.op, method.op, given[1], src, argument, stream))
        Py_RETURN_NONE;
    } catch (...) {
      return PyObject_CallNoArgs(nb::cpp_function([] { throw; }).ptr());  // nanobind makes it a Python exception
    }
  }
  return PyObject_Vectorcall(method.function, given, flagged_count, keywords);
}

PyObject* bind(PyObject* method, PyObject* self, PyObject*) {
  return self ? PyMethod_New(method, self) : Py_NewRef(method);
}

PyMemberDef offsets[] = {{"__vectorcalloffset__", T_PYSSIZET, offsetof(Method, call), READONLY, nullptr},
                         {"__dictoffset__", T_PYSSIZET, offsetof(Method, attributes), READONLY, nullptr},
                         {"__weaklistoffset__", T_PYSSIZET, offsetof(Method, weak_references), READONLY, nullptr},
                         {}};
PyGetSetDef attributes[] = {
    {"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr},
    // To `inspect`, and so to documentation tools and mocks, it is still a function.
    {"__class__", [](PyObject*, void*) { return Py_NewRef(&PyFunction_Type); }, nullptr, nullptr, nullptr},
    {}};
PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                       {Py_tp_descr_get, reinterpret_cast<void*>(bind)},
                       {Py_tp_members, offsets},
                       {Py_tp_getset, attributes},
                       {}};
PyType_Spec spec = {"shmem._host.Method", sizeof(Method), 0,
                    Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_IMMUTABLETYPE |
                        Py_TPFLAGS_DISALLOW_INSTANTIATION,
                    slots};

}  // namespace

// Like the class that has them, methods last as long as the process.
void bind_method(nb::module_& m) {
  entry_name = PyUnicode_InternFromString("_entry");
  entry_type = nb::type<Entry>().ptr();
  auto* type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  m.def(
      "repeating",
      [type](nb::object function, int op, int arrays, nb::object usual, int stream_at) {
        auto* method = reinterpret_cast<Method*>(PyType_GenericAlloc(type, 0));
        *method = {method->object,        call, nullptr, nullptr,  function.release().ptr(),
                   usual.release().ptr(), op,   arrays,  stream_at};
        return nb::steal(&method->object);
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
}

}  // namespace shmem
