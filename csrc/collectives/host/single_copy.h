#pragma once

#include <span>

#include "collectives/context.h"
#include "collectives/fused.h"

namespace ringfuse {

// On one host, each rank reads `incoming[r]` straight from rank r's memory. `outgoing` has a block
// for each rank, or one for all. `block_bytes` is their rough size, and the same on all ranks.
// Returns false on all ranks if that would not pay, a block is not one dense run, or the kernel
// refuses. The outputs may then hold anything.
bool try_single_copy(Context& context, std::size_t block_bytes, std::span<const Fused> outgoing,
                     std::span<const Fused> incoming);

}  // namespace ringfuse
