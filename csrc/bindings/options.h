#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "ringfuse/communicator.h"

namespace ringfuse::bindings {

namespace py = pybind11;

// UTF-8 that survives a C string in an error message, whatever the name holds. None gives "".
std::string encode_name(py::handle name);

// From a tuple: name, op, prescale, postscale, compression and bucket.
ReduceOptions unpack(py::handle options);

}  // namespace ringfuse::bindings
