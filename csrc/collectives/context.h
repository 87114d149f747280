#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "collectives/topology.h"
#include "shm/host_group.h"
#include "transport/transport.h"

namespace ringfuse {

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
  bool force_ring = false;

  Scratch lanes{};
  Scratch spare{};
  Scratch exchange{};
  std::vector<const std::byte*> sources{};
};

}  // namespace ringfuse
