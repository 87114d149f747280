// The part of the engine that works while the program does something else.
#include "engine/engine.h"

namespace ringfuse {
namespace {

constexpr int kMostHoldBacks = 10;

}  // namespace

// While progress has no owner. Published work needs a driver, since peers may be waiting on it.
// Work that is only submitted is left for its own wait unless somebody needs it sooner.
bool Engine::has_background_work() const {
  if (driver_->busy()) return true;
  const bool round_is_open = host_.mine().summoned_to_round > driver_->published_round();
  return !submitted_.empty() &&
         (eager_ || submitted_for_gpu_ || polled_ || round_is_open || driver_->peers_wait());
}

void Engine::wake_progress_thread_if_useful() {
  if (progress_thread_awake_ || has_progress_owner_ || !has_background_work()) return;
  progress_thread_awake_ = true;
  host_.mine().progress_bell.ring();
}

void Engine::run_progress_thread() {
  Doorbell& bell = host_.mine().progress_bell;
  const auto useful = [&] {
    return !leaving_ && !has_progress_owner_ && waiters_ == 0 && has_background_work();
  };
  Lock lock(mutex_);
  while (!leaving_) {
    const std::uint32_t ticket = bell.ticket();
    progress_thread_awake_ = useful();
    if (!progress_thread_awake_) {
      lock.unlock();
      bell.sleep(ticket);
      lock.lock();
      continue;
    }
    hold_back(lock);
    if (!useful()) continue;
    host_.waiter().serve_background();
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
