#include "bindings/call_site.h"

#include <frameobject.h>

#include "bindings/options.h"

namespace ringfuse::bindings {
namespace {

// Each unnamed asynchronous call asks this of a few frames, so the answers are kept.
bool is_programs_own(py::handle file) {
  static const py::handle known = py::dict().release();
  PyObject* answer = PyDict_GetItem(known.ptr(), file.ptr());
  if (answer != nullptr) return answer == Py_True;
  const py::object ask = py::module_::import("ringfuse._comm.stacks").attr("is_programs_own");
  const bool is_own = ask(file).cast<bool>();
  known[file] = py::bool_(is_own);
  return is_own;
}

}  // namespace

CallSite CallSite::current() {
  CallSite site;
  const auto steal = [](auto* object) {
    return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
  };
  for (py::object held = steal(PyThreadState_GetFrame(PyThreadState_Get())); held;) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    const py::object code = steal(PyFrame_GetCode(frame));
    const py::handle file = reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename;
    if (is_programs_own(file)) {
      site.file_ = py::reinterpret_borrow<py::object>(file);
      site.line_ = PyFrame_GetLineNumber(frame);
      break;
    }
    held = steal(PyFrame_GetBack(frame));
  }
  return site;
}

std::string CallSite::suffix() const {
  if (!file_) return {};
  const std::string path = encode_name(file_);
  return " (called at " + path.substr(path.rfind('/') + 1) + ':' + std::to_string(line_) + ')';
}

}  // namespace ringfuse::bindings
