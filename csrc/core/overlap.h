#pragma once

#include <cstdint>

#include "ringfuse/tensor.h"

// Which memory tensors share. The answers are exact, so views that interleave, such as two columns
// of a matrix, do not overlap. A layout too intricate to settle in a tenth of a second counts as
// overlapping.
namespace ringfuse {

// The addresses from a tensor's lowest byte to past its highest.
struct Extent {
  std::intptr_t begin = 0;
  std::intptr_t end = 0;

  [[nodiscard]] bool intersects(const Extent& other) const {
    return begin < other.end && other.begin < end;
  }
};

// These take tensors that have elements.
Extent extent_of(const TensorView& tensor);
bool overlap(const TensorView& a, const TensorView& b);
// Whether element i of one is element i of the other, for every i.
bool same_elements(const TensorView& a, const TensorView& b);

// Whether two of its elements share a byte, as in an expanded tensor or a sliding window.
bool overlaps_itself(const TensorView& tensor);

}  // namespace ringfuse
