#pragma once

#include <cstddef>
#include <span>

#include "ringfuse/tensor.h"

namespace ringfuse {

// Computes `(source[0] op source[1] op ...) / divisor * scale` for each element, from left to
// right, and rounds to `dtype` once. `op` is never Adasum, nor Average: that is a Sum with a
// divisor.
struct Reduction {
  DType dtype = DType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  int divisor = 1;
  double scale = 1.0;

  // For every step of a reduction but the last.
  [[nodiscard]] Reduction partial() const { return {dtype, op}; }
};

using Sources = std::span<const std::byte* const>;
using Results = std::span<std::byte* const>;

// Writes the same values to each of `results`, any of which may be a source too. With one source
// this scales. But for a NaN's, the bits depend on neither the instruction set nor the thread's
// floating-point mode. Integers wrap, except that a sum with a divisor is exact and that scaling
// saturates; both truncate toward zero. Min and Max keep NaNs.
void reduce(const Reduction& reduction, Sources sources, Results results, std::size_t count);

inline void reduce(const Reduction& reduction, Sources sources, std::byte* result,
                   std::size_t count) {
  reduce(reduction, sources, Results(&result, 1), count);
}

}  // namespace ringfuse
