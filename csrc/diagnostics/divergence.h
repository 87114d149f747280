#pragma once

#include <string>

#include "diagnostics/call.h"
#include "diagnostics/rank_snapshot.h"

namespace ringfuse {

// A rank, and the call that it waits in.
struct Side {
  const RankSnapshot& snapshot;
  const Call& call;
};

// Says why two ranks wait for each other in different calls. A skipped call and a changed order
// have the same past, so what tells them apart is in the source.
std::string explain_divergence(const Side& usual, const Side& odd);

}  // namespace ringfuse
