// The caller is in python/ringfuse/_cli/inspect/snapshots.py. It sends nothing, and gets a snapshot
// a line.
#include "diagnostics/inspector.h"

#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>

#include "core/os/thread.h"
#include "diagnostics/diagnosis.h"
#include "diagnostics/failure_record.h"
#include "net/local_socket.h"
#include "ringfuse/errors.h"

namespace ringfuse {
namespace {

using namespace std::chrono_literals;

constexpr Duration kAnswerLimit = 2s;
constexpr Duration kGapForCaller = 500ms;
constexpr Duration kWaitForSnapshots = 100ms;
constexpr timeval kSendLimit{2, 0};

}  // namespace

Inspector::Inspector(RankState& rank_state, const Settings& settings)
    : rank_state_(rank_state),
      settings_(settings),
      log_{settings.log_level, rank_state.identity().rank},
      alarm_(eventfd(0, EFD_CLOEXEC)) {
  if (!alarm_) throw Error(with_errno("cannot create an eventfd"));
  const RankSnapshot& self = rank_state.identity();
  try {
    endpoint_ = listen_locally(cat("ringfuse-inspect/", self.job, '/', self.rank, '/', self.pid));
  } catch (const Error& error) {
    log_(LogLevel::kWarning, "`ringfuse inspect` will not find this rank: ", error.what());
  }
}

void Inspector::start(ControlPlane& control) {
  const auto answer = [this, &control] {
    RankSnapshot snapshot = rank_state_.snapshot_with_stack();
    for (const auto& [rank, stopped] : control.neighbours()) {
      snapshot.neighbours.push_back(rank);
      if (stopped) snapshot.stopped_neighbours.push_back(rank);
    }
    return snapshot.to_json();
  };
  const RankSnapshot& self = rank_state_.identity();
  {
    const std::lock_guard lock(collect_mutex_);
    query_.emplace(control, Mailbox::kInspection, self.rank, self.size, answer, nullptr);
  }
  failure_snapshots_.emplace(control);
  thread_ = start_thread("ringfuse-insp", [this] { serve(); });
}

void Inspector::stop() {
  std::call_once(stopped_, [&] {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
      stop_asked_.notify_all();
    }
    if (query_) query_->cancel();
    eventfd_write(alarm_.get(), 1);
    if (thread_.joinable()) thread_.join();
    report_if_owed();
    if (failure_snapshots_) failure_snapshots_->stop();
    endpoint_ = FileDescriptor();
    rank_state_.dismiss();
    const std::lock_guard lock(collect_mutex_);
    query_.reset();
  });
}

std::vector<RankSnapshot> Inspector::collect(Duration gap) {
  const std::lock_guard collecting(collect_mutex_);
  std::vector<RankSnapshot> snapshots;
  if (!query_) return snapshots;
  query_->ask(Clock::now() + kAnswerLimit);
  {
    std::unique_lock lock(mutex_);
    if (stop_asked_.wait_for(lock, gap, [&] { return stopping_.load(); })) return snapshots;
  }
  for (const std::optional<std::string>& answer : query_->ask(Clock::now() + kAnswerLimit)) {
    if (answer) snapshots.push_back(RankSnapshot::from_json(*answer));
  }
  return snapshots;
}

void Inspector::note_ending(const std::string& cause) {
  rank_state_.note_ending(cause);
  report_owed_ = true;
  eventfd_write(alarm_.get(), 1);
}

std::string Inspector::post_mortem(const std::string& cause) {
  if (settings_.elastic) return cause;  // It goes on, and its recovery comes first.
  RankSnapshot own = rank_state_.snapshot();
  failure_snapshots_->say(own);
  std::vector<RankSnapshot> snapshots = failure_snapshots_->hear(Clock::now() + kWaitForSnapshots);
  own.ending = cause;
  snapshots.insert(snapshots.begin(), std::move(own));
  std::string text = diagnose_ending(snapshots);
  if (settings_.failure_records.empty()) return text;
  return cat(text, ". See `ringfuse inspect ", rank_state_.identity().job, '`');
}

void Inspector::serve() {
  std::array watched{pollfd{alarm_.get(), POLLIN, 0}, pollfd{endpoint_.get(), POLLIN, 0}};
  while (!stopping_) {
    if (!wait_for_sockets(watched, kNever)) continue;
    eventfd_t rings = 0;
    if (watched[0].revents != 0) eventfd_read(alarm_.get(), &rings);
    report_if_owed();
    if (watched[1].revents != 0) answer_caller();
  }
}

void Inspector::answer_caller() {
  const FileDescriptor caller(accept4(endpoint_.get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (!caller) return std::this_thread::sleep_for(kGapForCaller);  // It may be out of descriptors.
  if (!peer_is_same_user(caller.get())) return;
  setsockopt(caller.get(), SOL_SOCKET, SO_SNDTIMEO, &kSendLimit, sizeof kSendLimit);
  std::string lines;
  for (const RankSnapshot& snapshot : collect(kGapForCaller)) lines += snapshot.to_json() + '\n';
  send_all(caller, std::as_bytes(std::span(lines)));
}

void Inspector::report_if_owed() {
  if (!report_owed_.exchange(false)) return;
  const RankSnapshot own = rank_state_.snapshot();
  if (!settings_.elastic) failure_snapshots_->say(own);
  if (settings_.failure_records.empty()) return;
  try {
    const std::string path = save_failure_record(settings_.failure_records, own);
    log_(LogLevel::kInfo, "saved its recent operations in ", path);
    // They did not know that they made the job fail.
    for (const RankSnapshot& other : failure_snapshots_->hear(Clock::now())) {
      if (other.left) save_failure_record(settings_.failure_records, other);
    }
  } catch (const std::exception& error) {
    log_(LogLevel::kWarning, "cannot save the record of this failure: ", error.what());
  }
}

}  // namespace ringfuse
