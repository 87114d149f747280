#pragma once

#include "core/clock.h"

namespace ringfuse::test {

// A deadline that only a hang reaches.
inline TimePoint soon() { return Clock::now() + std::chrono::seconds(30); }

}  // namespace ringfuse::test
