#pragma once

#include <array>
#include <cstdio>
#include <string_view>

#include "core/text.h"

namespace ringfuse {

enum class LogLevel { kTrace, kDebug, kInfo, kWarning, kError, kFatal };

inline constexpr std::array<std::string_view, 6> kLogLevelNames{"trace",   "debug", "info",
                                                                "warning", "error", "fatal"};

struct Log {
  LogLevel threshold = LogLevel::kWarning;
  int rank = 0;

  template <class... Parts>
  void operator()(LogLevel level, const Parts&... parts) const {
    if (level < threshold) return;
    const std::string line = cat("ringfuse: rank ", rank, ": ", kLogLevelNames[std::size_t(level)],
                                 ": ", parts..., '\n');
    std::fputs(line.c_str(), stderr);
  }
};

}  // namespace ringfuse
