// The part of the engine that works while the program does something else.
#include "core/bytes.h"
#include "core/os/thread.h"
#include "engine/engine.h"

namespace ringfuse {
namespace {

constexpr int kMostHoldBacks = 10;
// A job may have thousands of process sets, so one has the thread only while it is in use.
constexpr Duration kLongestIdleInSubset = std::chrono::seconds(1);

}  // namespace

// Another set needs the launch turn that this rank has promised in `round` (`cuda/launch_turn.h`).
void Engine::recall(std::uint64_t round) {
  std::string mail;
  append_record(mail, round);
  control_.mail_all(Mailbox::kRecalls, mail);
}

// On the control thread, which must not wait for the mutex: a call to CUDA may hold that.
void Engine::hear_recall(std::string_view mail) {
  recalled_round_ = std::max(recalled_round_.load(), take_record<std::uint64_t>(mail));
  host_.mine().wait_slot.bell.ring();
  host_.mine().progress_bell.ring();
}

// For the progress owner, or while there is none.
bool Engine::is_recalled() const { return recalled_round_ > driver_->published_round() && !ended_; }

// While progress has no owner. Published work needs a driver, since peers may be waiting on it.
// Work that is only submitted is left for its own wait unless somebody needs it sooner.
bool Engine::has_background_work() const {
  if (driver_->busy() || is_recalled()) return true;
  const bool round_is_open = host_.mine().summoned_to_round > driver_->published_round();
  return !submitted_.empty() &&
         (eager_ || submitted_for_gpu_ || polled_ || round_is_open || driver_->peers_wait());
}

// A peer may ring for work that is only submitted, or to recall a promise. An owner looks again
// when it hands over.
bool Engine::may_need_progress_thread() const {
  return has_progress_thread_ && !leaving_ && !has_progress_owner_ &&
         (!submitted_.empty() || driver_->busy() || gpu_.makes_promises());
}

void Engine::start_progress_thread() {
  if (progress_thread_.joinable()) progress_thread_.join();
  progress_thread_runs_ = true;
  progress_thread_ = start_thread("ringfuse-work", [this] { run_progress_thread(); });
}

void Engine::wake_progress_thread_if_useful(Lock& lock) {
  if (progress_thread_awake_ || has_progress_owner_) return;
  if (!progress_thread_runs_ && may_need_progress_thread()) {
    try {
      start_progress_thread();
    } catch (const Error& error) {
      has_progress_thread_ = false;  // Polls and waits then drive, and find the failure.
      lock.unlock();
      fail(error.what());
      return lock.lock();
    }
  }
  if (!has_background_work()) return;
  progress_thread_awake_ = true;
  host_.mine().progress_bell.ring();
}

void Engine::run_progress_thread() {
  Doorbell& bell = host_.mine().progress_bell;
  const auto useful = [&] {
    return !leaving_ && !has_progress_owner_ && waiters_ == 0 && has_background_work();
  };
  Lock lock(mutex_);
  while (!leaving_ && progress_thread_runs_) {
    const std::uint32_t ticket = bell.ticket();
    progress_thread_awake_ = useful();
    if (!progress_thread_awake_) {
      const std::uint64_t calls_before = calls_;
      lock.unlock();
      group_.set == 0 ? bell.sleep(ticket) : bell.sleep(ticket, kLongestIdleInSubset);
      lock.lock();
      const bool was_idle = calls_ == calls_before && bell.ticket() == ticket;
      progress_thread_runs_ = group_.set == 0 || !was_idle || may_need_progress_thread();
      continue;
    }
    if (!is_recalled()) hold_back(lock);
    if (!useful()) continue;
    host_.waiter().serve_background(waiters_);
    const std::uint64_t first_round = driver_->finished_round();
    const auto stop = [&] {
      const bool caught_up = driver_->finished_round() > first_round && !driver_->busy();
      return caught_up || waiters_ > 0 || leaving_;
    };
    drive(lock, std::ref(stop), kNever);
  }
}

// Lets a burst of submissions end, so that it fuses, or so that its own thread comes to wait.
void Engine::hold_back(Lock& lock) {
  const auto is_urgent = [&] { return urgent_operations_ > 0 || leaving_; };
  for (int pause = 0; pause < kMostHoldBacks && !polled_; ++pause) {
    const std::uint64_t calls_before = calls_;
    if (changed_.wait_for(lock, services_->settings.hold_back, is_urgent)) return;
    if (calls_ == calls_before) return;
  }
}

}  // namespace ringfuse
