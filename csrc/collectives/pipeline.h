#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>

#include "collectives/context.h"
#include "transport/wire.h"

namespace ringfuse {

// Under the 64 KiB up to which Open MPI sends over TCP without first asking the receiver.
inline constexpr std::size_t kMessageBytes = std::size_t{60} << 10;

inline constexpr std::size_t kLanes = 8;
inline constexpr std::size_t kLargestChunkBytes = std::size_t{1} << 20;

// For a chunk with a message for each member. In a large team they shrink, so that the lanes'
// memory does not grow.
inline std::size_t message_bytes_for(int members) {
  constexpr std::size_t kSmallestMessageBytes = std::size_t{4} << 10;
  return std::clamp(kLargestChunkBytes / members, kSmallestMessageBytes, kMessageBytes);
}

// A transfer between hosts, cut into chunks. Each chunk flies on a lane with memory of its own,
// and several fly at once, so packing, reducing and the links all overlap.
struct Pipeline {
  std::size_t chunks;
  std::size_t lane_bytes;
  // Both are called in the order of the chunks, and interleaved alike on every rank, so they may
  // meet the other ranks of the host. A rank outside the team launches an empty flight.
  std::function<Flight(std::size_t chunk, Wire& wire, std::byte* lane)> launch;
  std::function<void(std::size_t chunk, std::byte* lane)> land;

  void run(Context& context, const Team& team) const;
};

// Runs one flight to its end.
void fly(Flight flight, Wire& wire, Waiter& waiter);

}  // namespace ringfuse
