#pragma once

#include <string>
#include <vector>

#include "core/settings.h"
#include "ringfuse/membership.h"

// What a rank asks of the launcher, through the agent on its host. `agent` names the agent's
// socket.
namespace ringfuse {

// Empty if the agent has gone.
std::string fetch_job_secret(const std::string& agent);

// Says that an operation failed because of another rank, so that this one is not taken for the
// cause.
void report_peer_failure(const std::string& agent, bool peer_is_silent);

// `members` are the launcher's ranks that take part, and `own_rank` is among them.
Rendezvous agent_rendezvous(const std::string& agent, int own_rank, const std::vector<int>& members,
                            Duration patience);

}  // namespace ringfuse
