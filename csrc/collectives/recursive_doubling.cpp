// log2(p) steps of S bytes each, and two more steps if p is not a power of two.
#include <array>
#include <bit>

#include "collectives/network_allreduce.h"

namespace ringfuse {

Flight recursive_doubling_allreduce(Wire& wire, Chunk chunk) {
  const int me = wire.index();
  const int core = int(std::bit_floor(unsigned(wire.size())));
  const auto whole = [&](auto* base) { return chunk.bytes(base, chunk.all()); };
  const std::byte* total = chunk.input;
  // Both partners put the lower one's values first, so that they get the same bits.
  const auto absorb = [&](int partner, const Reduction& reduction) {
    std::array<const std::byte*, 2> sources{total, chunk.inbox};
    if (partner < me) std::swap(sources[0], sources[1]);
    reduce(reduction, sources, chunk.output, chunk.count);
    total = chunk.output;
  };

  if (me >= core) {
    wire.send(me - core, whole(chunk.input));
    co_await Settled();
    wire.receive(me - core, whole(chunk.output));
    co_await Settled();
    co_return;
  }
  const bool has_guest = me + core < wire.size();
  if (has_guest) {
    wire.receive(me + core, whole(chunk.inbox));
    co_await Settled();
    absorb(me + core, chunk.reduction.partial());
  }
  for (int distance = 1; distance < core; distance *= 2) {
    wire.receive(me ^ distance, whole(chunk.inbox));
    wire.send(me ^ distance, whole(total));
    co_await Settled();
    absorb(me ^ distance, 2 * distance == core ? chunk.reduction : chunk.reduction.partial());
  }
  if (has_guest) {
    wire.send(me + core, whole(total));
    co_await Settled();
  }
}

}  // namespace ringfuse
