#include "diagnostics/failure_snapshots.h"

#include <algorithm>

#include "core/bytes.h"

namespace ringfuse {
namespace {

// Every rank sends a snapshot as it leaves. A short one is sent whole before the process exits.
constexpr std::size_t kMostLabelsInLeave = 64;

std::string mail_of(const RankSnapshot& snapshot) {
  std::string mail;
  append_record(mail, snapshot.rank);
  return mail + snapshot.to_json();
}

}  // namespace

FailureSnapshots::FailureSnapshots(ControlPlane& control) : control_(control) {
  control_.receive_mail(Mailbox::kFailureSnapshots, [this](std::string_view mail) {
    const auto sender = take_record<int>(mail);
    const std::lock_guard lock(mutex_);
    heard_.try_emplace(sender, mail);
    changed_.notify_all();
  });
}

void FailureSnapshots::stop() {
  std::call_once(said_, [] {});
  control_.receive_mail(Mailbox::kFailureSnapshots, nullptr);
}

std::string FailureSnapshots::for_leave(RankSnapshot own) {
  own.left = true;
  for (RankSnapshot::Set& set : own.sets) {
    const auto kept = std::min(set.recent.size(), kMostLabelsInLeave / own.sets.size());
    set.recent.erase(set.recent.begin(), set.recent.end() - std::ptrdiff_t(kept));
  }
  return mail_of(own);
}

void FailureSnapshots::say(const RankSnapshot& own) {
  std::call_once(said_, [&] { control_.mail_all(Mailbox::kFailureSnapshots, mail_of(own)); });
}

std::vector<RankSnapshot> FailureSnapshots::hear(TimePoint deadline) {
  const std::size_t in_reach = control_.most_in_reach();
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline, [&] { return heard_.size() >= in_reach; });
  const std::map<int, std::string> heard = heard_;
  lock.unlock();  // The control thread must not wait for the parsing.
  std::vector<RankSnapshot> snapshots;
  snapshots.reserve(heard.size());
  for (const auto& [rank, json] : heard) snapshots.push_back(RankSnapshot::from_json(json));
  return snapshots;
}

}  // namespace ringfuse
