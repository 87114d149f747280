// A small tensor goes straight to the root. A large one is reduced in shards, which the root then
// gathers: each rank sends S bytes, and the root receives less than 2S however many there are.
#include "collectives/collectives.h"

namespace ringfuse {
namespace {

constexpr std::size_t kShardBytes = std::size_t{1} << 20;

}  // namespace

Route reduce_to(Context& context, int root, const Reduction& reduction, const Fused& input,
                const Fused& output) {
  const int size = context.topology.size();
  const int me = context.topology.rank();
  const Fused nothing(input.dtype());
  std::vector outgoing(size, nothing);
  if (size <= 2 || input.bytes() * size <= kSliceBytes) {
    outgoing[root] = input;
    return reducescatter(context, reduction, outgoing, me == root ? output : nothing);
  }
  Route route{};
  std::vector shards(size, nothing);
  std::vector incoming(size, nothing);
  for (const Range slice : input.all().slices(size * kShardBytes / input.element())) {
    for (int rank = 0; rank < size; ++rank) {
      shards[rank] = input.part(slice.part(rank, size));
      if (me == root) incoming[rank] = output.part(slice.part(rank, size));
    }
    Fused& own = outgoing[root] = nothing;
    own.append(context.shards.reserve(shards[0].bytes()), shards[me].count());
    route = reducescatter(context, reduction, shards, own);
    alltoall(context, outgoing, incoming, shards[0].count());
  }
  return route;
}

}  // namespace ringfuse
