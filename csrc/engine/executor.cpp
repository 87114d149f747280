#include "engine/executor.h"

#include <algorithm>
#include <cstring>

#include "collectives/collectives.h"
#include "collectives/host_steps.h"

namespace ringfuse {
namespace {

Fused inputs_of(const Batch& batch) {
  Fused fused(batch.dtype(), batch.first().options.prescale);
  for (const Member& member : batch.members) fused.append(member.input());
  return fused;
}

Fused outputs_of(const Batch& batch) {
  Fused fused(batch.dtype());
  for (const Member& member : batch.members) fused.append(member.output());
  return fused;
}

Reduction reduction_of(const Batch& batch, int size) {
  const AllreduceOptions& options = batch.first().options;
  const bool average = options.op == ReduceOp::kAverage;
  return {batch.dtype(), average ? ReduceOp::kSum : options.op, average ? size : 1,
          options.postscale};
}

}  // namespace

Executor::Executor(Context& context, std::uint64_t fusion_threshold, Observer& observer,
                   Complete complete)
    : context_(context),
      fusion_threshold_(fusion_threshold),
      observer_(observer),
      complete_(std::move(complete)) {}

bool Executor::pack_into_header(std::vector<OperationPtr>& operations, const Rounds& rounds) {
  if (context_.topology.host_count() > 1 || context_.topology.size() == 1) return false;
  std::size_t bytes = 0;
  for (const OperationPtr& operation : operations) {
    if (!operation->is_allreduce() || operation->inputs.empty() || operation->error) return false;
    for (const TensorView& input : operation->inputs) bytes += input.bytes();
    if (bytes > kHeaderPayloadBytes) return false;
  }
  sort_by_key(operations);
  batches_ = plan_batches(operations, fusion_threshold_);
  if (batches_.size() != 1) return false;
  const Fused input = inputs_of(batches_[0]);
  input.gather(input.all(), rounds.next_payload());
  return true;
}

void Executor::run_from_headers(const Rounds& rounds) {
  const Batch& batch = batches_[0];
  observer_.on_transfer_begin();
  context_.sources.resize(context_.host.size());
  for (int peer = 0; peer < context_.host.size(); ++peer) {
    context_.sources[peer] = rounds.payload_of(peer);
  }
  const Fused output = outputs_of(batch);
  reduce_sources(context_, reduction_of(batch, context_.host.size()), output.all(), output);
  finish(batch, {Algorithm::kWithHeader});
  batches_.clear();
}

void Executor::run(std::vector<OperationPtr>& operations) {
  sort_by_key(operations);
  allocate_gathered(operations);
  batches_ = plan_batches(operations, fusion_threshold_);
  for (const Batch& batch : batches_) {
    observer_.on_transfer_begin();
    finish(batch, transfer(batch));
  }
  batches_.clear();
  // What remains moves nothing: failures, empty groups, and barriers, which thus come last.
  for (const OperationPtr& operation : operations) {
    if (!operation->done) complete_(operation);
  }
}

void Executor::allocate_gathered(std::span<const OperationPtr> operations) {
  std::vector<Operation*> gathers;
  std::vector<std::int64_t> own_rows;
  for (const OperationPtr& operation : operations) {
    if (operation->kind != Kind::kAllgather || operation->error) continue;
    gathers.push_back(operation.get());
    own_rows.push_back(operation->inputs[0].shape[0]);
  }
  if (gathers.empty()) return;

  const std::vector<std::string> rows_by_rank =
      exchange(context_, std::as_bytes(std::span(own_rows)));
  gathered_counts_.clear();
  for (std::size_t i = 0; i < gathers.size(); ++i) {
    const TensorView& input = gathers[i]->inputs[0];
    std::vector<std::int64_t> shape = input.shape;
    std::size_t row_length = 1;
    for (const std::int64_t extent : std::span(shape).subspan(1)) row_length *= std::size_t(extent);
    shape[0] = 0;
    for (const std::string& block : rows_by_rank) {
      std::int64_t rows = 0;
      std::memcpy(&rows, block.data() + i * sizeof rows, sizeof rows);
      gathered_counts_[gathers[i]].push_back(std::size_t(rows) * row_length);
      shape[0] += rows;
    }
    gathers[i]->outputs = only(TensorView::allocate(input.dtype, std::move(shape)));
  }
}

Route Executor::transfer(const Batch& batch) {
  const Operation& first = batch.first();
  if (first.kind == Kind::kAllgather) return gather(batch);
  if (first.kind == Kind::kBroadcast) {
    return broadcast(context_, first.root, inputs_of(batch), outputs_of(batch));
  }
  return allreduce(context_, reduction_of(batch, context_.topology.size()), inputs_of(batch),
                   outputs_of(batch));
}

Route Executor::gather(const Batch& batch) {
  std::vector blocks(context_.topology.size(), Fused(batch.dtype()));
  for (const Member& member : batch.members) {
    auto* next = static_cast<std::byte*>(member.output().data);
    const std::vector<std::size_t>& counts = gathered_counts_.at(member.operation.get());
    for (std::size_t rank = 0; rank < blocks.size(); ++rank) {
      blocks[rank].append(next, counts[rank]);
      next += counts[rank] * blocks[rank].element();
    }
  }
  return allgather(context_, inputs_of(batch), blocks);
}

void Executor::finish(const Batch& batch, Route route) {
  observer_.on_transfer_end(batch, route);
  for (const auto& [operation, index] : batch.members) {
    if (++operation->finished_tensors == operation->outputs.size()) complete_(operation);
  }
}

}  // namespace ringfuse
