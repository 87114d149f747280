#include "exec/quantizer.h"

#include "collectives/network/quantized.h"
#include "core/hash.h"

namespace ringfuse {
namespace {

// For a program that never uses a name twice.
constexpr std::size_t kMostCounts = std::size_t{1} << 16;

// An owner's own values are rounded only once, so who owns a block must follow from its tensor.
void divide_among_hosts(const Member& member, std::uint64_t seed, std::span<Shard> shards) {
  const Range all{0, member.input().count()};
  const std::size_t length = divide_up(all.count, Codec::kBlock * shards.size()) * Codec::kBlock;
  for (std::size_t part = 0; part < shards.size(); ++part) {
    const Range range = all.slice(part, length);
    shards[(seed % shards.size() + part) % shards.size()].append(
        member.input(), range, member.output(), range.begin, Hash().add(seed).add(part).value());
  }
}

void divide_among_ranks(const Member& member, std::uint64_t seed, std::span<Shard> shards) {
  const std::vector<Range> ranges = member.outgoing(int(shards.size()));
  for (std::size_t rank = 0; rank < shards.size(); ++rank) {
    shards[rank].append(member.input(), ranges[rank], member.output(), 0,
                        Hash().add(seed).add(rank).value());
  }
}

}  // namespace

Route Quantizer::transfer(Context& context, const Batch& batch, Codec codec) {
  const Topology& topology = context.topology;
  const ReduceOptions& options = batch.first().options;
  const bool scatters = batch.first().traits().scatters;
  std::vector shards(scatters ? topology.size() : allreduce_shards(topology),
                     Shard(options.prescale));
  for (const Member& member : batch.members) {
    (scatters ? divide_among_ranks : divide_among_hosts)(member, seed_of(member), shards);
  }
  const Reduction reduction = reduction_for(options, DType::kFloat32, topology.size());
  return scatters ? quantized_reducescatter(context, codec, reduction, shards)
                  : quantized_allreduce(context, codec, reduction, shards);
}

void Quantizer::begin_epoch() {
  ++epoch_;
  uses_.clear();
}

std::uint64_t Quantizer::seed_of(const Member& member) {
  if (uses_.size() == kMostCounts) begin_epoch();
  Hash hash = Hash().add(member.operation->key).add(member.index);
  const std::uint64_t uses = member.operation->options.name.empty() ? 0 : uses_[hash.value()]++;
  return hash.add(epoch_).add(uses).value();
}

}  // namespace ringfuse
