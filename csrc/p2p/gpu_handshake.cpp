#include "p2p/gpu_handshake.h"

#include <algorithm>
#include <cstring>

#include "core/strided.h"

namespace ringfuse::p2p {
namespace {

constexpr Duration kBetweenTries = std::chrono::microseconds(50);

}  // namespace

GpuHandshake::GpuHandshake(const GroupContext& group, const Health& health, GpuExecutor& executor,
                           Links& links, Finish finish)
    : group_(group),
      health_(health),
      executor_(executor),
      links_(links),
      finish_(std::move(finish)) {}

// Both ranks give the claim one priority, behind all collectives. So the first pair always wins.
GpuHandshake::Match& GpuHandshake::add(const OperationPtr& operation) {
  constexpr int kRankBits = 20;
  std::pair<std::int64_t, std::int64_t> ranks(group_.job_rank(), group_.job_ranks[operation->peer]);
  if (operation->kind == Kind::kRecv) std::swap(ranks.first, ranks.second);
  const std::int64_t set = group_.set + 1;
  Match& match = matches_.emplace_back(operation);
  match.claim.emplace(executor_.turn(),
                      (set << kRankBits | ranks.first) << kRankBits | ranks.second);
  return match;
}

void GpuHandshake::add_receive(const OperationPtr& receive, const Envelope& sent,
                               const Envelope& own) {
  Match& match = add(receive);
  match.peers = sent;
  match.own = own;
}

bool GpuHandshake::advance() {
  if (committed_ != nullptr) return false;
  std::vector<int> tried;  // Of each peer's only the first: the sender may have a claim for it.
  for (Match& match : matches_) {
    const Operation& receive = *match.operation;
    if (receive.kind != Kind::kRecv || std::ranges::count(tried, receive.peer) > 0) continue;
    tried.push_back(receive.peer);
    if (Clock::now() < match.next_try || !match.claim->try_take()) continue;
    committed_ = &match;
    match.own.step = Step::kHasTurn;
    match.own.has_odd_turn = match.claim->is_odd();
    links_.queue(receive.peer, {match.own});
    return true;
  }
  return false;
}

bool GpuHandshake::answer_turn(const OperationPtr& send, const Envelope& receiver) {
  const auto known = std::ranges::find(matches_, send, &Match::operation);
  Match& match = known != matches_.end() ? *known : add(send);
  if (!match.claim->try_take() || match.claim->is_odd() != receiver.has_odd_turn) {
    match.claim->give_back();
    links_.queue(send->peer, {{.step = Step::kLacksTurn}});
    return false;
  }
  committed_ = &match;
  match.peers = receiver;
  const bool is_new = executor_.name_pair(*send, receiver.gpu, comm_id_);
  links_.queue(send->peer, {{.step = Step::kLaunch}, is_new ? &comm_id_view_ : nullptr, send});
  return true;
}

void GpuHandshake::take_verdict(int peer, const Envelope& verdict,
                                std::span<const std::byte> comm_id) {
  if (committed_ == nullptr || committed_->operation->peer != peer) return;
  if (verdict.step == Step::kLaunch) {
    if (!comm_id.empty()) std::memcpy(comm_id_.data(), comm_id.data(), comm_id_.size());
    return launch();
  }
  committed_->claim->give_back();
  std::exchange(committed_, nullptr)->next_try = Clock::now() + kBetweenTries;
}

void GpuHandshake::launch() {
  if (committed_ == nullptr) return;
  const OperationPtr operation = committed_->operation;
  Waiter waiter(health_, nullptr);
  const bool in_place = committed_->peers.is_dense && is_dense(operation->inputs[0]);
  executor_.launch_message(operation, committed_->peers.gpu, in_place, comm_id_, waiter);
  forget([&](const Operation& each) { return &each == operation.get(); });
  finish_(operation);
}

void GpuHandshake::forget(const std::function<bool(const Operation&)>& is_lost) {
  if (committed_ != nullptr && is_lost(*committed_->operation)) committed_ = nullptr;
  std::erase_if(matches_, [&](const Match& match) { return is_lost(*match.operation); });
}

}  // namespace ringfuse::p2p
