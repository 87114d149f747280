#include <algorithm>
#include <bit>
#include <cmath>

#include "collectives/collectives.h"
#include "collectives/host/host_steps.h"
#include "collectives/network/network_allreduce.h"
#include "collectives/network/pipeline.h"
#include "core/dtype.h"

namespace ringfuse {
namespace {

// How a batch is cut into chunks. In a ring, where an element's sum starts decides its rounding. So
// that this does not depend on the pacing, the batch is first cut into a stripe for each member,
// and a chunk has a slice of each stripe.
class Cut {
 public:
  // `shards` ranks of a host share each slice.
  Cut(const Context& context, Algorithm algorithm, int members, const Fused& batch, int shards = 1)
      : all_(batch.all()), stripes_(algorithm == Algorithm::kRing ? members : 1), shards_(shards) {
    const std::size_t most = chunk_bytes(algorithm, context.pacing, members) / batch.element();
    const std::size_t for_each = std::clamp<std::size_t>(
        most / members, 1, divide_up(batch.count(), std::size_t(members) * shards));
    length_ = for_each * members / stripes_;
    bytes_ = length_ * batch.element();
  }

  [[nodiscard]] int stripes() const { return stripes_; }
  [[nodiscard]] std::size_t chunks() const {
    return divide_up(all_.part(0, stripes_).count, length_ * shards_);
  }
  [[nodiscard]] Range range(std::size_t chunk, int stripe) const {
    return all_.part(stripe, stripes_).slice(chunk, length_ * shards_);
  }

  // A lane has a slot for each stripe, and then the inbox.
  [[nodiscard]] std::size_t lane_bytes() const { return (stripes_ + 1) * bytes_; }
  [[nodiscard]] std::byte* slot(std::byte* lane, int stripe) const {
    return lane + stripe * bytes_;
  }
  [[nodiscard]] std::byte* inbox(std::byte* lane) const { return slot(lane, stripes_); }

 private:
  Range all_;
  int stripes_;
  int shards_;
  std::size_t length_;
  std::size_t bytes_;
};

ChunkTask launch(Algorithm algorithm, Wire& wire, std::vector<Chunk> stripes) {
  if (algorithm == Algorithm::kRing) return ring_allreduce(wire, std::move(stripes));
  if (algorithm == Algorithm::kDirect) return direct_allreduce(wire, stripes[0]);
  return butterfly_allreduce(wire, stripes[0], algorithm == Algorithm::kHalvingDoubling);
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
  const Cut cut(context, algorithm, team.size(), input);
  Pipeline{
      .chunks = cut.chunks(),
      .lane_bytes = cut.lane_bytes(),
      .launch =
          [&](std::size_t chunk, Wire& wire, std::byte* lane) {
            std::vector<Chunk> stripes(cut.stripes());
            for (int stripe = 0; stripe < cut.stripes(); ++stripe) {
              const Range range = cut.range(chunk, stripe);
              std::byte* slot = cut.slot(lane, stripe);
              stripes[stripe] = {reduction, range.count, input.read(range, slot),
                                 output.prepare(range, slot), cut.inbox(lane)};
            }
            return launch(algorithm, wire, std::move(stripes));
          },
      .finish =
          [&](std::size_t chunk, std::byte* lane) {
            for (int stripe = 0; stripe < cut.stripes(); ++stripe) {
              output.commit(cut.range(chunk, stripe), cut.slot(lane, stripe));
            }
          },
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
  const Levels levels(reduction, topology);
  const Cut cut(context, algorithm, topology.host_count(), input, shards);
  Pipeline{
      .chunks = cut.chunks(),
      .lane_bytes = cut.lane_bytes(),
      .launch =
          [&](std::size_t chunk, Wire& wire, std::byte* lane) {
            std::vector<Chunk> stripes(cut.stripes());
            for (int stripe = 0; stripe < cut.stripes(); ++stripe) {
              const Range range = cut.range(chunk, stripe);
              std::byte* slot = cut.slot(lane, stripe);
              host_reduce_scatter(context, levels.within, input, range, shards, slot);
              stripes[stripe] = {levels.between, range.part(context.host.index(), shards).count,
                                 slot, slot, cut.inbox(lane)};
            }
            return team.includes_me() ? launch(algorithm, wire, std::move(stripes)) : ChunkTask();
          },
      .finish =
          [&](std::size_t chunk, std::byte* lane) {
            for (int stripe = 0; stripe < cut.stripes(); ++stripe) {
              host_allgather(context, cut.slot(lane, stripe), cut.range(chunk, stripe), shards,
                             output);
            }
          },
  }
      .run(context, team);
}

}  // namespace

Levels::Levels(const Reduction& reduction, const Topology& topology)
    : within(reduction.partial()), between(reduction) {
  within.divisor = headroom_for(reduction, topology);
  between.scale *= within.divisor;
}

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
