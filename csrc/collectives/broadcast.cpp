#include <algorithm>

#include "collectives/collectives.h"
#include "collectives/host/host_steps.h"
#include "collectives/host/single_copy.h"
#include "collectives/network/pipeline.h"

namespace ringfuse {
namespace {

// p - 1 steps, but each rank sends each byte once, and chunks follow each other down the chain.
ChunkTask chain_broadcast(Wire& wire, int root, std::span<std::byte> chunk) {
  if (wire.index() != root) wire.receive(wire.index() - 1, chunk);
  co_await WaitAll();
  if (wire.wrap(wire.index() + 1) != root) wire.send(wire.index() + 1, chunk);
  co_await WaitAll();
}

// log2(p) steps: the ranks that have the chunk double in each.
ChunkTask tree_broadcast(Wire& wire, int root, std::span<std::byte> chunk) {
  const int place = wire.wrap(wire.index() - root);
  for (int have = 1; have < wire.size(); have *= 2) {
    if (place < have && place + have < wire.size()) wire.send(wire.index() + have, chunk);
    if (place >= have && place < 2 * have) wire.receive(wire.index() - have, chunk);
    co_await WaitAll();
  }
}

bool from_root_in_one_copy(Context& context, int root, const Fused& input, const Fused& output) {
  const Fused nothing(output.dtype());
  std::vector incoming(context.host.size(), nothing);
  incoming[root] = output;
  return try_single_copy(context, output.bytes(),
                         {context.host.index() == root ? &input : &nothing, 1}, incoming);
}

}  // namespace

Route broadcast(Context& context, int root, const Fused& input, const Fused& output) {
  const Topology& topology = context.topology;
  const Route route = choose_broadcast(context, output.bytes());
  if (route.algorithm == Algorithm::kOneShot &&
      from_root_in_one_copy(context, root, input, output)) {
    return {Algorithm::kSingleCopy};
  }
  if (topology.rank() == root) input.copy_to(output, context.spare(), kSliceBytes);
  // The root speaks for its own host, and a leader for each of the others.
  const std::vector<int>& local = topology.local().ranks;
  const auto local_root = std::find(local.begin(), local.end(), root);
  const int speaker = local_root == local.end() ? 0 : int(local_root - local.begin());
  if (!route.uses_network()) {
    host_broadcast(context, speaker, output, output.all());
    return route;
  }

  std::vector<int> speakers = topology.leaders().ranks;
  speakers[topology.host_of(root)] = root;
  const Team team = topology.team_of(std::move(speakers));
  const auto algorithm = route.algorithm == Algorithm::kTree ? tree_broadcast : chain_broadcast;
  const std::size_t message_bytes = context.pacing.relayed_message_for(team.size());
  const std::size_t length = message_bytes / output.element();
  const auto range_of = [&](std::size_t chunk) { return output.all().slice(chunk, length); };
  Pipeline{
      .chunks = divide_up(output.count(), length),
      .lane_bytes = message_bytes,
      .launch =
          [&](std::size_t chunk, Wire& wire, std::byte* lane) {
            if (!team.includes_me()) return ChunkTask();
            const Range range = range_of(chunk);
            std::byte* data = output.prepare(range, lane);
            if (topology.rank() == root) output.gather(range, data);
            return algorithm(wire, topology.host_of(root), {data, range.count * output.element()});
          },
      .finish =
          [&](std::size_t chunk, std::byte* lane) {
            if (team.includes_me()) output.commit(range_of(chunk), lane);
            host_broadcast(context, speaker, output, range_of(chunk));
          },
  }
      .run(context, team);
  return route;
}

}  // namespace ringfuse
