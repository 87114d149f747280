#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "collectives/topology.h"
#include "core/range.h"
#include "kernels/reduce.h"
#include "transport/wire.h"

namespace ringfuse {

// One dense chunk to reduce over a team of two or more. `output` may be `input`.
struct Chunk {
  Reduction reduction;
  std::size_t count;
  const std::byte* input;
  std::byte* output;
  std::byte* inbox;  // Room for `count` elements, rounded up to a multiple of the team's size.

  [[nodiscard]] Range all() const { return {0, count}; }

  template <class Byte>
  std::span<Byte> bytes(Byte* base, Range range) const {
    const std::size_t element = size_of(reduction.dtype);
    return {base + range.begin * element, range.count * element};
  }
};

// Takes a chunk for each member, whose sum starts there. They share an inbox.
ChunkTask ring_allreduce(Wire& wire, std::vector<Chunk> parts);
ChunkTask butterfly_allreduce(Wire& wire, Chunk chunk, bool halving);
ChunkTask direct_allreduce(Wire& wire, Chunk chunk);

// The bits that a butterfly gives, from every member's values at hand. It overwrites those.
void reduce_as_butterfly(const Reduction& reduction, std::span<std::byte* const> values,
                         std::byte* result, std::size_t count);

// What each level of a two-level allreduce computes.
struct Levels {
  Levels(const Reduction& reduction, const Topology& topology);

  Reduction within;
  Reduction between;
};

}  // namespace ringfuse
