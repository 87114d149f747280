#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>

#include "collectives/context.h"
#include "transport/wire.h"

namespace ringfuse {

inline constexpr std::size_t kLargestChunkBytes = std::size_t{1} << 20;

// For a chunk with a message for each member. In a large team they shrink, so that the lanes'
// memory does not grow.
inline std::size_t message_bytes_for(int members, std::size_t most = kMessageBytes) {
  constexpr std::size_t kSmallestMessageBytes = std::size_t{4} << 10;
  return std::clamp(kLargestChunkBytes / members, kSmallestMessageBytes, most);
}

// A transfer between hosts, cut into chunks. Each chunk has a lane with memory of its own,
// and several are in flight, so packing, reducing and the links all overlap.
struct Pipeline {
  std::size_t chunks;
  std::size_t most_lanes = kLanes;
  std::size_t lane_bytes;
  // Both are called in the order of the chunks, and interleaved alike on every rank, so they may
  // have barriers with the host's other ranks. A rank outside the team launches an empty task.
  std::function<ChunkTask(std::size_t chunk, Wire& wire, std::byte* lane)> launch;
  std::function<void(std::size_t chunk, std::byte* lane)> finish;

  void run(Context& context, const Team& team) const;
};

// Runs one task to its end.
void run_task(ChunkTask task, Wire& wire, Waiter& waiter);

}  // namespace ringfuse
