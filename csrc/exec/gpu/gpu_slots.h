#pragma once

#include <algorithm>
#include <mutex>
#include <set>
#include <vector>

#include "ringfuse/tensor.h"

namespace ringfuse {

// Ranks number their GPUs differently, so they pair them by slot: the order of their first use in
// the set. Each slot gets an NCCL communicator. Any thread may call.
class GpuSlots {
 public:
  int slot_of(int gpu) {
    const std::lock_guard lock(mutex_);
    auto found = std::find(gpus_.begin(), gpus_.end(), gpu);
    if (found == gpus_.end()) found = std::find(gpus_.begin(), gpus_.end(), kHost);
    if (found == gpus_.end()) found = gpus_.insert(found, gpu);
    *found = gpu;
    return int(found - gpus_.begin());
  }

  // Puts `otherwise` in the slot if that is free.
  int gpu_in(int slot, int otherwise) {
    const std::lock_guard lock(mutex_);
    if (slot >= int(gpus_.size())) gpus_.resize(slot + 1, kHost);
    if (gpus_[slot] == kHost) gpus_[slot] = otherwise;
    return gpus_[slot];
  }

  // From its first launch on, a slot keeps its GPU.
  void note_launch(int slot) {
    const std::lock_guard lock(mutex_);
    launched_.insert(slot);
  }

  bool has_launched(int slot) {
    const std::lock_guard lock(mutex_);
    return launched_.contains(slot);
  }

  // Lets the program try again on other GPUs.
  void free(int slot) {
    const std::lock_guard lock(mutex_);
    if (slot < int(gpus_.size())) gpus_[slot] = kHost;
  }

 private:
  std::mutex mutex_;
  std::vector<int> gpus_;
  std::set<int> launched_;
};

}  // namespace ringfuse
