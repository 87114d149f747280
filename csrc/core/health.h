#pragma once

#include <atomic>
#include <cstdint>
#include <limits>
#include <map>
#include <mutex>
#include <string>

namespace ringfuse {

// It ends in Horovod's words, which users' scripts may match on.
inline std::string shut_down_because(const std::string& cause) {
  return "Ringfuse has been shut down: " + cause + " (Horovod has been shut down)";
}

// How far the job can still go. A rank that leaves has done its part in every round that it
// finished, so those rounds go on without it; a failure stops all rounds.
class Health {
 public:
  // Each returns whether it told something new.
  bool note_leave(int rank, std::uint64_t last_round, const std::string& reason) {
    {
      const std::lock_guard lock(mutex_);
      leavers_.emplace(rank, reason);
    }
    return limit(last_round + 1, reason);
  }
  bool note_failure(const std::string& reason) { return limit(0, reason); }

  [[nodiscard]] bool allows(std::uint64_t round) const { return round < first_lost_round_; }
  [[nodiscard]] bool whole() const { return first_lost_round_ == kNone; }
  [[nodiscard]] bool failed() const { return !allows(0); }

  // Of a rank of the set. News of the first to leave reaches all ranks, and of others only some.
  [[nodiscard]] bool has_left(int rank) const { return !whole() && !why_left(rank).empty(); }
  [[nodiscard]] std::string why_left(int rank) const {
    const std::lock_guard lock(mutex_);
    return leavers_.contains(rank) ? leavers_.at(rank) : "";
  }

  [[nodiscard]] std::string reason() const { return shut_down_because(cause()); }
  [[nodiscard]] std::string cause() const {
    const std::lock_guard lock(mutex_);
    return reason_;
  }

 private:
  static constexpr std::uint64_t kNone = std::numeric_limits<std::uint64_t>::max();

  bool limit(std::uint64_t round, const std::string& reason) {
    const std::lock_guard lock(mutex_);
    if (round >= first_lost_round_) return false;
    reason_ = reason;
    first_lost_round_ = round;
    return true;
  }

  mutable std::mutex mutex_;
  std::string reason_;
  std::map<int, std::string> leavers_;
  std::atomic<std::uint64_t> first_lost_round_{kNone};
};

}  // namespace ringfuse
