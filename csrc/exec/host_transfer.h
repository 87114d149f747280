#pragma once

#include "collectives/algorithm.h"
#include "collectives/fused.h"
#include "ops/plan.h"

namespace ringfuse {

Fused inputs_of(const Batch& batch);
Fused outputs_of(const Batch& batch);

// Runs a batch of tensors in host memory. Collective.
Route transfer_on_host(Context& context, const Batch& batch);

}  // namespace ringfuse
