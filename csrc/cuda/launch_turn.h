#pragma once

#include <mutex>
#include <set>

namespace ringfuse::cuda {

// NCCL deadlocks if two ranks launch on two communicators in opposite orders. So a rank has one
// turn for all its sets, and a set launches only once a vote shows that every member holds its
// rank's. The moments of those votes put all launches in one order. A set that loses gives the turn
// back and votes again; the lowest set goes first on every rank, so one of them always wins.
class LaunchTurn {
 public:
  class Claim {
   public:
    Claim(LaunchTurn& turn, int set) : turn_(turn), set_(set) {
      const std::lock_guard lock(turn_.mutex_);
      turn_.claimants_.insert(set_);
    }
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim() {
      give_back();
      const std::lock_guard lock(turn_.mutex_);
      turn_.claimants_.erase(set_);
    }

    bool try_take() {
      const std::lock_guard lock(turn_.mutex_);
      if (turn_.holder_ == nullptr && *turn_.claimants_.begin() == set_) turn_.holder_ = this;
      return turn_.holder_ == this;
    }

    void give_back() {
      const std::lock_guard lock(turn_.mutex_);
      if (turn_.holder_ == this) turn_.holder_ = nullptr;
    }

   private:
    LaunchTurn& turn_;
    int set_;
  };

 private:
  std::mutex mutex_;
  std::set<int> claimants_;
  const Claim* holder_ = nullptr;
};

}  // namespace ringfuse::cuda
