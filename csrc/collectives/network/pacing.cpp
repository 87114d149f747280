#include "collectives/network/pacing.h"

#include "core/range.h"

namespace ringfuse {
namespace {

constexpr std::size_t kLongMessageBytes = std::size_t{512} << 10;
// Of the bytes on their way. If the lanes are what holds the rate down, they grow by this much.
constexpr double kHeadroom = 4;
// Bytes a microsecond. From here on, the processor's time for each message holds the rate down.
constexpr double kFastRate = 1000;
constexpr std::size_t kLanesOfLongMessages = 4;

}  // namespace

Pacing pacing_for(double rate, double delay, bool favors_long_messages) {
  constexpr auto kMostBytes = double(kMostLanes * kLongMessageBytes);
  const auto in_flight = std::size_t(std::min(kHeadroom * rate * delay, kMostBytes));
  const auto with = [&](std::size_t message_bytes, std::size_t fewest_lanes) {
    return Pacing{message_bytes, std::max(fewest_lanes, divide_up(in_flight, message_bytes)), rate};
  };
  if (in_flight > kMostLanes * kMessageBytes) return with(kLongMessageBytes, kLanes);
  if (favors_long_messages && rate >= kFastRate) {
    return with(kLongMessageBytes, kLanesOfLongMessages);
  }
  return with(kMessageBytes, kLanes);
}

}  // namespace ringfuse
