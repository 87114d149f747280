#pragma once

#include <cstddef>

#include "collectives/algorithm.h"
#include "collectives/context.h"
#include "collectives/fused.h"
#include "kernels/reduce.h"

// The steps that ranks of one host take through their shared windows.
namespace ringfuse {

// Each rank shows its input, which fits a window, and reduces all of them itself. One barrier; a
// rank reads S(p - 1) bytes from its peers.
void one_shot_allreduce(Context& context, const Reduction& reduction, const Fused& input,
                        const Fused& output);

// Each rank reduces one part, and writes the result over the values that it read. A cache line so
// goes to one peer and comes back, and is never shared. Between cores with no common cache that is
// more than twice as fast as one-shot, even for two ranks. Two barriers a slice; a rank reads
// 2S(p - 1)/p bytes that its peers wrote. Tensors that are in the heap on all ranks skip the
// windows: the result says which way they went.
Algorithm two_shot_allreduce(Context& context, const Reduction& reduction, const Fused& input,
                             const Fused& output);

// Reduces `range` from `context.sources`, one a local rank, into `output`.
void reduce_sources(Context& context, const Reduction& reduction, Range range, const Fused& output);

// Copies what another rank shows at the start of its window, for all but itself.
void take_from_window(HostGroup& host, int peer, const Fused& output, Range range);

// `range` is cut into one part for each of the first `owners` local ranks. Only they use `part`.
void host_reduce_scatter(Context& context, const Reduction& reduction, const Fused& input,
                         Range range, int owners, std::byte* part);
void host_allgather(Context& context, const std::byte* part, Range range, int owners,
                    const Fused& output);

// Copies `range` of `data` from the local rank `source` to the others.
void host_broadcast(Context& context, int source, const Fused& data, Range range);

}  // namespace ringfuse
