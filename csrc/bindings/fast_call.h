#pragma once

#include <pybind11/pybind11.h>

#include <exception>
#include <span>

namespace ringfuse::bindings {

namespace py = pybind11;

using Arguments = std::span<PyObject* const>;

// Adds a function that takes `kCount` positional arguments, as they are. For the calls that a
// program makes once a tensor, pybind11's dispatch would cost as much as a small allreduce.
template <py::object (*kFunction)(Arguments), Py_ssize_t kCount>
void def_fast(py::module_& module, const char* name) {
  const auto call = [](PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
    std::exception_ptr error;
    try {
      if (count != kCount) throw py::type_error("wrong number of arguments");
      return kFunction({arguments, kCount}).release().ptr();
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    // Only a function of pybind11's own translates exceptions.
    return PyObject_CallNoArgs(py::cpp_function([&] { std::rethrow_exception(error); }).ptr());
  };
  static PyMethodDef definition{name,
                                reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(+call)),
                                METH_FASTCALL, nullptr};
  module.add_object(name, py::reinterpret_steal<py::object>(PyCFunction_New(&definition, nullptr)));
}

}  // namespace ringfuse::bindings
