#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "cuda/gpu.h"
#include "cuda/launch_turn.h"
#include "cuda/watchdog.h"

namespace ringfuse::cuda {

using ApiLoader = std::function<std::shared_ptr<Api>()>;

// What all of a rank's sets share on its GPUs. Nothing is loaded before the first is used.
class Gpus {
 public:
  Gpus(ApiLoader load, FailureRelay& failures, const Settings& settings, int rank)
      : load_(std::move(load)), watchdog_(failures, settings, rank) {}

  std::shared_ptr<Api> api() {
    const std::lock_guard lock(mutex_);
    if (!api_) api_ = load_();
    return api_;
  }

  std::shared_ptr<Gpu> get(int index) {
    std::shared_ptr<Api> loaded = api();
    const std::lock_guard lock(mutex_);
    std::shared_ptr<Gpu>& gpu = gpus_[index];
    if (!gpu) {
      const OnGpu on_gpu(*loaded, index);
      gpu = std::make_shared<Gpu>(loaded, index);
    }
    return gpu;
  }

  LaunchTurn& turn() { return turn_; }
  Watchdog& watchdog() { return watchdog_; }

 private:
  ApiLoader load_;
  std::mutex mutex_;
  std::shared_ptr<Api> api_;
  std::map<int, std::shared_ptr<Gpu>> gpus_;
  LaunchTurn turn_;
  Watchdog watchdog_;
};

}  // namespace ringfuse::cuda
