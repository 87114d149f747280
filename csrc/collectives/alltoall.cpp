// Alltoall and reducescatter. In both, each rank sends a block straight to each other rank; they
// differ in what the receiver does with the slices as they come.
#include <algorithm>
#include <functional>

#include "collectives/collectives.h"
#include "collectives/host/host_steps.h"
#include "collectives/host/single_copy.h"
#include "collectives/network/pipeline.h"
#include "kernels/copy.h"

namespace ringfuse {
namespace {

struct Exchange {
  std::span<const Fused> outgoing;
  std::function<std::size_t(int rank)> incoming_count;
  std::size_t longest;
  // Gets slice `index` of every rank's block in `context.sources`.
  std::function<void(std::size_t index, std::size_t length)> take;

  [[nodiscard]] std::size_t element() const { return outgoing[0].element(); }
};

void exchange_in_windows(Context& context, const Exchange& exchange) {
  HostGroup& host = context.host;
  const std::size_t share = std::min(kSliceBytes, kWindowBytes / host.size() / kApart * kApart);
  const std::size_t length = share / exchange.element();
  context.sources.resize(host.size());
  for (std::size_t index = 0; index < divide_up(exchange.longest, length); ++index) {
    for (int peer = 0; peer < host.size(); ++peer) {
      const Fused& block = exchange.outgoing[peer];
      const Range slice = block.all().slice(index, length);
      std::byte* slot = host.window() + peer * share;
      if (peer == host.index()) {
        context.sources[peer] = block.read(slice, slot);
      } else {
        block.gather(slice, slot);
      }
    }
    host.barrier();
    for (int peer = 0; peer < host.size(); ++peer) {
      if (peer != host.index()) context.sources[peer] = host.shown_by(peer) + host.index() * share;
    }
    exchange.take(index, length);
    for (int peer = 0; peer < host.size(); ++peer) {
      if (peer == host.index()) continue;
      const std::size_t count = Range{0, exchange.incoming_count(peer)}.slice(index, length).count;
      hand_back_lines(host.shown_by(peer) + host.index() * share, count * exchange.element());
    }
  }
}

// The lane has a slot for each rank's incoming slice, and then one for each outgoing slice.
ChunkTask exchange_slices(Wire& wire, const Team& team, const Exchange& exchange, std::size_t index,
                          std::size_t length, std::byte* lane) {
  const auto slot = [&](int place) { return lane + place * length * exchange.element(); };
  const int me = team.ranks[team.index];
  for (int distance = 1; distance < team.size(); ++distance) {
    const int sender = team.ranks[wire.wrap(team.index - distance)];
    const Range incoming = Range{0, exchange.incoming_count(sender)}.slice(index, length);
    wire.receive(team.index - distance, {slot(sender), incoming.count * exchange.element()});

    const Fused& block = exchange.outgoing[team.ranks[wire.wrap(team.index + distance)]];
    const Range outgoing = block.all().slice(index, length);
    wire.send(team.index + distance, {block.read(outgoing, slot(team.size() + distance)),
                                      outgoing.count * exchange.element()});
  }
  exchange.outgoing[me].gather(exchange.outgoing[me].all().slice(index, length), slot(me));
  co_await WaitAll();
}

void exchange_over_network(Context& context, const Exchange& exchange) {
  const Team& team = context.topology.everyone();
  const std::size_t length =
      std::min(exchange.longest, context.pacing.message_for(team.size()) / exchange.element());
  const std::size_t bytes = length * exchange.element();
  Pipeline{
      .chunks = divide_up(exchange.longest, length),
      .lane_bytes = 2 * bytes * team.size(),
      .launch =
          [&](std::size_t index, Wire& wire, std::byte* lane) {
            return exchange_slices(wire, team, exchange, index, length, lane);
          },
      .finish =
          [&](std::size_t index, const std::byte* lane) {
            context.sources.resize(team.size());
            for (int rank = 0; rank < team.size(); ++rank) {
              context.sources[rank] = lane + rank * bytes;
            }
            exchange.take(index, length);
          },
  }
      .run(context, team);
}

Route run(Context& context, const Exchange& exchange) {
  const Route route = choose_alltoall(context);
  if (exchange.longest > 0)
    (route.uses_network() ? exchange_over_network : exchange_in_windows)(context, exchange);
  return route;
}

}  // namespace

Route alltoall(Context& context, std::span<const Fused> inputs, std::span<const Fused> outputs,
               std::size_t longest) {
  if (choose_alltoall(context).algorithm == Algorithm::kOneShot &&
      try_single_copy(context, longest * inputs[0].element(), inputs, outputs)) {
    return {Algorithm::kSingleCopy};
  }
  const auto take = [&](std::size_t index, std::size_t length) {
    for (std::size_t rank = 0; rank < outputs.size(); ++rank) {
      outputs[rank].scatter(outputs[rank].all().slice(index, length), context.sources[rank]);
    }
  };
  return run(context, {inputs, [&](int rank) { return outputs[rank].count(); }, longest, take});
}

Route reducescatter(Context& context, const Reduction& reduction, std::span<const Fused> inputs,
                    const Fused& output) {
  const auto take = [&](std::size_t index, std::size_t length) {
    reduce_sources(context, reduction, output.all().slice(index, length), output);
  };
  const std::size_t longest = std::ranges::max_element(inputs, {}, &Fused::count)->count();
  return run(context, {inputs, [&](int /*rank*/) { return output.count(); }, longest, take});
}

}  // namespace ringfuse
