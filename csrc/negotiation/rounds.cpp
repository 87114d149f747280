#include "negotiation/rounds.h"

#include "core/bytes.h"
#include "kernels/copy.h"

namespace ringfuse {

Rounds::Rounds(Context& context)
    : host_(context.host),
      spans_hosts_(context.topology.host_count() > 1),
      wire_(context.transport, context.topology.leaders(), kRoundTag) {}

void Rounds::release_payloads(std::size_t bytes) const {
  RoundHeader& theirs = header(host_.size() - 1 - host_.index(), number_);
  if (host_.size() == 2 && bytes > theirs.tiny.size()) hand_back_lines(theirs.large.data(), bytes);
  claim_lines(next_payload(bytes), bytes);
}

void Rounds::publish(const Digest& digest) {
  RoundHeader& mine = header(host_.index(), ++number_);
  mine.digest = digest;
  host_.signal(mine.round, number_);
  open_ = true;
  peers_tallied_ = 0;
  tally_ = {digest, 1};
  if (polls_network()) flight_ = tally_hosts();
}

bool Rounds::try_conclude() {
  if (spans_hosts_ && !polls_network()) {
    const std::uint64_t verdict = host_.block(0).verdict;
    if (verdict / 2 != number_) return false;
    tally_.unanimous = verdict % 2;
  } else if (!tally_host()) {
    return false;
  } else if (spans_hosts_) {
    flight_.advance(wire_);
    if (!flight_.done()) return false;
    host_.signal(host_.mine().verdict, 2 * number_ + tally_.unanimous);
  }
  open_ = false;
  return true;
}

bool Rounds::try_conclude_unanimously() {
  open_ = !(host_.waiter().briefly_until([&] { return tally_host(); }) && unanimous());
  return !open_;
}

bool Rounds::tally_host() {
  for (; peers_tallied_ < host_.size(); ++peers_tallied_) {
    if (peers_tallied_ == host_.index()) continue;
    const RoundHeader& theirs = header(peers_tallied_, number_);
    if (theirs.round != number_) return false;
    if (theirs.digest != tally_.digest) tally_.unanimous = 0;
  }
  return true;
}

// Dissemination: after k steps a leader has heard from the 2^k hosts up to its own.
ChunkTask Rounds::tally_hosts() {
  for (int distance = 1; distance < wire_.size(); distance *= 2) {
    wire_.receive(wire_.index() - distance, writable_bytes_of(incoming_));
    wire_.send(wire_.index() + distance, bytes_of(tally_));
    co_await WaitAll();
    if (incoming_.unanimous == 0 || incoming_.digest != tally_.digest) tally_.unanimous = 0;
  }
}

bool Rounds::next_has_begun() {
  for (int peer = 0; peer < host_.size(); ++peer) {
    if (header(peer, number_ + 1).round > number_) return true;
  }
  return polls_network() && wire_.probe(wire_.index() - 1);
}

void Rounds::summon_late_peers() {
  for (int peer = 0; peer < host_.size(); ++peer) {
    RankBlock& block = host_.block(peer);
    if (header(peer, number_).round == number_) continue;
    if (block.summoned_to_round.exchange(number_) != number_) block.progress_bell.ring();
  }
}

int Rounds::awaited_peer() const {
  if (spans_hosts_ && !polls_network()) return 0;
  return peers_tallied_ < host_.size() ? peers_tallied_ : kNoPeer;
}

}  // namespace ringfuse
