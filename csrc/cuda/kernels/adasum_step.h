#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/adasum.h"
#include "core/range.h"
#include "cuda/kernels/copy_table.h"

namespace ringfuse::cuda {

// Leaves adasum(a, b) in `a`, or their plain sum if there is no room for dot products. It takes two
// launches: each block measures a part of the vectors, and then each combines a part.
struct AdasumStep {
  static constexpr std::uint32_t kMostBlocks = 128;

  [[nodiscard]] std::uint32_t blocks() const {
    return std::uint32_t(std::min<std::size_t>(kMostBlocks, divide_up(count, kThreadsPerBlock)));
  }

  // `thread` is one of `threads`, over all blocks.
  template <class Real>
  [[nodiscard]] RINGFUSE_HOST_DEVICE AdasumDots measure(std::size_t thread,
                                                        std::size_t threads) const {
    AdasumDots sums;
    for (std::size_t i = thread; i < count; i += threads) {
      sums.add(static_cast<const Real*>(a)[i], static_cast<const Real*>(b)[i]);
    }
    return sums;
  }

  template <class Real>
  RINGFUSE_HOST_DEVICE void combine(std::size_t thread, std::size_t threads) const {
    AdasumDots sums;
    for (std::size_t block = 0; dots != nullptr && block < threads / kThreadsPerBlock; ++block) {
      sums += dots[block];
    }
    const double of_a = sums.weight_of_a();
    const double of_b = sums.weight_of_b();
    for (std::size_t i = thread; i < count; i += threads) {
      Real& value = static_cast<Real*>(a)[i];
      value = Real(of_a * value + of_b * static_cast<const Real*>(b)[i]);
    }
  }

  bool doubles;  // Otherwise floats.
  void* a;
  const void* b;
  std::size_t count;
  AdasumDots* dots;  // One for each block, or null.
};

}  // namespace ringfuse::cuda
