#include "collectives/network/pacing.h"

#include "core/range.h"

namespace ringfuse {
namespace {

constexpr std::size_t kLongMessageBytes = std::size_t{512} << 10;
// Of the bytes on their way. If the lanes are what holds the rate down, they grow by this much.
constexpr double kHeadroom = 4;

}  // namespace

Pacing pacing_for(double rate, double delay) {
  constexpr auto kMostBytes = double(kMostLanes * kLongMessageBytes);
  const auto in_flight = std::size_t(std::min(kHeadroom * rate * delay, kMostBytes));
  const std::size_t message_bytes =
      in_flight > kMostLanes * kMessageBytes ? kLongMessageBytes : kMessageBytes;
  return {message_bytes, std::max(kLanes, divide_up(in_flight, message_bytes)), rate};
}

}  // namespace ringfuse
