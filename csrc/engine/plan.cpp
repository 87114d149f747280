#include "engine/plan.h"

#include <algorithm>

namespace ringfuse {
namespace {

bool same_transfer(const Operation& a, const Operation& b) {
  if (a.options.bucket || b.options.bucket) return &a == &b;
  if (!a.is_allreduce() || !b.is_allreduce()) return a.kind == b.kind && a.root == b.root;
  return a.options.op == b.options.op && a.options.prescale == b.options.prescale &&
         a.options.postscale == b.options.postscale;
}

}  // namespace

void sort_by_key(std::vector<OperationPtr>& operations) {
  std::sort(operations.begin(), operations.end(),
            [](const OperationPtr& a, const OperationPtr& b) { return a->key < b->key; });
}

std::vector<Batch> plan_batches(std::span<const OperationPtr> operations, std::uint64_t threshold) {
  // Bounds the search when few tensors can fuse, so that planning stays linear.
  constexpr std::size_t kOpenBatches = 64;
  std::vector<Batch> batches;
  for (const OperationPtr& operation : operations) {
    if (operation->error) continue;
    for (std::size_t index = 0; index < operation->outputs.size(); ++index) {
      const TensorView& output = operation->outputs[index];
      const std::size_t bytes = output.bytes();
      const auto oldest_open =
          batches.rbegin() +
          std::ptrdiff_t(threshold == 0 ? 0 : std::min(kOpenBatches, batches.size()));
      const auto open = std::find_if(batches.rbegin(), oldest_open, [&](const Batch& batch) {
        return batch.bytes + bytes <= threshold && batch.dtype() == output.dtype &&
               same_transfer(batch.first(), *operation);
      });
      Batch& batch = open == oldest_open ? batches.emplace_back() : *open;
      batch.members.push_back({operation, index});
      batch.bytes += bytes;
    }
  }
  return batches;
}

}  // namespace ringfuse
