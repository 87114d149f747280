#include "diagnostics/pending_ops.h"

#include <algorithm>

#include "core/bytes.h"

namespace ringfuse {

std::string Standing::encode() const {
  std::string text;
  append_record(text, joined);
  for (const Item& item : items) {
    append_record(text, item.key);
    append_record(text, item.waited);
    append_record(text, item.label.size());
    text += item.label;
  }
  return text;
}

Standing Standing::decode(std::string_view text) {
  Standing standing{take_record<bool>(text), {}};
  while (!text.empty()) {
    Item& item = standing.items.emplace_back();
    item.key = take_record<std::uint64_t>(text);
    item.waited = take_record<Duration>(text);
    const auto length = take_record<std::size_t>(text);
    item.label = text.substr(0, length);
    text.remove_prefix(item.label.size());
  }
  return standing;
}

template <class Visit>
void PendingOps::for_each_waiting(Visit visit) {
  const TimePoint now = Clock::now();
  for (Entry& entry : entries_) {
    if (entry.operation->agreed.load(std::memory_order_relaxed)) continue;
    entry.first_seen = std::min(entry.first_seen, now);
    visit(*entry.operation, now - entry.first_seen);
  }
}

std::optional<Duration> PendingOps::longest_wait() {
  const std::lock_guard lock(guard_);
  std::optional<Duration> longest;
  for_each_waiting([&](const Operation& operation, Duration waited) {
    if (operation.kind != Kind::kJoin) longest = std::max(longest.value_or(waited), waited);
  });
  watched_ = longest.has_value();
  return longest;
}

Standing PendingOps::standing() {
  const std::lock_guard lock(guard_);
  Standing standing;
  for_each_waiting([&](const Operation& operation, Duration waited) {
    if (operation.kind == Kind::kJoin) {
      standing.joined = true;
    } else {
      standing.items.push_back({operation.key, waited, operation.label()});
    }
  });
  return standing;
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
      set.waits.push_back({operation.label(),
                           std::chrono::duration<double>(now - entry.first_seen).count(),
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
