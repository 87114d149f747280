#pragma once

#include <cstddef>
#include <span>

#include "ringfuse/tensor.h"

namespace ringfuse {

// Computes `(source[0] op source[1] op ...) / divisor * scale` for each element, from left to
// right, and rounds to `dtype` once. `op` is never Average: that is a Sum with a divisor.
struct Reduction {
  DType dtype = DType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  int divisor = 1;
  double scale = 1.0;

  // For every step of a reduction but the last.
  [[nodiscard]] Reduction partial() const { return {dtype, op}; }
};

// With one source this scales. `result` may be one of the sources. The bits depend on neither the
// instruction set nor the thread's floating-point mode. Integers wrap, except that a sum with a
// divisor is exact, and that scaling saturates; both truncate toward zero. Min and Max keep NaNs.
void reduce(const Reduction& reduction, std::span<const std::byte* const> sources,
            std::byte* result, std::size_t count);

}  // namespace ringfuse
