#pragma once

#include <chrono>

namespace ringfuse {

using Clock = std::chrono::steady_clock;
using Duration = Clock::duration;
using TimePoint = Clock::time_point;

inline constexpr TimePoint kNever = TimePoint::max();

}  // namespace ringfuse
