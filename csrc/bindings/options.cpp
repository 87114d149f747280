#include "bindings/options.h"

namespace ringfuse::bindings {
namespace {

std::string escaped(py::handle name) {
  const auto bytes = py::reinterpret_steal<py::bytes>(
      PyUnicode_AsEncodedString(name.ptr(), nullptr, "backslashreplace"));
  if (!bytes) throw py::error_already_set();
  return bytes;
}

}  // namespace

std::string encode_name(py::handle name) {
  if (name.is_none()) return {};
  if (!PyUnicode_Check(name.ptr())) {
    throw py::type_error(
        py::str("name must be a string, not {}").format(py::type::of(name).attr("__name__")));
  }
  // Nearly every name is ASCII, which needs no encoder.
  std::string text = PyUnicode_IS_ASCII(name.ptr()) ? name.cast<std::string>() : escaped(name);
  for (std::size_t at = 0; (at = text.find('\0', at)) != std::string::npos;)
    text.replace(at, 1, "\\0");
  return text;
}

ReduceOptions unpack(py::handle options) {
  const auto item = [&](int index) { return PyTuple_GET_ITEM(options.ptr(), index); };
  const auto checked = [](auto number) {
    if (number == -1 && PyErr_Occurred() != nullptr) throw py::error_already_set();
    return number;
  };
  return {encode_name(item(0)),
          ReduceOp(checked(PyLong_AsLong(item(1)))),
          checked(PyFloat_AsDouble(item(2))),
          checked(PyFloat_AsDouble(item(3))),
          item(5) == Py_True,
          Compression(checked(PyLong_AsLong(item(4))))};
}

}  // namespace ringfuse::bindings
