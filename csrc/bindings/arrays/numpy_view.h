#pragma once

#include <pybind11/numpy.h>

#include "ringfuse/tensor.h"

namespace ringfuse::bindings {

// A NumPy array over a dense tensor, which it keeps alive.
inline pybind11::array numpy_view(const TensorView& tensor, const pybind11::dtype& dtype) {
  using Owner = std::shared_ptr<void>;
  const pybind11::capsule base(new Owner(tensor.owner),
                               [](void* owner) { delete static_cast<Owner*>(owner); });
  return {dtype, tensor.shape, tensor.data, base};
}

}  // namespace ringfuse::bindings
