#pragma once

#include <chrono>

namespace ringfuse {

using Clock = std::chrono::steady_clock;
using Duration = Clock::duration;
using TimePoint = Clock::time_point;

inline constexpr TimePoint kNever = TimePoint::max();

inline double in_seconds(Duration time) { return std::chrono::duration<double>(time).count(); }

inline auto whole_seconds(Duration duration) {
  return std::chrono::duration_cast<std::chrono::seconds>(duration).count();
}

}  // namespace ringfuse
