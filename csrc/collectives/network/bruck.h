#pragma once

#include <cstddef>
#include <span>

#include "transport/wire.h"

namespace ringfuse {

// An allgather in log2(p) steps, for any p. `blocks` starts with this rank's block, and ends up
// with those of the places after it, in order and wrapping around: the block of place
// `index + k` lies from `offsets[k]` to `offsets[k + 1]`.
inline ChunkTask bruck_allgather(Wire& wire, std::byte* blocks,
                                 std::span<const std::size_t> offsets) {
  for (int have = 1; have < wire.size(); have *= 2) {
    const int fresh = std::min(have, wire.size() - have);
    wire.receive(wire.index() + have, {blocks + offsets[have], blocks + offsets[have + fresh]});
    wire.send(wire.index() - have, {blocks, offsets[fresh]});
    co_await WaitAll();
  }
}

}  // namespace ringfuse
