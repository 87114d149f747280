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

// Both take real floating-point tensors in host memory, with any strides, and read them once unless
// they find a NaN or an infinity. They throw `std::invalid_argument` for any other tensor.
RINGFUSE_API Statistics statistics_of(const TensorView& tensor);
// The index is in row-major order.
RINGFUSE_API std::optional<std::size_t> first_non_finite(const TensorView& tensor);

}  // namespace ringfuse
