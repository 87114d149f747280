#pragma once

#include <pybind11/pybind11.h>

#include "bindings/pending.h"

// Asynchronous operations, known to the program by number. The GIL guards them.
namespace ringfuse::bindings {

// What the program gets of an operation that has finished.
struct Output {
  [[nodiscard]] py::object get() const { return is_function ? object() : object; }

  py::object object;
  bool is_function;
};

// Returns the operation's number.
py::int_ number(Pending pending, Output output);

// After a shutdown: lets other operations use the memory of those that nobody has waited for.
void release_finished_operations();

// `number`, whose output is what a function returns; `poll`; and `synchronize`.
void bind_numbered(py::module_& module);

}  // namespace ringfuse::bindings
