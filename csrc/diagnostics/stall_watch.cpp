#include "diagnostics/stall_watch.h"

#include <algorithm>

#include "core/thread.h"
#include "diagnostics/diagnosis.h"

namespace ringfuse {
namespace {

using namespace std::chrono_literals;

constexpr Duration kLongestTick = 1s;
constexpr int kTicksPerWarning = 10;
constexpr Duration kAnswerLimit = 3s;
constexpr std::string_view kVerdict = ", and STALL_SHUTDOWN_TIME_SECONDS ends the job";

Duration longest_of(std::span<const Stall> confirmed) {
  const std::chrono::duration<double> seconds(confirmed.empty() ? 0 : confirmed.front().seconds);
  return std::chrono::ceil<Duration>(seconds);
}

}  // namespace

StallWatch::StallWatch(const GroupContext& group, const Settings& settings, const Health& health,
                       ControlPlane& control, PendingOps& pending, Inspector& inspector)
    : group_(group),
      health_(health),
      control_(control),
      pending_(pending),
      inspector_(inspector),
      log_{settings.log_level, group.job_rank()},
      warn_after_(settings.stall_warning),
      end_after_(settings.stall_shutdown < warn_after_ ? Duration() : settings.stall_shutdown),
      tick_(std::min(kLongestTick, warn_after_ / kTicksPerWarning)),
      query_(
          control, Mailbox::kStalls, group.hosts.rank(), group.hosts.size(),
          [this] { return inspector_.rank_state().snapshot_of(pending_, group_).to_json(); },
          [this] { raise(alerted_); }) {
  if (settings.stall_check_disable || group.hosts.size() == 1) return;
  if (end_after_ != settings.stall_shutdown && group.set == 0 && group.job_rank() == 0) {
    log_(LogLevel::kWarning, "STALL_SHUTDOWN_TIME_SECONDS is ignored, because it is less than ",
         "STALL_CHECK_TIME_SECONDS");
  }
  thread_ = start_thread("ringfuse-stall", [this] { run(); });
}

bool StallWatch::is_verdict(std::string_view ending) { return ending.ends_with(kVerdict); }

void StallWatch::stop() {
  std::call_once(stopped_, [&] {
    raise(stopping_);
    query_.cancel();
    if (thread_.joinable()) thread_.join();
  });
}

void StallWatch::raise(bool& flag) {
  const std::lock_guard lock(mutex_);
  flag = true;
  changed_.notify_all();
}

void StallWatch::run() {
  bool waiting = false;  // This rank has operations that wait.
  bool suspect = false;  // An inspection is owed.
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return waiting || suspect || woken_ || alerted_ || stopping_; });
    // Sleeping first means that a stream of short operations wakes this thread once a tick.
    if (changed_.wait_for(lock, tick_, [&] { return stopping_; }) || !health_.whole()) return;
    woken_ = false;
    suspect |= std::exchange(alerted_, false);
    lock.unlock();
    waiting = look_at_pending();
    if (suspect && Clock::now() >= next_inspection_) suspect = inspect();
    lock.lock();
  }
}

// Returns whether anything waits.
bool StallWatch::look_at_pending() {
  const std::optional<Duration> waited = pending_.longest_wait();
  if (waited && *waited >= warn_after_ && Clock::now() >= next_alert_) {
    next_alert_ = Clock::now() + warn_after_;
    query_.alert();
  }
  return waited.has_value();
}

// Returns whether there is a stall to come back to.
bool StallWatch::inspect() {
  std::vector<int> silent = group_.job_ranks;
  const std::vector<Stall> first = query(silent);
  if (longest_of(confirm_stalls(first, first)) < warn_after_) return false;
  const std::string diagnosis = diagnose(inspector_.collect(tick_), warn_after_ / 2);
  const std::vector<Stall> stalls = confirm_stalls(first, query(silent));
  const Duration waited = longest_of(stalls);
  if (waited < warn_after_ || !health_.whole()) return false;

  const bool may_end = end_after_ > Duration();
  const bool ending = may_end && waited >= end_after_;
  report(stalls, silent, diagnosis, ending);
  if (ending) {
    control_.relay_failure(cat(headline_of(stalls.front()), " (", diagnosis, ')', kVerdict));
    return false;
  }
  next_inspection_ =
      Clock::now() + (may_end ? std::min(warn_after_, end_after_ - waited) : warn_after_);
  return true;
}

// Takes the ranks that answer out of `silent`.
std::vector<Stall> StallWatch::query(std::vector<int>& silent) {
  std::vector<RankSnapshot> snapshots;
  for (const std::optional<std::string>& answer : query_.ask(Clock::now() + kAnswerLimit)) {
    if (answer) std::erase(silent, snapshots.emplace_back(RankSnapshot::from_json(*answer)).rank);
  }
  return find_stalls(snapshots);
}

void StallWatch::report(std::span<const Stall> stalls, std::span<const int> silent,
                        const std::string& diagnosis, bool ending) const {
  std::string text = cat("stall: ", headline_of(stalls.front()));
  if (group_.set != 0) text += cat(", in the process set of ", format_ranks(group_.job_ranks));
  text += ending ? ". Ending the job." : ".";
  if (!silent.empty()) text += cat(" No answer came from ", format_ranks(silent), '.');
  // Ranks whose calls differ do not make them at quite the same time, and both sides should show.
  log_(ending ? LogLevel::kError : LogLevel::kWarning, text, '\n', diagnosis, '\n',
       list_missing_ranks(stalls, in_seconds(warn_after_) / 2, ending));
}

}  // namespace ringfuse
