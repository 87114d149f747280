#include "diagnostics/witness.h"

#include <sys/utsname.h>
#include <unistd.h>

namespace ringfuse {

Witness::Witness(const Fabric& job) {
  utsname system{};
  uname(&system);
  identity_.job = job.name;
  identity_.rank = job.job_rank();
  identity_.size = job.hosts.size();
  identity_.host = system.nodename;
  identity_.pid = getpid();
}

void Witness::watch(Backlog& backlog, const Fabric& fabric) {
  const std::lock_guard lock(sets_mutex_);
  sets_.push_back({&backlog, fabric.set == 0 ? std::vector<int>() : fabric.job_ranks});
}

void Witness::forget(const Backlog& backlog) {
  const std::lock_guard lock(sets_mutex_);
  std::erase_if(sets_, [&](const Watched& set) { return set.backlog == &backlog; });
}

void Witness::note_ending(const std::string& cause) {
  const std::lock_guard lock(mutex_);
  if (ending_.empty()) ending_ = cause;
}

Account Witness::account() {
  Account account = identity_;
  {
    const std::lock_guard lock(sets_mutex_);
    for (const Watched& set : sets_)
      account.sets.emplace_back(set.backlog->account()).ranks = set.ranks;
  }
  const std::lock_guard lock(mutex_);
  account.ending = ending_;
  return account;
}

Account Witness::testify() {
  Account testimony = account();
  const std::lock_guard lock(mutex_);
  if (!has_interpreter_) return testimony;
  testimony.interpreter_busy = std::exchange(stack_wanted_, true);
  if (!testimony.interpreter_busy) {
    testimony.place = place_;
    testimony.stack = stack_;
    testimony.outlook = outlook_;
  }
  changed_.notify_all();
  return testimony;
}

bool Witness::await_stack_request() {
  std::unique_lock lock(mutex_);
  has_interpreter_ = true;
  changed_.wait(lock, [&] { return stack_wanted_ || dismissed_; });
  return !dismissed_;
}

std::vector<std::string> Witness::awaited_labels() {
  std::vector<std::string> labels;
  for (const Account::Set& set : account().sets) {
    for (const Account::Wait& wait : set.waits) labels.push_back(wait.operation);
  }
  return labels;
}

void Witness::offer_stack(std::string place, std::string stack) {
  const std::lock_guard lock(mutex_);
  if (stack != stack_) outlook_ = {};
  place_ = std::move(place);
  stack_ = std::move(stack);
  stack_wanted_ = false;
}

void Witness::offer_outlook(Account::Outlook outlook) {
  const std::lock_guard lock(mutex_);
  outlook_ = std::move(outlook);
}

void Witness::dismiss() {
  const std::lock_guard lock(mutex_);
  dismissed_ = true;
  changed_.notify_all();
}

}  // namespace ringfuse
