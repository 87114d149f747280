#pragma once

#include <span>
#include <string>
#include <vector>

#include "collectives/algorithm.h"
#include "collectives/context.h"
#include "collectives/fused.h"

namespace ringfuse {

// Every rank makes the same calls in the same order; they block, and return the route they took.

Route allreduce(Context& context, const Reduction& reduction, const Fused& input,
                const Fused& output);

// By a route of the caller's choice, which must suit the topology.
Route allreduce(Context& context, Route route, const Reduction& reduction, const Fused& input,
                const Fused& output);

Route broadcast(Context& context, int root, const Fused& input, const Fused& output);

// `outputs[r]` receives rank r's input.
Route allgather(Context& context, const Fused& input, std::span<const Fused> outputs);

// `inputs[r]` goes to rank r, which reduces what it gets from all ranks into `output`.
Route reducescatter(Context& context, const Reduction& reduction, std::span<const Fused> inputs,
                    const Fused& output);

// `inputs[r]` goes to rank r, and `outputs[r]` comes from it. `longest` is the most elements that
// any rank sends to any other.
Route alltoall(Context& context, std::span<const Fused> inputs, std::span<const Fused> outputs,
               std::size_t longest);

// Only the root's `output` is written.
Route reduce_to(Context& context, int root, const Reduction& reduction, const Fused& input,
                const Fused& output);

// For a power of two of ranks. `tensors` are the ranges that each have their own dot products.
Route adasum(Context& context, const Fused& input, const Fused& output,
             std::span<const Range> tensors, double scale);

// Every rank's bytes, by rank. They may differ in length.
std::vector<std::string> exchange(Context& context, std::span<const std::byte> mine);

// Every rank's numbers, one rank after another. All give as many.
std::vector<std::int64_t> exchange_numbers(Context& context, std::span<const std::int64_t> mine);

// Reduces a few of the library's own numbers in place.
template <class T>
void allreduce_values(Context& context, ReduceOp op, std::span<T> values) {
  Fused fused(dtype_of<T>());
  fused.append(reinterpret_cast<std::byte*>(values.data()), values.size());
  allreduce(context, {dtype_of<T>(), op}, fused, fused);
}

}  // namespace ringfuse
