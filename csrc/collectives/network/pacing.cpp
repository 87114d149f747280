#include "collectives/network/pacing.h"

#include "core/range.h"

namespace ringfuse {
namespace {

constexpr std::size_t kLongMessageBytes = std::size_t{512} << 10;
// Of the bytes on their way. If the lanes are what holds the rate down, they grow by this much.
constexpr double kHeadroom = 4;
// Bytes a microsecond. From here on, the processor's time for each message holds the rate down.
constexpr double kFastRate = 1000;

}  // namespace

Pacing pacing_for(const MeasuredLink& link, int hosts) {
  constexpr auto kMostBytes = double(kMostLanes * kLongMessageBytes);
  const auto in_flight = std::size_t(std::min(kHeadroom * link.rate * link.delay, kMostBytes));
  Pacing pacing{.rate = link.rate};
  if (in_flight > kMostLanes * kMessageBytes) {
    pacing.message_bytes = kLongMessageBytes;
  } else if (link.favors_long_messages && link.rate >= kFastRate) {
    pacing.message_bytes = Pacing{kLongMessageBytes}.relayed_message_for(hosts);
  }
  pacing.lanes =
      std::clamp(divide_up(in_flight, pacing.relayed_message_for(hosts)), kLanes, kMostLanes);
  return pacing;
}

}  // namespace ringfuse
