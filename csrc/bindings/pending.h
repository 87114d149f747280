#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "bindings/arrays/pins.h"
#include "bindings/call_site.h"
#include "ringfuse/communicator.h"

namespace ringfuse::bindings {

namespace py = pybind11;

// Where an operation's tensors are, which decides what a wait for it means.
struct Placement {
  // Whether the thread must wait for the GPU, for want of a stream that could wait instead.
  [[nodiscard]] bool blocks_host() const { return gpu != kHost && !knows_streams(); }
  [[nodiscard]] bool knows_streams() const { return streams && !streams.is_none(); }

  void add(py::handle source, const TensorView& view);

  int gpu = kHost;
  py::object streams;  // As in `streams_of`; None if the tensors' libraries do not tell, or differ.
};

// Python's `Handle`.
struct Pending {
  [[nodiscard]] bool poll() const;
  void wait() const;

  Handle handle;
  Placement placement;
  std::vector<Pin> memories;  // For `Pins`, if it gets a number.
  CallSite site;              // Only if it has no name.
};

void bind_pending(py::module_& module);

}  // namespace ringfuse::bindings
