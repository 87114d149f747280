#include "tracing/clock_sync.h"

#include "core/clock.h"

namespace ringfuse {

std::chrono::nanoseconds measure_clock_offset(SideChannel& channel) {
  constexpr int kProbes = 16;
  TimePoint reading;
  if (channel.rank() == 0) {
    for (int peer = 1; peer < channel.size(); ++peer) {
      for (int probe = 0; probe < kProbes; ++probe) {
        channel.receive(peer, writable_bytes_of(reading));
        channel.send(peer, bytes_of(Clock::now()));
      }
    }
    return {};
  }
  // Rank 0 read its clock between our two readings, so each probe bounds the offset on both sides.
  Duration least = Duration::min();
  Duration most = Duration::max();
  for (int probe = 0; probe < kProbes; ++probe) {
    const TimePoint asked = Clock::now();
    channel.send(0, bytes_of(asked));
    channel.receive(0, writable_bytes_of(reading));
    least = std::max(least, reading - Clock::now());
    most = std::min(most, reading - asked);
  }
  // Ranks of one host share a clock, and zero is then exact where the midpoint is not.
  if (least <= Duration::zero() && Duration::zero() <= most) return {};
  return least + (most - least) / 2;
}

}  // namespace ringfuse
