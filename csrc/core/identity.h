#pragma once

#include <cstdint>

#include "ringfuse/tensor.h"

namespace ringfuse {

// The bits of the scalar that leaves a reduction unchanged: what a rank that has joined gives.
std::uint64_t identity_bits(DType dtype, ReduceOp op);

}  // namespace ringfuse
