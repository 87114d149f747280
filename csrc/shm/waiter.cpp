#include "shm/waiter.h"

#include <sched.h>

#include <algorithm>
#include <optional>

#include "ringfuse/errors.h"

namespace ringfuse {
namespace {

using namespace std::chrono_literals;

constexpr int kQuickSpins = 128;
// A few times what it costs to sleep and be woken.
constexpr Duration kSpin = 200us;
// In a transfer the peer is at work, or soon will be. A rank that slept would make it sleep in
// turn, and come back to cold caches.
constexpr Duration kTransferSpin = 2ms;
// Ranks of another "host" may share these cores unseen: containers, virtual machines.
constexpr Duration kSpinWithoutYielding = 20us;
// The progress thread takes its time from the program's own work.
constexpr Duration kBackgroundSpin = 20us;
// A poll comes at most this fraction of the wait so far too late.
constexpr int kPollsPerWait = 16;
constexpr Duration kShortestPoll = 20us;
constexpr Duration kDoze = 2ms;
constexpr Duration kLongestPoll = 16ms;
constexpr Duration kLongestPause = 1ms;
constexpr Duration kLongestSleep = 250ms;
constexpr Duration kStalled = 1s;

class Asleep {
 public:
  Asleep(WaitSlot& wait_slot, std::atomic<int>& sleepers, int peer)
      : slot_(wait_slot), sleepers_(sleepers) {
    slot_.awaited = peer;
    slot_.occupied = true;
    ++sleepers_;
  }
  Asleep(const Asleep&) = delete;
  Asleep& operator=(const Asleep&) = delete;
  ~Asleep() {
    --sleepers_;
    slot_.occupied = false;
  }

 private:
  WaitSlot& slot_;
  std::atomic<int>& sleepers_;
};

}  // namespace

Duration poll_interval(Duration waited, Duration slack) {
  return std::clamp(std::max(waited / kPollsPerWait, slack), kShortestPoll, kLongestPoll);
}

Waiter::Waiter(const Health& health, Interrupter* interrupter)
    : Waiter(health, own_slot_, own_sleepers_, true) {
  interrupter_ = interrupter;
}

Waiter::Waiter(const Health& health, WaitSlot& wait_slot, std::atomic<int>& sleepers, bool crowded)
    : health_(health),
      slot_(wait_slot),
      sleepers_(sleepers),
      crowded_(crowded),
      quick_spins_(crowded ? 1 : kQuickSpins) {}

void Waiter::serve_program(Interrupter* interrupter) {
  waiters_ = nullptr;
  interrupter_ = interrupter;
}

void Waiter::serve_background(const std::atomic<int>& waiters) {
  waiters_ = &waiters;
  interrupter_ = nullptr;
}

Duration Waiter::slack_for(const Awaited& awaited) const {
  return competes() ? awaited.slack : Duration();
}

Duration Waiter::spin_for(const Awaited& awaited, TimePoint start) const {
  if (slack_for(awaited) > kBackgroundSpin) return {};
  const bool peer_is_waking = !competes() && start - woke_peer_at_ < kTransferSpin;
  if (awaited.is_outside() || (awaited.between_transfers && !peer_is_waking)) {
    return competes() ? kBackgroundSpin : kSpin;
  }
  return competes() || crowded_ ? kSpin : kTransferSpin;
}

bool Waiter::keep_waiting(const std::function<bool()>& ready, const Awaited& awaited) {
  TimePoint now = Clock::now();
  // A long wait breaks off often to handle signals. It must not spin and poll afresh each time.
  const TimePoint start = now - paused_at_ < kLongestPause ? paused_wait_start_ : now;
  paused_at_ = {};
  const Duration spin = spin_for(awaited, start);
  for (; now < std::min(start + spin, awaited.deadline); now = Clock::now()) {
    if (ready()) return true;
    if (crowded_ || (!competes() && (awaited.is_outside() || now - start > kSpinWithoutYielding))) {
      sched_yield();
    } else {
      relax();
    }
  }
  return sleep_until(ready, awaited, start);
}

bool Waiter::sleep_until(const std::function<bool()>& ready, const Awaited& awaited,
                         TimePoint start) {
  if (awaited.before_sleep) awaited.before_sleep();
  const Asleep asleep(slot_, sleepers_, awaited.peer);
  const bool needs_network = awaited.network || errand_;
  std::optional<Alarm::Set> alarm;
  while (true) {
    if (needs_network && alarm_ != nullptr && !alarm &&
        Clock::now() >= start + slack_for(awaited)) {
      alarm.emplace(*alarm_, slot_.bell);
    }
    const std::uint32_t ticket = slot_.bell.ticket();
    // Read first: a rank does its part before it leaves, so `ready` then sees that part.
    const bool hopeless = !health_.allows(round_);
    if (ready()) return true;
    if (hopeless) throw ShutdownError(health_.reason());
    const TimePoint now = Clock::now();
    if (now >= awaited.deadline) {
      paused_wait_start_ = start;
      paused_at_ = now;
      return false;
    }
    if (!awaited.between_transfers) check_stalled_transfer(now - start);
    if (errand_ && !awaited.network) errand_();
    const bool may_doze = on_doze_ && awaited.network && awaited.between_transfers && !alarm;
    if (may_doze && roused_.exchange(false)) start = now;
    const Duration nap = awaited.polls || (needs_network && !alarm)
                             ? poll_interval(now - start, slack_for(awaited))
                             : kLongestSleep;
    if (may_doze && nap >= kDoze) on_doze_();
    slot_.bell.sleep(ticket, std::min(nap, awaited.deadline - now));
  }
}

void Waiter::check_stalled_transfer(Duration waited) const {
  if (waited < kStalled) return;
  if (interrupter_ != nullptr && interrupter_->interrupt_pending()) {
    throw Error("it was interrupted in the middle of a transfer");
  }
  if (waited > kStalledAfterLeave && round_ > 0 && !health_.whole()) {
    throw Error("its transfer stood still after another rank had left");
  }
}

}  // namespace ringfuse
