#pragma once

#include <sys/types.h>

#include <vector>

namespace ringfuse {

// This process's parent, that one's, and so on.
std::vector<pid_t> ancestors();

}  // namespace ringfuse
