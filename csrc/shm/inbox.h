#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "shm/peer_memory.h"
#include "shm/waiter.h"

namespace ringfuse {

// Two cache lines, because the hardware prefetches them in pairs.
inline constexpr std::size_t kApart = 128;

// A rank's queue of point-to-point frames, in shared memory. Any rank of its host may write, and it
// alone reads. All zeros is an empty one.
class Inbox {
 public:
  static constexpr std::size_t kPayloadBytes = std::size_t{16} << 10;

  struct alignas(kApart) Slot {
    std::atomic<std::uint64_t> turn;  // Twice the laps that it has done, plus one while it is full.
    std::int64_t source;
    std::array<std::byte, 64> header;
    std::array<std::byte, kPayloadBytes> payload;
  };

  // Has `fill(slot)` write the next frame. Returns false if there is no room.
  template <class Fill>
  bool try_push(Fill fill) {
    std::uint64_t place = tail_;
    while (true) {
      const bool is_free = slot_at(place).turn == empty_turn(place);
      if (is_free && tail_.compare_exchange_weak(place, place + 1)) break;
      if (is_free) continue;
      if (const std::uint64_t now = tail_; std::exchange(place, now) == now) return false;
    }
    fill(slot_at(place));
    slot_at(place).turn = empty_turn(place) + 1;
    return true;
  }

  // Has `take(slot)` read the oldest frame. Returns false if there is none.
  template <class Take>
  bool try_pop(Take take) {
    Slot& slot = slot_at(head_);
    if (slot.turn != empty_turn(head_) + 1) return false;
    take(slot);
    slot.turn = empty_turn(head_++) + 2;
    return true;
  }

  // For the reader. False too while a frame is being written.
  [[nodiscard]] bool is_empty() const { return tail_ == head_; }

  // What the writers need to know of the reader.
  alignas(kApart) WaitSlot wait_slot;
  std::atomic<bool> unattended;  // It has work and no waiting thread, so ring `progress_bell`.
  std::atomic<bool> closed;      // It has left or failed, and has let go of its tensors.
  Doorbell progress_bell;
  PeerMemory::Identity identity;

 private:
  static constexpr std::size_t kSlots = 16;

  static std::uint64_t empty_turn(std::uint64_t place) { return 2 * (place / kSlots); }
  Slot& slot_at(std::uint64_t place) { return slots_[place % kSlots]; }

  alignas(kApart) std::atomic<std::uint64_t> tail_;
  alignas(kApart) std::uint64_t head_;
  std::array<Slot, kSlots> slots_;
};

}  // namespace ringfuse
