#pragma once

#include <cstddef>
#include <vector>

#include "ringfuse/tensor.h"

// Scalars of every dtype as `long double`, which holds them all exactly. It shares no code with the
// kernels: 16-bit floats are decoded from their definition, and rounded by a search.
namespace ringfuse::test {

using Scalar = long double;

std::vector<DType> reducible_dtypes();
// A complex element is two scalars of its real dtype.
DType real_part_of(DType dtype);

Scalar load(DType dtype, const void* data, std::size_t index);
// Floats round to nearest even. An integer dtype takes a whole number, and wraps.
void store(DType dtype, void* data, std::size_t index, Scalar value);

}  // namespace ringfuse::test
