#include "cuda/watchdog.h"

#include <algorithm>
#include <cstdlib>

#include "core/health.h"
#include "core/keep_for_ever.h"
#include "core/os/thread.h"
#include "core/text.h"

namespace ringfuse::cuda {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMostInFlight = 128;
constexpr Duration kPoll = 500us;
// Waking the thread would cost each launch a system call, so it goes on polling for a while.
constexpr Duration kLinger = 50ms;
constexpr Duration kBetweenLooksForInterrupts = 200ms;

std::int64_t in_seconds(Duration duration) {
  return std::chrono::duration_cast<std::chrono::seconds>(duration).count();
}

}  // namespace

Watchdog::InNccl::InNccl(Watchdog& watchdog, const std::string& label) : watchdog_(watchdog) {
  const Lock lock(watchdog_.mutex_);
  watchdog_.in_nccl_ = Wait{label};
  if (watchdog_.asleep_) watchdog_.work_.notify_all();
}

Watchdog::InNccl::~InNccl() {
  const Lock lock(watchdog_.mutex_);
  watchdog_.in_nccl_.reset();
}

Watchdog::Watchdog(FailureRelay& failures, const Settings& settings, int rank)
    : failures_(failures), settings_(settings), log_{settings.log_level, rank} {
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
  if (failure_) throw ShutdownError(shut_down_because(*failure_));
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

void Watchdog::drain(Interrupter* interrupter) {
  Lock lock(mutex_);
  const auto drained = [&, goal = watched_count_] { return retired_count_ >= goal; };
  while (!retired_.wait_for(lock, kBetweenLooksForInterrupts, drained)) {
    lock.unlock();
    if (interrupter != nullptr && interrupter->interrupt_pending()) {
      fail("it was interrupted while it waited for its GPU");
    }
    lock.lock();
  }
}

bool Watchdog::finish_work(Interrupter* interrupter) {
  drain(interrupter);
  const Lock lock(mutex_);
  if (watched_count_ > 0 && failure_) throw ShutdownError(shut_down_because(*failure_));
  return watched_count_ > 0;
}

void Watchdog::fail(const std::string& cause) {
  const std::string reason = cat("rank ", log_.rank, " failed: ", cause);
  failures_.report(reason);
  note_failure(reason);  // Another thread may be in the middle of an earlier report.
  Lock lock(mutex_);
  const std::shared_future<void> aborted = aborted_;
  lock.unlock();
  if (aborted.valid()) aborted.wait();
}

bool Watchdog::has_failed() {
  const Lock lock(mutex_);
  return failure_.has_value();
}

// It makes no call to CUDA, which may be stuck behind the very kernels that must be ended.
void Watchdog::note_failure(const std::string& reason) {
  const Lock lock(mutex_);
  if (failure_) return;
  failure_ = reason;
  failed_at_ = Clock::now();
  // First, since an abort ends kernels as if they had finished.
  for (const Ticket& ticket : tickets_) lose(*ticket.launch);
  if (cliques_.empty()) return;
  aborted_ = std::async(std::launch::async, &Watchdog::abort_all, this, cliques_, reason);
}

// All at once, since one abort may wait for a kernel that only another abort ends.
void Watchdog::abort_all(const std::vector<std::weak_ptr<Clique>>& cliques,
                         const std::string& reason) const {
  std::vector<std::future<void>> aborts;
  for (const std::weak_ptr<Clique>& each : cliques) {
    aborts.push_back(std::async(std::launch::async, [&] {
      if (const std::shared_ptr<Clique> clique = each.lock()) clique->abort(reason);
    }));
  }
  const TimePoint limit = Clock::now() + settings_.gpu_abort_limit;
  for (const std::future<void>& abort : aborts) {
    if (abort.wait_until(limit) != std::future_status::ready) give_up(reason);
  }
}

// An error could not reach a program that waits for its GPU, and only an exit frees that.
void Watchdog::give_up(const std::string& reason) const {
  log_(LogLevel::kFatal, "the GPU did not stop within ", in_seconds(settings_.gpu_abort_limit),
       " s of the job's failure, so this process ends. The job failed because ", reason);
  std::_Exit(1);
}

void Watchdog::lose(Launch& launch) const {
  launch.why_lost = shut_down_because(failure_.value_or(""));
  launch.lost = true;
}

void Watchdog::run() {
  TimePoint last_work = Clock::now();
  std::optional<Wait> for_oldest;
  Lock lock(mutex_);
  while (!stopping_ || !tickets_.empty()) {
    if (in_nccl_ || !tickets_.empty()) last_work = Clock::now();
    if (!tickets_.empty()) {
      Ticket& oldest = tickets_.front();  // Adding to a deque moves nothing.
      lock.unlock();
      const bool finished = has_finished(oldest);
      if (finished) oldest.owners.clear();
      lock.lock();
      if (finished) {
        tickets_.pop_front();
        for_oldest.reset();
        ++retired_count_;
        retired_.notify_all();
        continue;
      }
      if (!for_oldest) for_oldest = Wait{oldest.label};
      if (failure_ && Clock::now() > failed_at_ + settings_.gpu_abort_limit &&
          Clock::now() > for_oldest->since + settings_.gpu_abort_limit) {
        give_up(*failure_);
      }
      check_deadline(lock, *for_oldest, cat("finished on GPU ", oldest.clique->gpu().index()));
    } else if (in_nccl_) {
      check_deadline(lock, *in_nccl_, "connected to the other ranks' GPUs");
    }
    asleep_ = Clock::now() > last_work + kLinger && !in_nccl_ && tickets_.empty();
    if (!stopping_ || !tickets_.empty())
      work_.wait_until(lock, asleep_ ? kNever : Clock::now() + kPoll);
    asleep_ = false;
  }
}

void Watchdog::check_deadline(Lock& lock, Wait& wait, const std::string& goal) {
  const Duration waited = Clock::now() - wait.since;
  const bool fails = settings_.gpu_timeout > Duration() && waited > settings_.gpu_timeout;
  const bool warns =
      !wait.warned && !settings_.stall_check_disable && waited > settings_.stall_warning;
  if (failure_ || !(fails || warns)) return;
  wait.warned = true;
  const std::string trouble = cat(
      wait.label, " has not ", goal, " after ", in_seconds(waited),
      " s, though all ranks have submitted it. A kernel hangs on some rank, or NCCL cannot "
      "reach one; NCCL_DEBUG=INFO shows its links. RINGFUSE_GPU_TIMEOUT_SECONDS sets the limit");
  if (!fails) return log_(LogLevel::kWarning, trouble);
  lock.unlock();
  fail(trouble);
  lock.lock();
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
  const TimePoint begin =
      std::clamp(end - since(ticket.launch->begin), std::min(last_end, end), end);
  const EventPtr& ready = ticket.launch->ready;
  ticket.report({ready ? end - since(ready) : begin, begin, end});
  last_event = ticket.launch->end;
  last_end = end;
}

}  // namespace ringfuse::cuda
