#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "ringfuse/communicator.h"

// Keeps Python code from running on the engine's threads, or under its locks.
namespace ringfuse::bindings {

namespace py = pybind11;

// Keeps `object` alive. Any thread may drop the result, without the GIL; the reference itself goes
// at the next `release_dropped_objects`. A GPU lets go of a tensor after the last call has
// returned, so with `promptly` the interpreter is asked to make that call.
std::shared_ptr<void> hold(py::object object, bool promptly = false);
void release_dropped_objects();
// The object, or None if `owner` did not come from `hold`.
py::handle held_by(const std::shared_ptr<void>& owner);

// Lets go of finished operations' arrays on the way out of a call, whichever way that is.
template <class Call>
auto then_release(Call call) {
  try {
    auto result = call();
    release_dropped_objects();
    return result;
  } catch (const std::exception&) {
    release_dropped_objects();
    throw;
  }
}

// Runs Python's signal handlers during waits.
std::shared_ptr<Interrupter> make_interrupter();

}  // namespace ringfuse::bindings
