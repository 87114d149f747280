#include "bindings/arrays/arrays.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <set>
#include <string>

#include "bindings/arrays/dlpack.h"
#include "bindings/arrays/numpy_view.h"
#include "bindings/interpreter.h"

namespace ringfuse::bindings {
namespace {

std::optional<TypeCode> type_code_of(const py::dtype& dtype) {
  switch (dtype.kind()) {
    case 'b':
      return TypeCode::kBool;
    case 'i':
      return TypeCode::kInt;
    case 'u':
      return TypeCode::kUInt;
    case 'f':
      return TypeCode::kFloat;
    case 'c':
      return TypeCode::kComplex;
    default:
      // NumPy has no bfloat16 of its own; ml_dtypes registers one.
      if (dtype.attr("name").cast<std::string>() == "bfloat16") return TypeCode::kBFloat;
      return std::nullopt;
  }
}

DType dtype_from(const py::dtype& dtype) {
  constexpr char kForeignOrder = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? '>' : '<';
  const std::optional<TypeCode> code = type_code_of(dtype);
  const auto found = code ? find_dtype(*code, 8 * std::size_t(dtype.itemsize())) : std::nullopt;
  if (found && dtype.byteorder() != kForeignOrder) return *found;
  throw py::value_error("unsupported dtype " + std::string(py::str(dtype)) +
                        (found ? ": convert it to this machine's byte order" : ""));
}

// NumPy's own struct is several times quicker to read than its DLPack export.
TensorView import_numpy(const py::array& array, bool writable) {
  if (writable && !array.writeable()) {
    throw py::value_error("an in-place operation cannot write to a read-only array");
  }
  TensorView view{const_cast<void*>(array.data()),
                  dtype_from(array.dtype()),
                  {array.shape(), array.shape() + array.ndim()}};
  if ((array.flags() & py::array::c_style) == 0) {
    view.strides.assign(array.strides(), array.strides() + array.ndim());
  }
  view.owner = hold(array);
  return view;
}

py::handle item_of(py::handle tuple, int index) { return PyTuple_GetItem(tuple.ptr(), index); }

bool is_tuple(py::handle array) { return PyTuple_CheckExact(array.ptr()) && py::len(array) >= 2; }

bool is_exported(py::handle array) {
  return is_tuple(array) && PyCapsule_CheckExact(item_of(array, 0).ptr());
}

bool is_opaque(py::handle array) {
  return is_tuple(array) && PyUnicode_CheckExact(item_of(array, 0).ptr());
}

// There are few such names, so they are kept for good.
std::string_view lasting(std::string text) {
  static auto* const texts = new std::set<std::string>;
  return *texts->insert(std::move(text)).first;
}

}  // namespace

py::handle memory_of(const TensorView& view) {
  const py::handle held = held_by(view.owner);
  if (PyCapsule_CheckExact(held.ptr())) return py::none();
  if (!is_tuple(held)) return held;
  return py::len(held) > 2 ? item_of(held, 2) : py::none();
}

// NOLINTNEXTLINE(misc-no-recursion): one level for each wrapping
py::object streams_of(py::handle array) {
  if (is_opaque(array)) return streams_of(item_of(array, 1));
  return is_exported(array) ? py::reinterpret_borrow<py::object>(item_of(array, 1)) : py::none();
}

Stream current_stream(py::handle streams, int gpu) {
  return reinterpret_cast<Stream>(streams(gpu).cast<std::uintptr_t>());  // NOLINT(*-int-to-ptr)
}

std::optional<TensorView> import_directly(py::handle array, bool writable) {
  if (py::isinstance<py::array>(array))
    return import_numpy(py::reinterpret_borrow<py::array>(array), writable);
  return import_through_table(array);
}

// NOLINTNEXTLINE(misc-no-recursion): one level for each wrapping
TensorView import_array(py::handle array, bool writable) {
  if (is_opaque(array)) {
    TensorView view = import_array(item_of(array, 1), writable);
    view.opaque_type = lasting(item_of(array, 0).cast<std::string>());
    return view;
  }
  if (is_exported(array)) {
    TensorView view = import_capsule(item_of(array, 0), writable, array);
    if (view.gpu == kHost) return view;
    view.stream = current_stream(item_of(array, 1), view.gpu);
    view.stream_ordered = true;
    return view;
  }
  if (py::isinstance<py::array>(array)) {
    return import_numpy(py::reinterpret_borrow<py::array>(array), writable);
  }
  if (PyCapsule_CheckExact(array.ptr())) {
    return import_capsule(array, writable, array);
  }
  if (py::isinstance<TensorView>(array)) return array.cast<TensorView>();
  if (py::hasattr(array, "__dlpack__")) return import_array(request_capsule(array), writable);
  throw py::type_error(std::string("expected a NumPy array or an array with __dlpack__, not ") +
                       Py_TYPE(array.ptr())->tp_name);
}

void bind_result(py::module_& module) {
  py::class_<TensorView>(module, "Result")
      .def("numpy", &numpy_view)
      .def("is_shared", [](const TensorView& self) { return self.owner.use_count() > 1; })
      .def("__dlpack_device__", &dlpack_device_of)
      .def(
          "__dlpack__",
          [](const TensorView& self, std::optional<std::pair<int, int>> max_version,
             const py::
                 kwargs& /*stream, device and copy: the wait has made it ready where it is*/) {
            return export_dlpack(self, max_version && max_version->first >= 1);
          },
          py::arg("max_version") = py::none());
}

}  // namespace ringfuse::bindings
