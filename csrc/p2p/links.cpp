#include "p2p/links.h"

#include <algorithm>
#include <cstring>

#include "core/keep_for_ever.h"
#include "core/strided.h"
#include "core/text.h"
#include "ringfuse/errors.h"

namespace ringfuse::p2p {
namespace {

static_assert(sizeof(Envelope) == sizeof(Inbox::Slot::header));

// The news that a rank has left may overtake its last messages.
constexpr Duration kSilenceAfterLeave = std::chrono::seconds(3);
constexpr int kMostFramesAtOnce = 64;

}  // namespace

Links::Links(const GroupContext& group, const HostGroup& host, Listener& listener)
    : group_(group), host_(host), listener_(listener) {
  inbox().identity = peer_memory_.identity();
}

Links::Link& Links::link_to(int peer) {
  const auto [entry, is_new] = links_.try_emplace(peer);
  if (!is_new) return entry->second;
  const std::vector<int>& local = group_.topology.local().ranks;
  if (const auto place = std::ranges::find(local, peer); place != local.end()) {
    entry->second.inbox = &host_.block(int(place - local.begin())).inbox;
  } else {
    entry->second.network = std::make_unique<NetworkLink>(*group_.transport, peer);
    ++network_links_;
  }
  return entry->second;
}

void Links::queue(int peer, Outgoing frame) {
  Link& link = link_to(peer);
  if (link.is_dropped) return;
  link.outbox.push_back(std::move(frame));
  ++queued_;
}

bool Links::advance() {
  const auto take = [&](const Inbox::Slot& slot) {
    Envelope envelope;
    std::memcpy(&envelope, slot.header.data(), sizeof envelope);
    listener_.on_frame(int(slot.source), envelope, {slot.payload.data(), envelope.payload_bytes});
  };
  bool moved = false;
  for (int i = 0; i < kMostFramesAtOnce && inbox().try_pop(take); ++i) moved = true;
  if (!needs_polling()) return moved;
  for (auto& [peer, link] : links_) {
    if (link.is_dropped || !link.error.empty()) continue;
    try {
      moved |= flush(link);
      if (!link.network || !link.network->advance(listener_)) continue;
      flush(link);  // The answers.
      link.silent_since = kNever;
    } catch (const Error& error) {
      link.error = error.what();
      has_errors_ = true;
    }
    moved = true;
  }
  return moved;
}

bool Links::flush(Link& link) {
  bool moved = false;
  for (; !link.outbox.empty(); moved = true) {
    Outgoing& frame = link.outbox.front();
    const std::size_t count = frame.payload != nullptr ? frame.payload->count() : 0;
    const std::size_t element = frame.payload != nullptr ? size_of(frame.payload->dtype) : 1;
    const std::size_t room = link.network ? NetworkLink::kPayloadBytes : Inbox::kPayloadBytes;
    const Range elements{frame.sent, std::min(count - frame.sent, room / element)};
    const bool is_last = elements.end() == count;
    frame.envelope.payload_bytes = std::uint32_t(elements.count * element);
    if (link.network ? !link.network->has_room() : !push(*link.inbox, frame, elements)) break;
    if (link.network) link.network->write(frame, elements, is_last);
    frame.sent = elements.end();
    if (!is_last) continue;
    const Outgoing done = std::move(frame);
    link.outbox.pop_front();
    --queued_;
    if (done.operation && (!link.network || done.envelope.step == Step::kEager)) {
      listener_.on_sent(done.envelope.step, done.operation);
    }
  }
  return moved;
}

bool Links::push(Inbox& inbox, const Outgoing& frame, Range elements) {
  const bool pushed = inbox.try_push([&](Inbox::Slot& slot) {
    slot.source = group_.topology.rank();
    std::memcpy(slot.header.data(), &frame.envelope, sizeof frame.envelope);
    if (!elements.empty()) copy_from_strided(*frame.payload, elements, slot.payload.data());
  });
  if (inbox.wait_slot.occupied) {
    inbox.wait_slot.bell.ring();
    woke_peer_ = true;
  }
  // A small message can lie there until its receiver looks, since its sender waits for nothing.
  if (inbox.unattended && (!pushed || frame.envelope.step != Step::kEager)) {
    inbox.progress_bell.ring();
  }
  return pushed;
}

bool Links::try_read(int peer, const std::byte* from, std::span<std::byte> to) {
  using Access = PeerMemory::Access;
  Link& link = link_to(peer);
  if (link.inbox == nullptr || link.access == Access::kDenied) return false;
  const PeerMemory::Identity& owner = link.inbox->identity;
  const bool read =
      (link.access == Access::kAllowed || is_reachable(owner)) && read_from(owner, from, to);
  link.access = read ? Access::kAllowed : Access::kDenied;
  return read && !link.inbox->closed;
}

bool Links::is_sending() const {
  const auto has_frames_in_flight = [](const auto& entry) {
    return entry.second.network && entry.second.network->is_sending();
  };
  return queued_ > 0 || (network_links_ > 0 && std::ranges::any_of(links_, has_frames_in_flight));
}

std::vector<int> Links::peers() const {
  std::vector<int> peers;
  for (const auto& [peer, link] : links_) peers.push_back(peer);
  return peers;
}

std::string Links::why_gone(int peer, const Health& health) {
  Link& link = link_to(peer);
  if (!link.error.empty()) return health.has_left(peer) ? health.why_left(peer) : link.error;
  if (link.inbox != nullptr) {
    if (!link.inbox->closed || !inbox().is_empty()) return {};
  } else {
    if (!health.has_left(peer)) return {};
    link.silent_since = std::min(link.silent_since, Clock::now());
    if (Clock::now() - link.silent_since < kSilenceAfterLeave) return {};
  }
  return health.has_left(peer) ? health.why_left(peer)
                               : cat("rank ", group_.job_ranks[peer], " has left");
}

void Links::drop(int peer) { drop(link_to(peer)); }

void Links::drop(Link& link) {
  link.is_dropped = true;
  queued_ -= std::exchange(link.outbox, {}).size();
  if (!link.network) return;
  link.network->cancel();
  if (group_.transport->holds_buffers()) keep_for_ever(std::move(link.network));
  link.network = nullptr;
  --network_links_;
}

void Links::close() {
  inbox().closed = true;
  for (auto& [peer, link] : links_) drop(link);
}

}  // namespace ringfuse::p2p
