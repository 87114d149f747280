#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "ringfuse/tensor.h"

namespace ringfuse::bindings {

namespace py = pybind11;

// Views a NumPy array, a DLPack array or a DLPack capsule without a copy, and keeps it alive. It
// may also be one of these tuples:
// - a capsule; a function from a GPU's index to the calling thread's current stream there; and for
//   torch, optionally, the tensor's storage;
// - the name of an opaque type, and an array of its bytes.
TensorView import_array(py::handle array, bool writable);

// The same for an ordinary host array that needs no exporting: NumPy's, or one whose type has
// DLPack's table of C functions, as recent torch does. Nothing for any other.
std::optional<TensorView> import_directly(py::handle array, bool writable);

// What `Pins` takes for an array that has been imported, or None.
py::handle memory_of(const TensorView& view);

// The function that gives its streams, or None.
py::object streams_of(py::handle array);
Stream current_stream(py::handle streams, int gpu);

// `Result`: an output that Ringfuse allocated, to be viewed by NumPy or through DLPack.
void bind_result(py::module_& module);

}  // namespace ringfuse::bindings
