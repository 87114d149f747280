#pragma once

#include <span>
#include <string>
#include <vector>

#include "collectives/algorithm.h"
#include "collectives/context.h"
#include "collectives/fused.h"

namespace ringfuse {

// Every rank makes the same calls in the same order; they block, and return the route they took.

Route allreduce(Context& context, const Reduction& reduction, const Fused& input,
                const Fused& output);

Route broadcast(Context& context, int root, const Fused& input, const Fused& output);

// `outputs[r]` receives rank r's input.
Route allgather(Context& context, const Fused& input, std::span<const Fused> outputs);

// Every rank's bytes, by rank. They may differ in length.
std::vector<std::string> exchange(Context& context, std::span<const std::byte> mine);

}  // namespace ringfuse
