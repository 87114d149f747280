#pragma once

#include <pybind11/pybind11.h>

#include "bindings/collectives.h"

// How Python keeps the place of a call that fails before it reaches a communicator.
namespace ringfuse::bindings {

// Comes right before each submission. From there on the communicator keeps the call's place.
void note_submission();

// `Guarded` and `Communicator.refuse`.
void bind_refusals(pybind11::module_& module, CommunicatorClass& communicator);

}  // namespace ringfuse::bindings
