#include "shm/host_group.h"

namespace ringfuse {

HostGroup::HostGroup(std::shared_ptr<Segment> segment, int index, int size, const Health& health,
                     bool crowded)
    : segment_(std::move(segment)),
      sleepers_(preamble_of(*segment_).sleepers),
      blocks_(reinterpret_cast<RankBlock*>(segment_->data() + kPreamble)),
      index_(index),
      size_(size),
      waiter_(health, blocks_[index].bed, sleepers_, crowded) {}

void HostGroup::meet() {
  signal(mine().meetings, ++meetings_);
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == index_) continue;
    waiter_.until([&] { return blocks_[peer].meetings >= meetings_; }, {.peer = peer});
  }
}

int HostGroup::meet(bool offer) {
  mine().offers[(meetings_ + 1) % 2] = offer;
  meet();
  int offers = 0;
  for (int peer = 0; peer < size_; ++peer) offers += blocks_[peer].offers[meetings_ % 2] ? 1 : 0;
  return offers;
}

int HostGroup::meet_after_visits(bool offer) {
  int offers = 0;
  try {
    offers = meet(offer);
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
    Bed& bed = blocks_[peer].bed;
    if (peer == index_ || !bed.occupied) continue;
    const int awaited = bed.awaited;
    if (awaited != index_ && awaited != kAnyPeer) continue;
    bed.bell.ring();
    waiter_.note_woken_peer();
  }
}

}  // namespace ringfuse
