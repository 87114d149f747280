#include "collectives/side_channel.h"

#include <algorithm>
#include <numeric>

#include "collectives/network/bruck.h"
#include "collectives/network/pipeline.h"
#include "core/keep_for_ever.h"
#include "core/text.h"
#include "ringfuse/errors.h"

namespace ringfuse {

SideChannel::SideChannel(Transport& transport, int tag, const Health& health,
                         Interrupter* interrupter, std::optional<Duration> patience)
    : transport_(transport),
      patience_(patience),
      team_{std::vector<int>(transport.size()), transport.rank()},
      wire_(transport, team_, tag),
      waiter_(health, interrupter) {
  waiter_.listen_to(transport.alarm());
  std::iota(team_.ranks.begin(), team_.ranks.end(), 0);
}

SideChannel::~SideChannel() {
  wire_.cancel();
  if (transport_.holds_buffers()) keep_for_ever(std::move(buffer_));
}

void SideChannel::send(int peer, std::span<const std::byte> message) {
  buffer_->assign(message.begin(), message.end());
  wire_.send(peer, *buffer_);
  settle();
}

void SideChannel::receive(int peer, std::span<std::byte> message) {
  buffer_->resize(message.size());
  wire_.receive(peer, *buffer_);
  settle();
  std::copy(buffer_->begin(), buffer_->end(), message.begin());
}

void SideChannel::allgather(std::span<const std::byte> mine, std::span<std::byte> all) {
  buffer_->assign(mine.begin(), mine.end());
  buffer_->resize(all.size());
  std::vector<std::size_t> offsets;
  for (int k = 0; k <= size(); ++k) offsets.push_back(k * mine.size());
  ChunkTask task = bruck_allgather(wire_, buffer_->data(), offsets);
  await([&] {
    task.advance(wire_);
    return task.done();
  });
  std::rotate_copy(buffer_->data(), buffer_->data() + offsets[size() - rank()],
                   buffer_->data() + all.size(), all.begin());
}

void SideChannel::settle() {
  await([&] { return wire_.all_complete(); });
}

void SideChannel::await(const std::function<bool()>& done) {
  const TimePoint deadline = patience_ ? Clock::now() + *patience_ : kNever;
  if (!waiter_.until(done, {.network = true, .deadline = deadline})) {
    throw Error("a rank fell silent while the ranks were connecting: it is frozen or cut off");
  }
}

}  // namespace ringfuse
