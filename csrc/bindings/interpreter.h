#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "ringfuse/communicator.h"

// Keeps Python code from running on the engine's threads, or under its locks.
namespace ringfuse::bindings {

namespace py = pybind11;

// Keeps `object` alive. Any thread may drop the result, without the GIL; the reference itself goes
// at the next `release_dropped_objects`.
std::shared_ptr<void> hold(py::object object);
void release_dropped_objects();

// Runs Python's signal handlers during waits.
std::shared_ptr<Interrupter> make_interrupter();

}  // namespace ringfuse::bindings
