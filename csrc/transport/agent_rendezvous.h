#pragma once

#include <string>
#include <vector>

#include "ringfuse/membership.h"

namespace ringfuse {

// Through the agent of `ringfuse run` on this host, which listens on the Unix socket `address`.
// `members` are the launcher's ranks that meet, and `own_rank` is among them.
Rendezvous meet_through_agent(const std::string& address, const std::string& secret, int own_rank,
                              const std::vector<int>& members);

}  // namespace ringfuse
