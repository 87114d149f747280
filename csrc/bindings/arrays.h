#pragma once

#include <pybind11/pybind11.h>

#include "ringfuse/tensor.h"

namespace ringfuse::bindings {

namespace py = pybind11;

// Views a NumPy array, a DLPack array or a DLPack capsule without a copy, and keeps it alive.
TensorView import_array(py::handle array, bool writable);

// `Result`: an output that Ringfuse allocated, to be viewed by NumPy or through DLPack.
void bind_result(py::module_& module);

}  // namespace ringfuse::bindings
