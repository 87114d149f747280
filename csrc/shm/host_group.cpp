#include "shm/host_group.h"

namespace ringfuse {

HostGroup::HostGroup(std::shared_ptr<Segment> segment, int index, int size, const Health& health,
                     bool crowded)
    : segment_(std::move(segment)),
      sleepers_(preamble_of(*segment_).sleepers),
      blocks_(reinterpret_cast<RankBlock*>(segment_->data() + kPreamble)),
      index_(index),
      size_(size),
      waiter_(health, blocks_[index].wait_slot, sleepers_, crowded) {}

void HostGroup::barrier() {
  signal(mine().barriers, ++barriers_);
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == index_) continue;
    waiter_.until([&] { return blocks_[peer].barriers >= barriers_; }, {.peer = peer});
  }
}

int HostGroup::barrier(bool offer) {
  mine().offers[(barriers_ + 1) % 2] = offer;
  barrier();
  int offers = 0;
  for (int peer = 0; peer < size_; ++peer) offers += blocks_[peer].offers[barriers_ % 2] ? 1 : 0;
  return offers;
}

int HostGroup::barrier_after_visits(bool offer) {
  int offers = 0;
  try {
    offers = barrier(offer);
  } catch (const Error&) {
    mine().gave_up = true;
    throw;
  }
  for (int peer = 0; peer < size_; ++peer) {
    if (blocks_[peer].gave_up)
      throw Error("another rank of its host gave up in the middle of a transfer");
  }
  return offers;
}

void HostGroup::wake_peers() {
  for (int peer = 0; peer < size_; ++peer) {
    WaitSlot& wait_slot = blocks_[peer].wait_slot;
    if (peer == index_ || !wait_slot.occupied) continue;
    const int awaited = wait_slot.awaited;
    if (awaited != index_ && awaited != kAnyPeer) continue;
    wait_slot.bell.ring();
    waiter_.note_woken_peer();
  }
}

}  // namespace ringfuse
