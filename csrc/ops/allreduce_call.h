#pragma once

#include <algorithm>
#include <cmath>

#include "core/dtype.h"
#include "core/overlap.h"
#include "core/strided.h"
#include "ops/operation.h"

namespace ringfuse {

// A blocking allreduce of one tensor, in the caller's own arguments. A small one between idle ranks
// is over in less time than it takes to make an `Operation` of it.
struct AllreduceCall {
  static constexpr OpDescriptor kDescriptor{.kind = Kind::kAllreduce, .allows_join = true};

  // Whether it is sure to pass the checks of requests.cpp, and needs no conversion.
  [[nodiscard]] bool is_plain() const {
    const auto is_host_array = [](const TensorView& tensor) {
      return tensor.gpu == kHost && tensor.data != nullptr && tensor.strides.empty() &&
             tensor.opaque_type.empty() && is_dense(tensor);
    };
    return is_host_array(input) && is_host_array(output) && input.dtype == output.dtype &&
           (is_real_float(input.dtype) || is_integer(input.dtype)) &&
           std::ranges::equal(input.shape, output.shape) &&
           std::ranges::all_of(input.shape, [](std::int64_t extent) { return extent > 0; }) &&
           options.op != ReduceOp::kAdasum && options.op <= ReduceOp::kProduct &&
           options.prescale == 1 && std::isfinite(options.postscale) &&
           options.compression == Compression::kNone &&
           (input.data == output.data || !extent_of(input).intersects(extent_of(output)));
  }

  const TensorView& input;
  const TensorView& output;
  const ReduceOptions& options;
};

}  // namespace ringfuse
