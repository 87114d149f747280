#include "cuda/watchdog.h"

#include <algorithm>

#include "core/health.h"
#include "core/keep_for_ever.h"
#include "core/text.h"
#include "core/thread.h"

namespace ringfuse::cuda {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMostInFlight = 128;
constexpr Duration kPoll = 500us;
// Waking the thread would cost each launch a system call, so it goes on polling for a while.
constexpr Duration kLinger = 50ms;

}  // namespace

Watchdog::Watchdog(FailureRelay& failures, int rank) : failures_(failures), rank_(rank) {
  failures_.subscribe(this, [this](const std::string& reason) { note_failure(reason); });
}

Watchdog::~Watchdog() {
  failures_.unsubscribe(this);
  Lock lock(mutex_);
  stopping_ = true;
  work_.notify_all();
  lock.unlock();
  if (thread_.joinable()) thread_.join();
}

void Watchdog::guard(const std::shared_ptr<Clique>& clique) {
  const Lock lock(mutex_);
  if (failure_) throw ShutdownError(*failure_);
  std::erase_if(cliques_, [](const auto& each) { return each.expired(); });
  cliques_.push_back(clique);
  if (!thread_.joinable()) thread_ = start_thread("ringfuse-gpu", [this] { run(); });
}

void Watchdog::watch(Ticket ticket) {
  const Lock lock(mutex_);
  if (failure_) lose(*ticket.launch);
  tickets_.push_back(std::move(ticket));
  ++watched_count_;
  if (asleep_) work_.notify_all();
}

bool Watchdog::has_room() {
  const Lock lock(mutex_);
  return tickets_.size() < kMostInFlight;
}

void Watchdog::drain() {
  Lock lock(mutex_);
  retired_.wait(lock, [&, goal = watched_count_] { return retired_count_ >= goal; });
}

void Watchdog::fail(const std::string& cause) {
  const std::string reason = cat("rank ", rank_, " failed: ", cause);
  failures_.report(reason);
  note_failure(reason);  // Another thread may be in the middle of an earlier report.
  Lock lock(mutex_);
  const std::vector<std::shared_future<void>> aborts = aborts_;
  lock.unlock();
  for (const std::shared_future<void>& abort : aborts) abort.wait();
}

bool Watchdog::has_failed() {
  const Lock lock(mutex_);
  return failure_.has_value();
}

// It makes no call to CUDA, which may be stuck behind the very kernels that must be ended.
void Watchdog::note_failure(const std::string& reason) {
  const Lock lock(mutex_);
  if (failure_) return;
  failure_ = shut_down_because(reason);
  // First, since an abort ends kernels as if they had finished.
  for (const Ticket& ticket : tickets_) lose(*ticket.launch);
  // All at once, since one abort may wait for a kernel that only another abort ends.
  for (const std::weak_ptr<Clique>& each : cliques_) {
    aborts_.push_back(std::async(std::launch::async, [each, reason] {
      if (const std::shared_ptr<Clique> clique = each.lock()) clique->abort(reason);
    }));
  }
}

void Watchdog::lose(Launch& launch) const {
  launch.why_lost = failure_.value_or("");
  launch.lost = true;
}

void Watchdog::run() {
  TimePoint last_work = Clock::now();
  Lock lock(mutex_);
  while (!stopping_ || !tickets_.empty()) {
    if (tickets_.empty()) {
      asleep_ = Clock::now() > last_work + kLinger;
      work_.wait_until(lock, asleep_ ? kNever : Clock::now() + kPoll);
      asleep_ = false;
    } else {
      Ticket& oldest = tickets_.front();  // Adding to a deque moves nothing.
      lock.unlock();
      const bool finished = has_finished(oldest);
      if (finished) oldest.owners.clear();
      last_work = Clock::now();
      lock.lock();
      if (!finished) {
        work_.wait_for(lock, kPoll);
        continue;
      }
      tickets_.pop_front();
      ++retired_count_;
      retired_.notify_all();
    }
  }
}

bool Watchdog::has_finished(Ticket& ticket) {
  Gpu& gpu = ticket.clique->gpu();
  try {
    if (!ticket.launch->end) throw Error("CUDA could not record an event");
    const OnGpu on_gpu(gpu.api(), gpu.index());
    const TimePoint asked = Clock::now();
    if (gpu.api().has_happened(ticket.launch->end.get())) {
      if (ticket.report && !ticket.launch->lost) report_times(ticket);
      return true;
    }
    ticket.unfinished_at = asked;
  } catch (const Error& error) {
    fail(error.what());
    // There is no telling when the GPU will be done with them.
    for (std::shared_ptr<void>& owner : ticket.owners) keep_for_ever(std::move(owner));
    return true;
  }
  try {
    ticket.clique->check();
  } catch (const Error& error) {
    fail(error.what());
  }
  return false;
}

// The GPU's clock gives the distance from the last end, and the polls keep the sum from drifting.
void Watchdog::report_times(const Ticket& ticket) {
  Gpu& gpu = ticket.clique->gpu();
  const auto since = [&](const EventPtr& event) {
    return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(
        gpu.api().seconds_between(event.get(), ticket.launch->end.get())));
  };
  auto& [last_event, last_end] = clocks_[gpu.index()];
  const TimePoint now = Clock::now();
  const TimePoint end =
      last_event ? std::clamp(last_end + since(last_event), ticket.unfinished_at, now) : now;
  ticket.report(std::clamp(end - since(ticket.launch->begin), std::min(last_end, end), end), end);
  last_event = ticket.launch->end;
  last_end = end;
}

}  // namespace ringfuse::cuda
