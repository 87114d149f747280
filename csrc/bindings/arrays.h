#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "ringfuse/tensor.h"

namespace ringfuse::bindings {

namespace py = pybind11;

// Views a NumPy array, a DLPack array or a DLPack capsule without a copy, and keeps it alive. An
// array whose library tells its GPU streams comes as a pair: its capsule, and a function from a
// GPU's index to the calling thread's current stream there.
TensorView import_array(py::handle array, bool writable);

// The same for an ordinary host array that needs no exporting: NumPy's, or one whose type has
// DLPack's table of C functions, as recent torch does. Nothing for any other.
std::optional<TensorView> import_directly(py::handle array, bool writable);

// That function, or None.
py::object streams_of(py::handle array);
Stream current_stream(py::handle streams, int gpu);

// `Result`: an output that Ringfuse allocated, to be viewed by NumPy or through DLPack.
void bind_result(py::module_& module);

}  // namespace ringfuse::bindings
