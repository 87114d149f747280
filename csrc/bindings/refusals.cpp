#include "bindings/refusals.h"

#include <structmember.h>

#include <array>
#include <cstddef>

#include "api/communicator_factory.h"
#include "bindings/options.h"

namespace ringfuse::bindings {
namespace {

thread_local std::uint64_t submissions = 0;

// Calls `function`. If that raises before it has submitted anything, this calls
// `on_refusal(error, *args, **kwargs)` and then raises the same error. A decorator written in
// Python would add a tenth to the time of a small allreduce.
struct Guarded {
  PyObject head;
  vectorcallfunc vectorcall;
  PyObject* function;
  PyObject* on_refusal;
  PyObject* attributes;
  PyObject* weak_references;  // As a function has; `jax.jit` needs them.
};

Guarded& guarded(PyObject* self) { return *reinterpret_cast<Guarded*>(self); }

PyObject* call(PyObject* self, PyObject* const* arguments, std::size_t count, PyObject* keywords) {
  const std::uint64_t before = submissions;
  PyObject* result = PyObject_Vectorcall(guarded(self).function, arguments, count, keywords);
  if (result != nullptr || submissions != before || PyErr_ExceptionMatches(PyExc_Exception) == 0) {
    return result;
  }
  py::error_already_set error;
  const auto report = py::reinterpret_steal<py::object>(
      PyMethod_New(guarded(self).on_refusal, error.value().ptr()));
  Py_XDECREF(PyObject_Vectorcall(report.ptr(), arguments, count, keywords));
  if (PyErr_Occurred() == nullptr) error.restore();
  return nullptr;
}

// Never freed, as these are the functions of modules.
PyObject* make(PyTypeObject* type, PyObject* arguments, PyObject* /*keywords*/) {
  PyObject* function = nullptr;
  PyObject* on_refusal = nullptr;
  if (PyArg_UnpackTuple(arguments, "Guarded", 2, 2, &function, &on_refusal) == 0) return nullptr;
  PyObject* self = PyType_GenericAlloc(type, 0);
  if (self == nullptr) return nullptr;
  guarded(self).vectorcall = call;
  guarded(self).function = py::handle(function).inc_ref().ptr();
  guarded(self).on_refusal = py::handle(on_refusal).inc_ref().ptr();
  return py::handle(self).inc_ref().ptr();
}

// As a function does, it binds to an instance, and is pickled by its name.
PyObject* bind(PyObject* self, PyObject* instance, PyObject* /*type*/) {
  if (instance == nullptr || instance == Py_None) return py::handle(self).inc_ref().ptr();
  return PyMethod_New(self, instance);
}

PyObject* reduce(PyObject* self, PyObject* /*unused*/) {
  return PyObject_GetAttrString(self, "__qualname__");
}

PyObject* represent(PyObject* self) { return PyObject_Repr(guarded(self).function); }

py::object make_guarded_type() {
  static std::array<PyMemberDef, 4> members{
      {{"__vectorcalloffset__", T_PYSSIZET, offsetof(Guarded, vectorcall), READONLY},
       {"__weaklistoffset__", T_PYSSIZET, offsetof(Guarded, weak_references), READONLY},
       {"__dictoffset__", T_PYSSIZET, offsetof(Guarded, attributes), READONLY}}};
  static std::array<PyGetSetDef, 2> properties{
      {{"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict}}};
  static std::array<PyMethodDef, 2> methods{{{"__reduce__", reduce, METH_NOARGS}}};
  static std::array<PyType_Slot, 8> slots{{{Py_tp_new, reinterpret_cast<void*>(make)},
                                           {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                           {Py_tp_descr_get, reinterpret_cast<void*>(bind)},
                                           {Py_tp_repr, reinterpret_cast<void*>(represent)},
                                           {Py_tp_members, members.data()},
                                           {Py_tp_getset, properties.data()},
                                           {Py_tp_methods, methods.data()}}};
  static PyType_Spec specification{"ringfuse._core.Guarded", sizeof(Guarded), 0,
                                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL, slots.data()};
  auto type = py::reinterpret_steal<py::object>(PyType_FromSpec(&specification));
  if (!type) throw py::error_already_set();
  return type;
}

// `title` is as in an operation's label: "allreduce", or "grouped_allgather".
void refuse(Communicator& self, std::string_view title, py::handle name, py::handle reason) {
  note_submission();
  CommunicatorFactory::refuse(self, title, encode_name(name), encode_name(reason));
}

}  // namespace

void note_submission() { ++submissions; }

void bind_refusals(py::module_& module, CommunicatorClass& communicator) {
  module.add_object("Guarded", make_guarded_type());
  module.def("note_submission", &note_submission);
  communicator.def("refuse", &refuse);
}

}  // namespace ringfuse::bindings
