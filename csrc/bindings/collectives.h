#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "ringfuse/communicator.h"

namespace ringfuse::bindings {

using CommunicatorClass = pybind11::class_<Communicator>;

void bind_collectives(pybind11::module_& module, CommunicatorClass& communicator);

}  // namespace ringfuse::bindings
