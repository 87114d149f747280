#pragma once

#include <cstddef>

#include "ringfuse/tensor.h"

namespace ringfuse {

// Computes `from * scale` between two real floating-point types, rounding to nearest even. Between
// float64 and a 16-bit type, values pass through float32.
void convert(DType from_dtype, const std::byte* from, DType to_dtype, std::byte* to,
             std::size_t count, double scale = 1.0);

}  // namespace ringfuse
