#pragma once

#include <cstddef>
#include <vector>

#include "core/range.h"
#include "ringfuse/tensor.h"

namespace ringfuse {

// Of a dense tensor. Throws `std::invalid_argument` for a negative extent, or an overflow.
std::size_t bytes_to_allocate(DType dtype, const std::vector<std::int64_t>& shape);

struct Axis {
  std::int64_t extent;
  std::int64_t stride;
  std::int64_t index = 0;
};

// Innermost first, with neighbours merged where one stride walks both.
std::vector<Axis> merged_axes(const TensorView& tensor);

// Whether kernels and transports can use the tensor as one aligned array.
bool is_dense(const TensorView& tensor);

// Copy the elements `range` of a tensor, counted in row-major order, to and from dense memory.
void copy_from_strided(const TensorView& tensor, Range range, std::byte* dense);
void copy_to_strided(const TensorView& tensor, Range range, const std::byte* dense);

}  // namespace ringfuse
