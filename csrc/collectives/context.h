#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "collectives/cost_model.h"
#include "collectives/network/pacing.h"
#include "collectives/topology.h"
#include "shm/heap.h"
#include "shm/host_group.h"
#include "shm/peer_memory.h"
#include "transport/transport.h"

namespace ringfuse {

// A slice this long is still in the core's own cache when it is next used.
inline constexpr std::size_t kSliceBytes = std::size_t{64} << 10;

// Private memory that grows on demand, and forgets its contents when it does.
class Scratch {
 public:
  std::byte* reserve(std::size_t bytes) {
    if (bytes > capacity_) {
      memory_ = TensorView::allocate(DType::kUInt8, {std::int64_t(bytes)}).owner;
      capacity_ = bytes;
    }
    return static_cast<std::byte*>(memory_.get());
  }

 private:
  std::shared_ptr<void> memory_;
  std::size_t capacity_ = 0;
};

// What the algorithms work with. One thread uses it at a time. It owns every buffer of ours that
// a transport sees, so keeping it alive is enough when a request cannot be cancelled.
struct Context {
  Transport& transport;
  const Topology& topology;
  HostGroup& host;
  std::span<const int> job_ranks;  // What messages call each rank.
  bool force_ring = false;
  HeapView heap;
  CostModel costs;
  Pacing pacing{};
  Traffic traffic{};  // Of the transfer that is under way.
  PeerMemory peer_memory{};

  // For a piece that is not in place, whether of a window or a slice.
  std::byte* spare() { return spare_memory.reserve(kWindowBytes); }

  Scratch lanes{};
  Scratch spare_memory{};
  Scratch exchange{};
  Scratch shards{};
  std::vector<const std::byte*> sources{};
  std::vector<std::byte*> results{};
};

}  // namespace ringfuse
