#pragma once

#include <pybind11/pybind11.h>

#include "bindings/collectives.h"

namespace ringfuse::bindings {

// What inspection and elastic training need.
void bind_faults(pybind11::module_& module, CommunicatorClass& communicator);

}  // namespace ringfuse::bindings
