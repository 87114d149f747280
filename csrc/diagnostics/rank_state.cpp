#include "diagnostics/rank_state.h"

#include <sys/utsname.h>
#include <unistd.h>

namespace ringfuse {
namespace {

std::vector<int> ranks_of(const GroupContext& group) {
  return group.set == 0 ? std::vector<int>() : group.job_ranks;
}

}  // namespace

RankState::RankState(const GroupContext& job) {
  utsname system{};
  uname(&system);
  identity_.job = job.name;
  identity_.rank = job.job_rank();
  identity_.size = job.hosts.size();
  identity_.host = system.nodename;
  identity_.pid = getpid();
}

void RankState::watch(PendingOps& pending, const GroupContext& group) {
  const std::lock_guard lock(sets_mutex_);
  sets_.push_back({&pending, ranks_of(group)});
}

void RankState::forget(const PendingOps& pending) {
  const std::lock_guard lock(sets_mutex_);
  std::erase_if(sets_, [&](const Watched& set) { return set.pending == &pending; });
}

void RankState::note_ending(const std::string& cause) {
  const std::lock_guard lock(mutex_);
  if (ending_.empty()) ending_ = cause;
}

RankSnapshot RankState::snapshot() {
  RankSnapshot snapshot = identity_;
  {
    const std::lock_guard lock(sets_mutex_);
    for (const Watched& set : sets_)
      snapshot.sets.emplace_back(set.pending->snapshot()).ranks = set.ranks;
  }
  const std::lock_guard lock(mutex_);
  snapshot.ending = ending_;
  return snapshot;
}

RankSnapshot RankState::snapshot_of(PendingOps& pending, const GroupContext& group) const {
  RankSnapshot snapshot = identity_;
  snapshot.sets.emplace_back(pending.snapshot()).ranks = ranks_of(group);
  return snapshot;
}

RankSnapshot RankState::snapshot_with_stack() {
  RankSnapshot taken = snapshot();
  const std::lock_guard lock(mutex_);
  if (!has_interpreter_) return taken;
  taken.interpreter_busy = std::exchange(stack_wanted_, true);
  if (!taken.interpreter_busy) {
    taken.place = place_;
    taken.stack = stack_;
  }
  changed_.notify_all();
  return taken;
}

bool RankState::await_stack_request() {
  std::unique_lock lock(mutex_);
  has_interpreter_ = true;
  changed_.wait(lock, [&] { return stack_wanted_ || dismissed_; });
  return !dismissed_;
}

void RankState::offer_stack(std::string place, std::string stack) {
  const std::lock_guard lock(mutex_);
  place_ = std::move(place);
  stack_ = std::move(stack);
  stack_wanted_ = false;
}

void RankState::dismiss() {
  const std::lock_guard lock(mutex_);
  dismissed_ = true;
  changed_.notify_all();
}

}  // namespace ringfuse
