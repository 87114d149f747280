#pragma once

#include "collectives/context.h"
#include "collectives/fused.h"
#include "kernels/reduce.h"

// An allreduce of tensors that lie in the host's heap on every rank. Each rank reduces one part
// straight from all inputs into all outputs: two barriers, whatever the size.
namespace ringfuse {

// If all of this rank's tensors are in the heap, writes their places to its window and says so.
bool show_places(Context& context, const Fused& input, const Fused& output);

// After a barrier before which every rank did that.
void zero_copy_allreduce(Context& context, const Reduction& reduction, const Fused& input,
                         const Fused& output);

}  // namespace ringfuse
