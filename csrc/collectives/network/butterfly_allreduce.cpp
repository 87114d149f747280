// Partners are 1, 2, 4... places apart. Recursive doubling swaps the whole chunk: log2(p) steps of
// S bytes. Halving-doubling swaps half of what is left, and then goes back with the results: twice
// the steps, but the ring's 2S(p - 1)/p bytes. Ranks beyond a power of two are another's guests.
#include <array>
#include <bit>
#include <vector>

#include "collectives/network/network_allreduce.h"

namespace ringfuse {

ChunkTask butterfly_allreduce(Wire& wire, Chunk chunk, bool halving) {
  const int me = wire.index();
  const int core = int(std::bit_floor(unsigned(wire.size())));
  const std::byte* total = chunk.input;
  Range kept = chunk.all();
  // Both partners put the lower one's values first, so that they get the same bits.
  const auto absorb = [&](int partner, const Reduction& reduction) {
    std::array<const std::byte*, 2> sources{chunk.bytes(total, kept).data(), chunk.inbox};
    if (partner < me) std::swap(sources[0], sources[1]);
    reduce(reduction, sources, chunk.bytes(chunk.output, kept).data(), kept.count);
    total = chunk.output;
  };

  if (me >= core) {
    wire.send(me - core, chunk.bytes(chunk.input, kept));
    co_await WaitAll();
    wire.receive(me - core, chunk.bytes(chunk.output, kept));
    co_await WaitAll();
    co_return;
  }
  const bool has_guest = me + core < wire.size();
  if (has_guest) {
    wire.receive(me + core, chunk.bytes(chunk.inbox, kept));
    co_await WaitAll();
    absorb(me + core, chunk.reduction.partial());
  }
  std::vector<Range> given_away;
  for (int distance = 1; distance < core; distance *= 2) {
    Range sent = kept;
    if (halving) {
      const std::size_t side = (me & distance) == 0 ? 0 : 1;
      sent = given_away.emplace_back(kept.part(1 - side, 2));
      kept = kept.part(side, 2);
    }
    wire.receive(me ^ distance, chunk.bytes(chunk.inbox, {0, kept.count}));
    wire.send(me ^ distance, chunk.bytes(total, sent));
    co_await WaitAll();
    absorb(me ^ distance, 2 * distance == core ? chunk.reduction : chunk.reduction.partial());
  }
  for (int distance = core / 2; !given_away.empty(); distance /= 2) {
    const Range theirs = given_away.back();
    given_away.pop_back();
    wire.receive(me ^ distance, chunk.bytes(chunk.output, theirs));
    wire.send(me ^ distance, chunk.bytes(chunk.output, kept));
    co_await WaitAll();
    kept = {std::min(kept.begin, theirs.begin), kept.count + theirs.count};
  }
  if (has_guest) {
    wire.send(me + core, chunk.bytes(total, kept));
    co_await WaitAll();
  }
}

void reduce_as_butterfly(const Reduction& reduction, std::span<std::byte* const> values,
                         std::byte* result, std::size_t count) {
  const std::size_t core = std::bit_floor(values.size());
  const auto pair = [&](std::size_t first, std::size_t distance) {
    return std::array<const std::byte*, 2>{values[first], values[first + distance]};
  };
  for (std::size_t at = 0; at + core < values.size(); ++at) {
    reduce(reduction.partial(), pair(at, core), values[at], count);
  }
  for (std::size_t distance = 1; 2 * distance < core; distance *= 2) {
    for (std::size_t at = 0; at < core; at += 2 * distance) {
      reduce(reduction.partial(), pair(at, distance), values[at], count);
    }
  }
  reduce(reduction, pair(0, core / 2), result, count);
}

}  // namespace ringfuse
