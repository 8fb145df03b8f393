// What Python code cannot do about the end of its own process.
#include <nanobind/stl/string.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <optional>
#include <thread>

#include "python/host_module.h"

namespace shmem {
namespace {

// Prints `message` and ends the process, if it is still there after that long. Needs no GIL. With
// `from_finalisation`, the time counts from the end of the interpreter, which is when mpi4py finalises MPI.
void exit_after(double seconds, int status, std::string message, bool from_finalisation) {
  const auto start = [=] {
    std::thread([=] {
      // Short naps, so that a suspension counts as one of them at most.
      for (double left = seconds; left > 0; left -= 0.1) std::this_thread::sleep_for(std::chrono::milliseconds(100));
      [[maybe_unused]] const auto written = write(STDERR_FILENO, message.data(), message.size());
      std::this_thread::sleep_for(std::chrono::milliseconds(200));  // for the launcher to forward it
      _exit(status);
    }).detach();
  };
  if (!from_finalisation) return start();
  static std::function<void()> later;
  later = start;
  Py_AtExit([] { later(); });  // the last to be registered runs first
}

// Ends the process with `status` once the interpreter has ended, before mpi4py can finalise MPI. For a forked child.
void exit_before_mpi(int status) {
  static int chosen;
  chosen = status;
  Py_AtExit([] {
    std::fflush(nullptr);
    _exit(chosen);
  });
}

#if PY_VERSION_HEX < 0x030C0000

// Python tells only `exit` its status, and never gets there while mpi4py's MPI_Finalize waits for the other ranks.
// With the option `inspect` (python -i), it treats `SystemExit` like other exceptions: it raises the audit event
// "sys.excepthook", lets go of the exception, and ends with status 1. Without a terminal it shows no prompt.
// Before 3.12 no public hook sees that exception, except a trace function, which slows the whole program.
PyObject* report_exit;
std::optional<int> diverted_status;

// These versions have no setter, but their layout of `PyConfig` is public and final.
void set_inspect(bool on) { const_cast<PyConfig*>(_Py_GetConfig())->inspect = on; }

int on_audit_event(const char* event, PyObject* arguments, void*) {
  if (std::strcmp(event, "sys.excepthook") != 0 || PyTuple_GET_SIZE(arguments) != 4) return 0;
  PyObject* error = PyTuple_GET_ITEM(arguments, 2);
  const bool is_exit = PyErr_GivenExceptionMatches(error, PyExc_SystemExit);
  if (is_exit || !PyEval_GetFrame()) set_inspect(false);  // the program is over, and its hook may call `sys.exit`
  if (!is_exit) return 0;
  PyObject* status = PyObject_CallOneArg(report_exit, error);
  if (!status || PyEval_GetFrame()) {
    // An extension, such as a GUI's event loop, has called `PyErr_Print` and expects it to end the process.
    PyErr_SetObject(PyExc_SystemExit, status ? status : error);
    PyErr_Print();
  }
  diverted_status = static_cast<int>(PyLong_AsLong(status));
  Py_DECREF(status);
  PyErr_SetNone(PyExc_RuntimeError);  // the documented way to keep `sys.excepthook` from being called
  return -1;
}

void restore_status(int status, void*) {
  if (diverted_status && status == 1) std::exit(*diverted_status);  // glibc goes on with the remaining handlers
}

// Calls `report` with the `SystemExit` that ends the program, and makes its result the exit status.
void divert_exits(nanobind::callable report) {
  report_exit = report.release().ptr();
  if (PySys_AddAuditHook(on_audit_event, nullptr) != 0) throw nanobind::python_error();
  on_exit(restore_status, nullptr);
  set_inspect(true);
}

#endif

}  // namespace

void bind_process_exit(nanobind::module_& m) {
  using namespace nanobind::literals;
  m.def("exit_after", exit_after, "seconds"_a, "status"_a, "message"_a, "from_finalisation"_a = false);
  m.def("exit_before_mpi", exit_before_mpi);
#if PY_VERSION_HEX < 0x030C0000
  m.def("divert_exits", divert_exits);
#endif
}

}  // namespace shmem
