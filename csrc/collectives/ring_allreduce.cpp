// 2(p - 1) steps, and 2S(p - 1)/p bytes sent by each rank, all to one neighbour.
#include <array>

#include "collectives/network_allreduce.h"

namespace ringfuse {

ChunkTask ring_allreduce(Wire& wire, Chunk chunk) {
  const int me = wire.index();
  const int last_step = wire.size() - 2;
  const auto part = [&](int place) { return chunk.all().part(wire.wrap(place), wire.size()); };

  for (int step = 0; step <= last_step; ++step) {
    const Range arriving = part(me - step - 1);
    wire.receive(me - 1, chunk.bytes(chunk.inbox, {0, arriving.count}));
    wire.send(me + 1, chunk.bytes(step == 0 ? chunk.input : chunk.output, part(me - step)));
    co_await WaitAll();
    const std::array<const std::byte*, 2> sources{chunk.inbox,
                                                  chunk.bytes(chunk.input, arriving).data()};
    reduce(step == last_step ? chunk.reduction : chunk.reduction.partial(), sources,
           chunk.bytes(chunk.output, arriving).data(), arriving.count);
  }
  for (int step = 0; step <= last_step; ++step) {
    wire.receive(me - 1, chunk.bytes(chunk.output, part(me - step)));
    wire.send(me + 1, chunk.bytes(chunk.output, part(me - step + 1)));
    co_await WaitAll();
  }
}

}  // namespace ringfuse
