#pragma once

#include <cstddef>

namespace ringfuse {

// What the steps of an algorithm take, in microseconds. All ranks must hold the same values.
struct CostModel {
  double barrier = 0.5;              // Of the ranks of a host.
  double host_byte = 1.0 / 10'000;   // To read a byte that another core wrote, and reduce it.
  double message = 25;               // From one host to another.
  double network_byte = 1.0 / 1250;  // 10 Gbit/s.
  // What each owner reduces between two barriers, as far as a window has room. This much is still
  // in the core's own cache when its result comes back.
  std::size_t host_slice_bytes = std::size_t{64} << 10;

  // Where ranks outnumber cores, a barrier waits for each to be scheduled.
  static constexpr double kCrowdedBarrier = 4;
};

}  // namespace ringfuse
