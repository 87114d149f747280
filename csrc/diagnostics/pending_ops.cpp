#include "diagnostics/pending_ops.h"

#include <algorithm>

namespace ringfuse {

std::optional<Duration> PendingOps::longest_wait() {
  const std::lock_guard lock(guard_);
  const TimePoint now = Clock::now();
  TimePoint earliest = kNever;
  for (Entry& entry : entries_) {
    const Operation& operation = *entry.operation;
    // A rank may rightly wait in a join for any time.
    if (operation.agreed.load(std::memory_order_relaxed) || operation.kind == Kind::kJoin) continue;
    entry.first_seen = std::min(entry.first_seen, now);
    earliest = std::min(earliest, entry.first_seen);
  }
  watched_ = earliest != kNever;
  return watched_ ? std::optional(now - earliest) : std::nullopt;
}

RankSnapshot::Set PendingOps::current_snapshot() {
  RankSnapshot::Set set{.submitted = recorder_.count(), .recent = recorder_.labels()};
  const TimePoint now = Clock::now();
  for (Entry& entry : entries_) {
    const Operation& operation = *entry.operation;
    entry.first_seen = std::min(entry.first_seen, now);
    if (operation.kind == Kind::kJoin) {
      set.joined = true;
    } else {
      set.waits.push_back({operation.label(), in_seconds(now - entry.first_seen),
                           operation.agreed.load(std::memory_order_relaxed)});
    }
  }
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
