#include "negotiation/rounds.h"

#include <cstring>
#include <utility>

#include "kernels/copy.h"

namespace ringfuse {
namespace {

// A longer flight leaves the time to make an `Operation` meanwhile.
constexpr Duration kQuickFlight = std::chrono::microseconds(50);

}  // namespace

Rounds::Rounds(Context& context)
    : context_(context),
      host_(context.host),
      spans_hosts_(context.topology.host_count() > 1),
      sums_(context),
      wire_(context.transport, context.topology.leaders(), kRoundTag) {}

Sources Rounds::local_payloads() {
  const std::size_t bytes = payload_.bytes();
  context_.sources.resize(host_.size());
  for (int peer = 0; peer < host_.size(); ++peer) {
    context_.sources[peer] = header(peer, number_).payload(bytes);
  }
  return context_.sources;
}

void Rounds::reduce_payloads(const std::byte* own, std::byte* result) {
  const std::size_t bytes = payload_.bytes();
  if (spans_hosts_) return copy_bytes(result, header(0, number_).payload(bytes), bytes);
  local_payloads();
  context_.sources[host_.index()] = own;
  reduce(payload_.reduction, context_.sources, result, payload_.count);
  RoundHeader& theirs = header(host_.size() - 1 - host_.index(), number_);
  if (host_.size() == 2 && bytes > theirs.tiny.size()) hand_back_lines(theirs.large.data(), bytes);
  claim_lines(next_payload(bytes), bytes);
}

void Rounds::publish(const Digest& digest, const Payload& payload, Ballot ballot) {
  RoundHeader& mine = header(host_.index(), ++number_);
  mine.digest = digest;
  mine.ballot = ballot.to_ulong();
  host_.signal(mine.round, number_);
  open_ = true;
  peers_tallied_ = 0;
  tally_ = {digest, kUnanimous | ballot.to_ulong()};
  payload_ = payload;
  if (polls_network()) flight_ = tally_hosts();
}

bool Rounds::try_conclude() {
  if (error_) std::rethrow_exception(std::exchange(error_, {}));
  if (spans_hosts_ && !polls_network()) {
    const std::uint64_t verdict = host_.block(0).verdict;
    if (verdict / kTallies != number_) return false;
    tally_.bits = verdict % kTallies;
  } else if (!tally_host()) {
    return false;
  } else if (spans_hosts_) {
    flight_.advance(wire_);
    if (!flight_.done()) return false;
    host_.signal(host_.mine().verdict, kTallies * number_ + tally_.bits);
  }
  open_ = false;
  return true;
}

bool Rounds::try_conclude_unanimously() {
  Waiter& waiter = host_.waiter();
  bool concluded = false;
  try {
    concluded = spans_hosts_ ? waiter.until([&] { return try_conclude(); },
                                            {.network = polls_network(),
                                             .between_transfers = true,
                                             .deadline = Clock::now() + kQuickFlight})
                             : waiter.briefly_until([&] { return tally_host(); });
  } catch (const std::exception&) {
    error_ = std::current_exception();
  }
  open_ = !(concluded && unanimous());
  return !open_;
}

bool Rounds::tally_host() {
  for (; peers_tallied_ < host_.size(); ++peers_tallied_) {
    if (peers_tallied_ == host_.index()) continue;
    const RoundHeader& theirs = header(peers_tallied_, number_);
    if (theirs.round != number_) return false;
    tally_.count({theirs.digest, kUnanimous | theirs.ballot});
  }
  return true;
}

// Dissemination: after k steps a leader has heard from the 2^k hosts up to its own.
ChunkTask Rounds::tally_hosts() {
  static_assert(sizeof(Tally) <= HostSums::kHeadBytes);
  const auto carries_sums = [&] { return payload_.count > 0 && unanimous(); };
  if (carries_sums()) sums_.begin(payload_, local_payloads());
  for (int distance = 1; distance < wire_.size(); distance *= 2, ++hops_) {
    const std::span message = sums_.outgoing(distance, carries_sums());
    std::memset(message.data(), 0, HostSums::kHeadBytes);
    std::memcpy(message.data(), &tally_, sizeof tally_);
    wire_.send(wire_.index() + distance, message);
    wire_.receive(wire_.index() - distance, sums_.incoming());
    co_await WaitAll();
    Tally theirs{};
    std::memcpy(&theirs, sums_.incoming().data(), sizeof theirs);
    tally_.count(theirs);
    if (carries_sums()) sums_.take_incoming(distance);
  }
  // The host's other ranks read the result in place of the leader's payload.
  if (carries_sums()) sums_.finish(header(0, number_).payload(payload_.bytes()));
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
