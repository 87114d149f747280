#include "diagnostics/pending_ops.h"

#include <algorithm>

namespace ringfuse {

PendingOps::Watched::Watched(PendingOps& pending, const Operation& message)
    : pending_(pending), message_(message) {
  const std::lock_guard lock(pending_.guard_);
  pending_.messages_.emplace(&message_, kNever);
}

PendingOps::Watched::~Watched() {
  const std::lock_guard lock(pending_.guard_);
  pending_.messages_.erase(pending_.messages_.find(&message_));
}

// Calls `visit(operation, how long it has waited)`.
template <class Visit>
void PendingOps::for_each(Visit visit) {
  const TimePoint now = Clock::now();
  const auto look_at = [&](const Operation& operation, TimePoint& first_seen) {
    first_seen = std::min(first_seen, now);
    visit(operation, now - first_seen);
  };
  for (auto& [operation, first_seen] : entries_) look_at(*operation, first_seen);
  for (auto& [operation, first_seen] : messages_) look_at(*operation, first_seen);
}

std::optional<Duration> PendingOps::longest_wait() {
  const std::lock_guard lock(guard_);
  std::optional<Duration> longest;
  for_each([&](const Operation& operation, Duration waited) {
    // A rank may rightly wait in a join for any time.
    if (operation.agreed.load(std::memory_order_relaxed) || operation.kind == Kind::kJoin) return;
    longest = std::max(longest.value_or(waited), waited);
  });
  watched_ = longest.has_value();
  return longest;
}

RankSnapshot::Set PendingOps::current_snapshot() {
  RankSnapshot::Set set{.submitted = recorder_.count(), .recent = recorder_.labels()};
  for_each([&](const Operation& operation, Duration waited) {
    if (operation.kind == Kind::kJoin) {
      set.joined = true;
      return;
    }
    const bool has_peer = operation.traits().is_message && operation.root != kAnySource;
    set.waits.push_back({operation.label(), in_seconds(waited),
                         operation.agreed.load(std::memory_order_relaxed),
                         has_peer ? std::vector{operation.root} : std::vector<int>()});
  });
  return set;
}

RankSnapshot::Set PendingOps::snapshot() {
  const std::lock_guard lock(guard_);
  return sealed_ ? *sealed_ : current_snapshot();
}

bool PendingOps::seal() {
  const std::lock_guard lock(guard_);
  if (!sealed_) sealed_ = current_snapshot();
  return !sealed_->waits.empty();
}

}  // namespace ringfuse
