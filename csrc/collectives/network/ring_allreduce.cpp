// 2(p - 1) steps, and 2S(p - 1)/p bytes sent by each rank, all to one neighbour.
#include <array>

#include "collectives/network/network_allreduce.h"

namespace ringfuse {

ChunkTask ring_allreduce(Wire& wire, std::vector<Chunk> parts) {
  const int me = wire.index();
  const int last_step = wire.size() - 2;
  const auto part = [&](int place) -> const Chunk& { return parts[wire.wrap(place)]; };

  for (int step = 0; step <= last_step; ++step) {
    const Chunk& in = part(me - step - 1);
    const Chunk& out = part(me - step);
    wire.receive(me - 1, in.bytes(in.inbox, in.all()));
    wire.send(me + 1, out.bytes(step == 0 ? out.input : out.output, out.all()));
    co_await WaitAll();
    const std::array<const std::byte*, 2> sources{in.inbox, in.input};
    reduce(step == last_step ? in.reduction : in.reduction.partial(), sources, in.output, in.count);
  }
  for (int step = 0; step <= last_step; ++step) {
    const Chunk& in = part(me - step);
    const Chunk& out = part(me - step + 1);
    wire.receive(me - 1, in.bytes(in.output, in.all()));
    wire.send(me + 1, out.bytes(out.output, out.all()));
    co_await WaitAll();
  }
}

}  // namespace ringfuse
