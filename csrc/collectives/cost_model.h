#pragma once

namespace ringfuse {

// What the steps of an algorithm take, in microseconds. All ranks must hold the same values.
struct CostModel {
  double meeting = 0.5;              // Of the ranks of a host.
  double host_byte = 1.0 / 10'000;   // To read a byte that another core wrote, and reduce it.
  double message = 25;               // From one host to another.
  double network_byte = 1.0 / 1250;  // 10 Gbit/s.

  // Where ranks outnumber cores, a meeting waits for each to be scheduled.
  static constexpr double kCrowdedMeeting = 4;
};

}  // namespace ringfuse
