#pragma once

#include <cstddef>
#include <span>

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

ChunkTask ring_allreduce(Wire& wire, Chunk chunk);
ChunkTask butterfly_allreduce(Wire& wire, Chunk chunk, bool halving);
ChunkTask direct_allreduce(Wire& wire, Chunk chunk);

}  // namespace ringfuse
