#include "diagnostics/stall_watch.h"

#include <algorithm>

#include "diagnostics/diagnosis.h"

namespace ringfuse {
namespace {

using namespace std::chrono_literals;

constexpr Duration kLongestTick = 1s;
constexpr int kTicksPerWarning = 10;
constexpr Duration kSnapshotLimit = 3s;
constexpr std::string_view kVerdict = ", and STALL_SHUTDOWN_TIME_SECONDS ends the job";

Duration longest_of(std::span<const Stall> confirmed) {
  const std::chrono::duration<double> seconds(confirmed.empty() ? 0 : confirmed.front().seconds);
  return std::chrono::ceil<Duration>(seconds);
}

}  // namespace

StallWatch::StallWatch(const GroupContext& group, const Settings& settings, const Health& health,
                       ControlPlane& control, PendingOps& pending, Inspector& inspector,
                       Ticker& ticker)
    : group_(group),
      health_(health),
      control_(control),
      pending_(pending),
      inspector_(inspector),
      log_{settings.log_level, group.job_rank()},
      warn_after_(settings.stall_warning),
      end_after_(settings.stall_shutdown < warn_after_ ? Duration() : settings.stall_shutdown),
      ticker_(ticker),
      query_(
          control, Mailbox::kStalls, group.hosts.rank(), group.hosts.size(),
          [this] { return inspector_.rank_state().snapshot_of(pending_, group_).to_json(); },
          [this] {
            alerted_ = true;
            wake();
          }) {
  if (settings.stall_check_disable || group.hosts.size() == 1) return;
  if (end_after_ != settings.stall_shutdown && group.set == 0 && group.job_rank() == 0) {
    log_(LogLevel::kWarning, "STALL_SHUTDOWN_TIME_SECONDS is ignored, because it is less than ",
         "STALL_CHECK_TIME_SECONDS");
  }
  ticker_.add(task_);
}

Duration StallWatch::tick_for(const Settings& settings) {
  return std::min(kLongestTick, settings.stall_warning / kTicksPerWarning);
}

bool StallWatch::is_verdict(std::string_view ending) { return ending.ends_with(kVerdict); }

void StallWatch::stop() {
  query_.cancel();
  ticker_.remove(task_);
}

bool StallWatch::on_tick() {
  if (!health_.whole()) return false;
  is_suspect_ |= alerted_.exchange(false);
  const bool is_waiting = look_at_pending();
  if (is_suspect_ && Clock::now() >= next_inspection_) is_suspect_ = inspect();
  return is_waiting || is_suspect_;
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
  const std::string diagnosis = diagnose(inspector_.collect(ticker_.tick()), warn_after_ / 2);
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
  for (const std::optional<std::string>& answer : query_.ask(Clock::now() + kSnapshotLimit)) {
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
