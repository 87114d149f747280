#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <set>
#include <utility>

namespace ringfuse::cuda {

// NCCL deadlocks if two ranks launch on two communicators in opposite orders. So a rank has one
// turn for all its sets, and the lowest set that claims it goes first.
//
// The whole job's launches have one order already, and just wait for the turn. A subset launches
// once a vote shows that every member holds its rank's turn, after as many of the job's launches as
// the others. Those numbers, and then the moments of the votes, put all launches in one order. A
// subset that loses gives the turn back, and votes again. A pair of ranks with a message votes as
// a subset does, under a number above all sets.
//
// A subset saves that exchange by *promising* the turn as it opens a round, which then is the vote.
// But a round stays open until its last member comes, perhaps after a launch of another set's. So
// the next claimant *recalls* a promise, which makes the members end the round.
class LaunchTurn {
 public:
  class Claim {
   public:
    Claim(LaunchTurn& turn, std::int64_t set) : turn_(turn), set_(set) {
      const std::lock_guard lock(turn_.mutex_);
      turn_.claimants_.insert(set_);
    }
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim() {
      if (set_ == 0 && holds_) turn_.is_odd_ = !turn_.is_odd_;
      give_back();
      const std::lock_guard lock(turn_.mutex_);
      turn_.claimants_.erase(turn_.claimants_.find(set_));
    }

    // Recalls another claim's promise.
    bool try_take() {
      const std::lock_guard lock(turn_.mutex_);
      if (!turn_.taken_ && *turn_.claimants_.begin() == set_) turn_.taken_ = holds_ = true;
      if (!holds_ && turn_.recall_) std::exchange(turn_.recall_, nullptr)();
      return holds_;
    }

    // Takes the turn only if no other set wants it. `recall` runs at most once, on any thread, and
    // under the turn's mutex, so that it cannot outlive this claim.
    bool try_promise(std::function<void()> recall) {
      const std::lock_guard lock(turn_.mutex_);
      if (turn_.claimants_.size() > 1) return false;
      turn_.recall_ = std::move(recall);
      return turn_.taken_ = holds_ = true;
    }

    void give_back() {
      const std::lock_guard lock(turn_.mutex_);
      if (!holds_) return;
      turn_.taken_ = holds_ = false;
      turn_.recall_ = nullptr;
    }

    // For the holder: of the turns that the whole job has had. No rank is two ahead of another.
    [[nodiscard]] bool is_odd() const { return turn_.is_odd_; }

   private:
    LaunchTurn& turn_;
    std::int64_t set_;
    bool holds_ = false;
  };

 private:
  std::mutex mutex_;
  std::multiset<std::int64_t> claimants_;
  std::function<void()> recall_;
  bool taken_ = false;
  bool is_odd_ = false;  // The holder's.
};

}  // namespace ringfuse::cuda
