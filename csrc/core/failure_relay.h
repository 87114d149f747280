#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>

namespace ringfuse {

// Passes the first failure that any part of a rank hears of to all its other parts: the engine of
// each set of ranks, and the GPUs.
class FailureRelay {
 public:
  using Listener = std::function<void(const std::string& reason)>;

  void subscribe(const void* owner, Listener listener) {
    const std::lock_guard lock(mutex_);
    if (reason_) listener(*reason_);
    listeners_[owner] = std::move(listener);
  }

  void unsubscribe(const void* owner) {
    const std::lock_guard lock(mutex_);
    listeners_.erase(owner);
  }

  // A listener may call this again, to no effect.
  void report(const std::string& reason) {
    if (reported_.exchange(true)) return;
    const std::lock_guard lock(mutex_);
    reason_ = reason;
    for (const auto& [owner, listener] : listeners_) listener(reason);
  }

  [[nodiscard]] bool reported() const { return reported_; }

 private:
  std::atomic<bool> reported_{false};
  std::mutex mutex_;
  std::optional<std::string> reason_;
  std::map<const void*, Listener> listeners_;
};

}  // namespace ringfuse
