#pragma once

#include <sys/types.h>

#include <filesystem>
#include <vector>

namespace ringfuse {

// This process's parent, that one's, and so on.
std::vector<pid_t> ancestors();

// The cores' worth of time that its control groups allow, of version 1 or 2, or infinity.
double cpu_quota(const std::filesystem::path& root = "/");

}  // namespace ringfuse
