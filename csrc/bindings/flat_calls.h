#pragma once

#include <pybind11/pybind11.h>

namespace ringfuse::bindings {

// The calls of `torch.distributed`, which takes a tensor as a flat array, and gives every output.
void bind_flat_calls(pybind11::module_& module);

}  // namespace ringfuse::bindings
