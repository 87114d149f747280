// Two steps of p - 1 messages, and the ring's 2S(p - 1)/p bytes. Each part's owner sees every
// rank's values, so it can accumulate in a wide type and round once; a ring rounds at each hop.
#include <vector>

#include "collectives/network/network_allreduce.h"

namespace ringfuse {

ChunkTask direct_allreduce(Wire& wire, Chunk chunk) {
  const int me = wire.index();
  const auto part = [&](int place) { return chunk.all().part(wire.wrap(place), wire.size()); };
  const Range mine = part(me);

  std::vector<const std::byte*> sources(wire.size());
  sources[me] = chunk.bytes(chunk.input, mine).data();
  for (int distance = 1; distance < wire.size(); ++distance) {
    const int sender = wire.wrap(me - distance);
    const std::span slot = chunk.bytes(chunk.inbox, {sender * mine.count, mine.count});
    sources[sender] = slot.data();
    wire.receive(sender, slot);
    wire.send(me + distance, chunk.bytes(chunk.input, part(me + distance)));
  }
  co_await WaitAll();
  reduce(chunk.reduction, sources, chunk.bytes(chunk.output, mine).data(), mine.count);

  for (int distance = 1; distance < wire.size(); ++distance) {
    wire.receive(me - distance, chunk.bytes(chunk.output, part(me - distance)));
    wire.send(me + distance, chunk.bytes(chunk.output, mine));
  }
  co_await WaitAll();
}

}  // namespace ringfuse
