#include <algorithm>
#include <bit>
#include <cmath>

#include "collectives/collectives.h"
#include "collectives/host_steps.h"
#include "collectives/network_allreduce.h"
#include "collectives/pipeline.h"
#include "core/dtype.h"

namespace ringfuse {
namespace {

// The elements in a chunk: as many for each member, and no more than cover `count`.
std::size_t chunk_length(const Context& context, Algorithm algorithm, int members,
                         std::size_t element, std::size_t count) {
  const std::size_t most = std::max<std::size_t>(
      1, chunk_bytes(algorithm, context.costs.pacing, members) / element / members);
  return std::min(most, divide_up(count, members)) * members;
}

ChunkTask launch(Algorithm algorithm, Wire& wire, const Chunk& chunk) {
  if (algorithm == Algorithm::kRing) return ring_allreduce(wire, chunk);
  if (algorithm == Algorithm::kDirect) return direct_allreduce(wire, chunk);
  return butterfly_allreduce(wire, chunk, algorithm == Algorithm::kHalvingDoubling);
}

void alone(Context& context, const Reduction& reduction, const Fused& input, const Fused& output) {
  std::byte* spare = context.spare();
  if (reduction.scale == 1) return input.copy_to(output, spare, kSliceBytes);
  for (const Range slice : input.all().slices(kSliceBytes / input.element())) {
    context.sources.assign(1, input.read(slice, spare));
    reduce_sources(context, reduction, slice, output);
  }
}

void over_all_ranks(Context& context, Algorithm algorithm, const Reduction& reduction,
                    const Fused& input, const Fused& output) {
  const Team& team = context.topology.everyone();
  const std::size_t length =
      chunk_length(context, algorithm, team.size(), input.element(), input.count());
  const std::size_t bytes = length * input.element();
  const auto range_of = [&](std::size_t chunk) { return input.all().slice(chunk, length); };
  Pipeline{
      .chunks = divide_up(input.count(), length),
      .most_lanes = context.costs.pacing.lanes,
      .lane_bytes = 2 * bytes,
      .launch =
          [&](std::size_t chunk, Wire& wire, std::byte* lane) {
            const Range range = range_of(chunk);
            return launch(algorithm, wire,
                          {reduction, range.count, input.read(range, lane),
                           output.prepare(range, lane), lane + bytes});
          },
      .finish = [&](std::size_t chunk, std::byte* lane) { output.commit(range_of(chunk), lane); },
  }
      .run(context, team);
}

// A host's sum of 16-bit floats may overflow although the average fits. It then travels divided
// by this power of two, which loses no bits above the subnormals.
int headroom_for(const Reduction& reduction, const Topology& topology) {
  const bool shrinks = std::abs(reduction.scale) < reduction.divisor;
  if (!is_half(reduction.dtype) || reduction.op != ReduceOp::kSum || !shrinks) return 1;
  return int(std::bit_ceil(unsigned(topology.largest_host())));
}

// Each chunk is reduced within the host into shards, each shard is reduced between hosts by the
// ranks that own it, and the host gathers the shards again.
void in_two_levels(Context& context, Algorithm algorithm, const Reduction& reduction,
                   const Fused& input, const Fused& output) {
  const Topology& topology = context.topology;
  const bool sharded = algorithm != Algorithm::kRecursiveDoubling;
  const int shards = sharded ? topology.smallest_host() : 1;
  const Team& team = sharded ? topology.counterparts() : topology.leaders();

  Reduction within = reduction.partial();
  Reduction between = reduction;
  within.divisor = headroom_for(reduction, topology);
  between.scale *= within.divisor;

  const std::size_t shard = chunk_length(context, algorithm, topology.host_count(), input.element(),
                                         divide_up(input.count(), shards));
  const std::size_t bytes = shard * input.element();
  const auto range_of = [&](std::size_t chunk) { return input.all().slice(chunk, shard * shards); };
  Pipeline{
      .chunks = divide_up(input.count(), shard * shards),
      .most_lanes = context.costs.pacing.lanes,
      .lane_bytes = 2 * bytes,
      .launch =
          [&](std::size_t chunk, Wire& wire, std::byte* lane) {
            host_reduce_scatter(context, within, input, range_of(chunk), shards, lane);
            if (!team.includes_me()) return ChunkTask();
            const std::size_t count = range_of(chunk).part(context.host.index(), shards).count;
            return launch(algorithm, wire, {between, count, lane, lane, lane + bytes});
          },
      .finish =
          [&](std::size_t chunk, std::byte* lane) {
            host_allgather(context, lane, range_of(chunk), shards, output);
          },
  }
      .run(context, team);
}

}  // namespace

Route allreduce(Context& context, const Reduction& reduction, const Fused& input,
                const Fused& output) {
  return allreduce(context, choose_allreduce(context, reduction, input.bytes()), reduction, input,
                   output);
}

Route allreduce(Context& context, Route route, const Reduction& reduction, const Fused& input,
                const Fused& output) {
  if (input.count() == 0) return route;
  if (route.algorithm == Algorithm::kCopy) {
    alone(context, reduction, input, output);
  } else if (route.algorithm == Algorithm::kOneShot) {
    one_shot_allreduce(context, reduction, input, output);
  } else if (route.algorithm == Algorithm::kTwoShot) {
    route.algorithm = two_shot_allreduce(context, reduction, input, output);
  } else if (route.two_level) {
    in_two_levels(context, route.algorithm, reduction, input, output);
  } else {
    over_all_ranks(context, route.algorithm, reduction, input, output);
  }
  return route;
}

}  // namespace ringfuse
