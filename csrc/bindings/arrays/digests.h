#pragma once

#include <pybind11/pybind11.h>

namespace ringfuse::bindings {

// Hashes of tensors on the host, by which ranks find out whether theirs are equal.
void bind_digests(pybind11::module_& module);

}  // namespace ringfuse::bindings
