#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/codec.h"
#include "kernels/reduce.h"
#include "ops/operation.h"

namespace ringfuse {

struct Member {
  OperationPtr operation;
  std::size_t index;

  [[nodiscard]] const TensorView& input() const { return operation->inputs[index]; }
  [[nodiscard]] const TensorView& output() const { return operation->outputs[index]; }
  // Of the larger of the two. Only an alltoall's differs between ranks.
  [[nodiscard]] std::size_t bytes() const {
    return (operation->traits().gathers ? output() : input()).bytes();
  }

  // By rank: the input's elements that go there in a reducescatter or alltoall, and the output's
  // that come from there in an allgather or alltoall.
  [[nodiscard]] std::vector<Range> outgoing(int size) const;
  [[nodiscard]] std::vector<Range> incoming() const;
};

// Tensors that travel as one: equal in collective, dtype, device, options and root.
struct Batch {
  std::vector<Member> members;
  std::size_t bytes = 0;

  [[nodiscard]] const Operation& first() const { return *members.front().operation; }
  [[nodiscard]] DType dtype() const { return members.front().input().dtype; }
  // After compression to 16 bits.
  [[nodiscard]] DType wire_dtype() const;
  // What quantizes it, if it goes between hosts.
  [[nodiscard]] std::optional<Codec> codec() const;
  // In the wire's dtype.
  [[nodiscard]] Reduction reduction(int size) const;
  // The root's place among `job_ranks`.
  [[nodiscard]] int root_in(std::span<const int> job_ranks) const;
};

// What follows the prescale, among `size` ranks.
inline Reduction reduction_for(const ReduceOptions& options, DType dtype, int size) {
  const bool average = options.op == ReduceOp::kAverage;
  return {dtype, average ? ReduceOp::kSum : options.op, average ? size : 1, options.postscale};
}

// Puts operations in the order that every rank runs them in.
void sort_by_key(std::vector<OperationPtr>& operations);

// Fuses the tensors of sorted operations into batches of at most `threshold` bytes. A larger tensor
// goes alone. The result replaces `batches`, whose memory serves again. Failed operations are left
// out, and all must have their outputs' shapes.
void plan_batches(std::span<const OperationPtr> operations, std::uint64_t threshold,
                  std::vector<Batch>& batches);

}  // namespace ringfuse
