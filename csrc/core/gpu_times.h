#pragma once

#include <functional>

#include "core/clock.h"

namespace ringfuse {

// A transfer on a GPU, by the host's clock.
struct GpuTimes {
  TimePoint ready;  // When the caller's stream had made its tensors.
  TimePoint begin, end;
};

using GpuReport = std::function<void(const GpuTimes&)>;

}  // namespace ringfuse
