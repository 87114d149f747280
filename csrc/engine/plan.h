#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/operation.h"

namespace ringfuse {

struct Member {
  OperationPtr operation;
  std::size_t index;

  [[nodiscard]] const TensorView& input() const { return operation->inputs[index]; }
  [[nodiscard]] const TensorView& output() const { return operation->outputs[index]; }
};

// Tensors that travel as one: equal in collective, dtype, reduce op, scales and root.
struct Batch {
  std::vector<Member> members;
  std::size_t bytes = 0;  // Of the outputs.

  [[nodiscard]] const Operation& first() const { return *members.front().operation; }
  [[nodiscard]] DType dtype() const { return members.front().input().dtype; }
};

// Puts operations in the order that every rank runs them in.
void sort_by_key(std::vector<OperationPtr>& operations);

// Fuses the tensors of sorted operations into batches of at most `threshold` bytes. A larger tensor
// goes alone. Failed operations are left out, and allgathers must have their outputs.
std::vector<Batch> plan_batches(std::span<const OperationPtr> operations, std::uint64_t threshold);

}  // namespace ringfuse
