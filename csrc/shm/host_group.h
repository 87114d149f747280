#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "shm/inbox.h"
#include "shm/segment.h"
#include "shm/waiter.h"

namespace ringfuse {

inline constexpr std::size_t kWindowBytes = std::size_t{512} << 10;
inline constexpr std::size_t kHeaderPayloadBytes = std::size_t{32} << 10;

// What a rank publishes in a round. A tiny payload comes with the cache lines of its flag. A larger
// one keeps off them, since the peers' polling would take them away between its stores.
struct alignas(kApart) RoundHeader {
  [[nodiscard]] std::byte* payload(std::size_t bytes) {
    return bytes <= tiny.size() ? tiny.data() : large.data();
  }

  std::atomic<std::uint64_t> round;
  std::array<std::uint64_t, 2> digest;
  std::uint64_t ballot;
  alignas(32) std::array<std::byte, kApart - 32> tiny;
  std::array<std::byte, kHeaderPayloadBytes> large;
};

// One rank's part of its host's segment. All zeros is its first state. Whatever peers read comes
// in two copies used by turns, so no step needs a closing barrier.
struct RankBlock {
  alignas(kApart) std::atomic<std::uint64_t> barriers;
  std::array<bool, 2> offers;  // What it said at each of the last two.
  std::atomic<bool> gave_up;
  alignas(kApart) WaitSlot wait_slot;
  alignas(kApart) Doorbell progress_bell;
  std::atomic<std::uint64_t> summoned_to_round;
  // A leader's news from the other hosts: the round, above the bits of its tally.
  alignas(kApart) std::atomic<std::uint64_t> verdict;
  std::array<RoundHeader, 2> headers;
  Inbox inbox;
  alignas(4096) std::array<std::array<std::byte, kWindowBytes>, 2> windows;
};

// The start of a segment, before the ranks' blocks.
struct Preamble {
  std::atomic<int> sleepers;
  alignas(kApart) std::atomic<std::size_t> heap_bytes;
};

inline Preamble& preamble_of(const Segment& segment) {
  return *reinterpret_cast<Preamble*>(segment.data());
}

// The ranks that share one segment, as one of them sees it.
class HostGroup {
 public:
  static std::size_t segment_bytes(int size) { return kPreamble + size * sizeof(RankBlock); }

  HostGroup(std::shared_ptr<Segment> segment, int index, int size, const Health& health,
            bool crowded);

  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] RankBlock& block(int peer) const { return blocks_[peer]; }
  [[nodiscard]] RankBlock& mine() const { return blocks_[index_]; }
  [[nodiscard]] Waiter& waiter() { return waiter_; }

  // Stores a flag of this rank's, and wakes the peers that sleep waiting for it.
  void signal(std::atomic<std::uint64_t>& flag, std::uint64_t value) {
    flag = value;
    if (sleepers_ != 0) wake_peers();
  }

  // One step of a transfer: write to `window()`, `barrier()`, and then use any `shown_by(peer)`
  // until the next barrier. After that barrier it is the peer's `window()` again.
  [[nodiscard]] std::byte* window() const { return mine().windows[(barriers_ + 1) % 2].data(); }
  void barrier();
  // The same. Returns how many ranks made an offer.
  int barrier(bool offer);
  // The same, after the ranks have used each other's tensors. A rank that fails while it waits here
  // lets go of those, so a slower peer must not trust what it read.
  int barrier_after_visits(bool offer = false);
  [[nodiscard]] std::byte* shown_by(int peer) const {
    return blocks_[peer].windows[barriers_ % 2].data();
  }

 private:
  static constexpr std::size_t kPreamble = alignof(RankBlock);

  void wake_peers();

  std::shared_ptr<Segment> segment_;
  std::atomic<int>& sleepers_;
  RankBlock* blocks_;
  int index_;
  int size_;
  std::uint64_t barriers_ = 0;
  Waiter waiter_;
};

}  // namespace ringfuse
