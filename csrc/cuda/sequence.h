#pragma once

#include <cstddef>
#include <vector>

#include "core/range.h"
#include "cuda/api.h"

namespace ringfuse::cuda {

// Runs of tensors' scalars, one after another as they lie in the fusion buffer. Each starts on a
// vector's boundary; what lies in the gaps travels too, and is ignored.
class RINGFUSE_API Sequence {
 public:
  struct Run {
    const TensorView* tensor;
    Range scalars;
    std::size_t position;
  };

  static constexpr std::size_t aligned(std::size_t scalars) {
    return divide_up(scalars, kVectorBytes) * kVectorBytes;
  }

  // The tensor must outlive the sequence. Without data it packs as the identity, and unpacks to
  // nowhere.
  void append(const TensorView& tensor, Range elements);

  [[nodiscard]] const std::vector<Run>& runs() const { return runs_; }
  [[nodiscard]] Range all() const {
    return {0, runs_.empty() ? 0 : runs_.back().position + runs_.back().scalars.count};
  }

  // Packs or unpacks `part`, whose start is at `buffer`, in as few launches as fit.
  void copy(Api& api, Stream stream, const Conversion& conversion, Range part,
            std::byte* buffer) const;

 private:
  std::vector<Run> runs_;
};

// Why the kernels cannot address the tensor, or null if they can.
const char* obstacle_in(const TensorView& tensor);

}  // namespace ringfuse::cuda
