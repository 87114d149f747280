#pragma once

#include "bindings/collectives.h"

namespace ringfuse::bindings {

// The ways to make a communicator, and what each led to.
void bind_joining(pybind11::module_& module, CommunicatorClass& communicator);

}  // namespace ringfuse::bindings
