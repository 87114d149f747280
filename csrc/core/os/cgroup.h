#pragma once

#include <filesystem>

// The tightest limits that this process's control groups set, of version 1 or 2, or infinity.
namespace ringfuse {

// In cores' worth of time.
double cpu_quota(const std::filesystem::path& root = "/");
// In bytes.
double memory_quota(const std::filesystem::path& root = "/");

}  // namespace ringfuse
