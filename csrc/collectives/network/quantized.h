#pragma once

#include <span>

#include "collectives/algorithm.h"
#include "collectives/network/shard.h"

// Sums that are quantized between hosts, and exact within each. `reduction` is of float32.
namespace ringfuse {

// One for each host, which adds it. Two hosts both add all of a single one.
std::size_t allreduce_shards(const Topology& topology);

Route quantized_allreduce(Context& context, Codec codec, const Reduction& reduction,
                          std::span<Shard> shards);

// With a shard for each rank. Only this rank's has its output written.
Route quantized_reducescatter(Context& context, Codec codec, const Reduction& reduction,
                              std::span<const Shard> shards);

}  // namespace ringfuse
