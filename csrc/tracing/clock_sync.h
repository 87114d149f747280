#pragma once

#include <chrono>

#include "collectives/side_channel.h"

namespace ringfuse {

// What to add to this rank's steady clock to get rank 0's. Collective.
std::chrono::nanoseconds measure_clock_offset(SideChannel& channel);

}  // namespace ringfuse
