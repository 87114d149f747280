#pragma once

#include <string>

#include "diagnostics/account.h"
#include "diagnostics/call.h"

namespace ringfuse {

// A rank, and the call that it waits in.
struct Side {
  const Account& account;
  const Call& call;
};

// Says why two ranks wait for each other in different calls. A skipped call and a changed order
// have the same past, so what tells them apart is in the source.
std::string explain_divergence(const Side& usual, const Side& odd);

}  // namespace ringfuse
