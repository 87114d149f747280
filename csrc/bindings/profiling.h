#pragma once

#include <pybind11/pybind11.h>

namespace ringfuse::bindings {

void bind_profiling(pybind11::module_& module);

}  // namespace ringfuse::bindings
