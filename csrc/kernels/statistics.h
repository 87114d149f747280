#pragma once

#include <cstddef>
#include <optional>

#include "ringfuse/tensor.h"

namespace ringfuse {

// What NumPy would give in float64, NaNs included. The `abs_` ones are of the magnitudes.
struct Statistics {
  double min, max, sum, variance;
  double abs_min, abs_max, abs_sum, abs_variance;
  double square_sum, product;
  double zeros, nans, infinities;
};

// Real floating-point tensors in host memory have, with any strides.
inline bool has_statistics(const TensorView& tensor) {
  return tensor.gpu == kHost && tensor.dtype >= DType::kFloat16 && tensor.dtype <= DType::kFloat64;
}

// Both read the tensor once, unless they find a NaN or an infinity. They throw
// `std::invalid_argument` if it has no statistics.
RINGFUSE_API Statistics statistics_of(const TensorView& tensor);
// The index is in row-major order.
RINGFUSE_API std::optional<std::size_t> first_non_finite(const TensorView& tensor);

}  // namespace ringfuse
