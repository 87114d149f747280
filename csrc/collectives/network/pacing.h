#pragma once

#include <algorithm>
#include <cstddef>

namespace ringfuse {

// Under the 64 KiB up to which Open MPI sends over TCP without first asking the receiver. On a full
// link, that question waits behind the data.
inline constexpr std::size_t kMessageBytes = std::size_t{60} << 10;
inline constexpr std::size_t kLargestChunkBytes = std::size_t{1} << 20;
inline constexpr std::size_t kLanes = 8;
inline constexpr std::size_t kMostLanes = 48;

// How a transfer between hosts is cut up. All ranks hold the same, and no result depends on it.
struct Pacing {
  std::size_t message_bytes = kMessageBytes;
  std::size_t lanes = kLanes;
  double rate = 0;  // Bytes a microsecond, once it is known.

  // For a chunk with a message for each member. In a large team they shrink, so that the lanes'
  // memory does not grow.
  [[nodiscard]] std::size_t message_for(int members) const {
    constexpr std::size_t kPage = std::size_t{4} << 10;
    return std::min(message_bytes, std::max(kPage, kLargestChunkBytes / members / kPage * kPage));
  }
  // For one that is relayed from member to member, each of which adds its time to the first
  // chunk's.
  [[nodiscard]] std::size_t relayed_message_for(int members) const {
    return std::max(std::min(message_bytes, kMessageBytes), message_for(members));
  }
};

struct MeasuredLink {
  double rate;   // Bytes a microsecond.
  double delay;  // Microseconds that a short message takes.
  bool favors_long_messages;
};

Pacing pacing_for(const MeasuredLink& link, int hosts);

}  // namespace ringfuse
