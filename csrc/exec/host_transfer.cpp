#include "exec/host_transfer.h"

#include <stdexcept>

#include "collectives/collectives.h"

namespace ringfuse {
namespace {

Fused no_inputs_of(const Batch& batch) {
  const ReduceOptions& options = batch.first().options;
  return Fused(batch.wire_dtype(), options.prescale, options.op);
}

std::vector<Fused> outgoing_blocks(const Batch& batch, int size) {
  std::vector blocks(size, no_inputs_of(batch));
  for (const Member& member : batch.members) {
    const std::vector<Range> ranges = member.outgoing(size);
    for (int rank = 0; rank < size; ++rank) blocks[rank].append(member.input(), ranges[rank]);
  }
  return blocks;
}

std::vector<Fused> incoming_blocks(const Batch& batch, int size) {
  std::vector blocks(size, Fused(batch.dtype()));
  for (const Member& member : batch.members) {
    const std::vector<Range> ranges = member.incoming();
    for (int rank = 0; rank < size; ++rank) blocks[rank].append(member.output(), ranges[rank]);
  }
  return blocks;
}

Route run_adasum(Context& context, const Batch& batch) {
  std::vector<Range> tensors;
  for (const Member& member : batch.members) {
    tensors.push_back({tensors.empty() ? 0 : tensors.back().end(), member.input().count()});
  }
  return adasum(context, inputs_of(batch), outputs_of(batch), tensors,
                batch.first().options.postscale);
}

}  // namespace

Fused inputs_of(const Batch& batch) {
  Fused fused = no_inputs_of(batch);
  for (const Member& member : batch.members) fused.append(member.input());
  return fused;
}

Fused outputs_of(const Batch& batch) {
  Fused fused(batch.wire_dtype());
  for (const Member& member : batch.members) fused.append(member.output());
  return fused;
}

Route transfer_on_host(Context& context, const Batch& batch) {
  const Operation& first = batch.first();
  const int size = context.topology.size();
  switch (first.kind) {
    case Kind::kAllreduce:
      if (first.options.op == ReduceOp::kAdasum) return run_adasum(context, batch);
      return allreduce(context, batch.reduction(size), inputs_of(batch), outputs_of(batch));
    case Kind::kReducescatter:
      return reducescatter(context, batch.reduction(size), outgoing_blocks(batch, size),
                           outputs_of(batch));
    case Kind::kAllgather:
      return allgather(context, inputs_of(batch), incoming_blocks(batch, size));
    case Kind::kAlltoall:
    case Kind::kGather:
    case Kind::kScatter:
      return alltoall(context, outgoing_blocks(batch, size), incoming_blocks(batch, size),
                      std::size_t(first.longest_split) * row_length(first.inputs[0]));
    case Kind::kBroadcast:
      return broadcast(context, batch.root_in(context.job_ranks), inputs_of(batch),
                       outputs_of(batch));
    case Kind::kReduce:
      return reduce_to(context, batch.root_in(context.job_ranks), batch.reduction(size),
                       inputs_of(batch), outputs_of(batch));
    case Kind::kSend:
    case Kind::kRecv:
    case Kind::kBarrier:
    case Kind::kJoin:
      break;
  }
  throw std::logic_error(first.title() + " has no tensors to transfer");
}

}  // namespace ringfuse
