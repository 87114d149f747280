#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#include "core/clock.h"
#include "core/health.h"
#include "ringfuse/communicator.h"
#include "shm/doorbell.h"

namespace ringfuse {

inline constexpr int kNoPeer = -1;
inline constexpr int kAnyPeer = -2;

// Once a rank has left, news of a death may no longer reach everyone.
inline constexpr Duration kStalledAfterLeave = std::chrono::seconds(60);

// How long to sleep before the next look at the network, and at least `slack`.
Duration poll_interval(Duration waited, Duration slack = {});

// Where a rank's peers look to see whether it sleeps, and for whom. All zeros is valid.
struct WaitSlot {
  Doorbell bell;
  std::atomic<bool> occupied{false};
  std::atomic<int> awaited{0};
};

// What a wait is for.
struct Awaited {
  int peer = kNoPeer;    // The local rank whose next step should wake the waiter.
  bool network = false;  // Whether it needs the transport, which moves only when it is called.
  bool polls = false;    // Whether it needs something else, of which nothing will tell it.
  // How long the network can go unwatched, as while the messages in flight keep the link busy. The
  // progress thread leaves the core to the program for that long.
  Duration slack{};
  // Between transfers a wait may time out, to be taken up later or by another thread.
  bool between_transfers = false;
  TimePoint deadline = kNever;
  std::function<void()> before_sleep = nullptr;

  [[nodiscard]] bool is_outside() const { return network || polls; }  // Of shared memory.
};

// Spins briefly, then sleeps, and throws `ShutdownError` if the wait can no longer end.
class Waiter {
 public:
  // One that no peer wakes: for the network alone.
  Waiter(const Health& health, Interrupter* interrupter);
  // `sleepers` counts the occupied wait slots of the host. `crowded` says that ranks outnumber
  // cores.
  Waiter(const Health& health, WaitSlot& wait_slot, std::atomic<int>& sleepers, bool crowded);

  // With an alarm, a wait for the network sleeps until that rings, and does not poll.
  void listen_to(Alarm* alarm) { alarm_ = alarm; }

  // With none, `on_doze` hears of each long nap between transfers. `rouse`, from any thread, makes
  // that wait poll as often as a new one.
  void report_dozing(std::function<void()> on_doze) { on_doze_ = std::move(on_doze); }
  void rouse() {
    roused_ = true;
    slot_.bell.ring();
  }

  // Says which thread waits from now on: the program's, or the one that competes with it. That
  // one has the core to itself while any of the program's threads are among the `waiters`.
  void serve_program(Interrupter* interrupter);
  void serve_background(const std::atomic<int>& waiters);

  // While one exists, waits for local ranks poll the network too. A transport moves only when it is
  // called, and a local rank may be held up, through another host, by a message of this one's.
  class [[nodiscard]] Errand {
   public:
    Errand(Waiter& waiter, std::function<void()> poll) : waiter_(waiter) {
      waiter_.errand_ = std::move(poll);
    }
    Errand(const Errand&) = delete;
    Errand& operator=(const Errand&) = delete;
    ~Errand() { waiter_.errand_ = nullptr; }

   private:
    Waiter& waiter_;
  };

  // Waits fail once a rank has left without finishing this round.
  void enter_round(std::uint64_t round) { round_ = round; }
  // Before work that waits for the peers' part in this round elsewhere, as NCCL's kernels do. If a
  // rank leaves without doing its part, this throws, or else that work `is_stranded`.
  void rely_on_round() {
    const std::uint64_t earlier = relied_on_round_.exchange(round_);
    if (!is_stranded()) return;
    relied_on_round_ = earlier;
    throw ShutdownError(health_.reason());
  }
  [[nodiscard]] bool is_stranded() const { return !health_.allows(relied_on_round_); }

  // A peer can take longer to wake than a wait spins. If this rank then slept, the two would go on
  // waking each other at every call.
  void note_woken_peer() { woke_peer_at_ = Clock::now(); }

  // Returns false at the deadline. `ready` is not called again after it has returned true.
  template <class Ready>
  bool until(Ready&& ready, const Awaited& awaited) {
    return (awaited.is_outside() ? ready() : briefly_until(ready)) ||
           keep_waiting(std::ref(ready), awaited);
  }

  // Spins for a few microseconds at most, and never throws.
  template <class Ready>
  bool briefly_until(Ready&& ready) const {
    for (int spin = quick_spins_; spin > 0; --spin) {
      if (ready()) return true;
      relax();
    }
    return false;
  }

 private:
  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  [[nodiscard]] bool competes() const { return waiters_ != nullptr && *waiters_ == 0; }
  [[nodiscard]] Duration slack_for(const Awaited& awaited) const;
  [[nodiscard]] Duration spin_for(const Awaited& awaited, TimePoint start) const;
  bool keep_waiting(const std::function<bool()>& ready, const Awaited& awaited);
  bool sleep_until(const std::function<bool()>& ready, const Awaited& awaited, TimePoint start);
  void check_stalled_transfer(Duration waited) const;

  const Health& health_;
  WaitSlot own_slot_;
  std::atomic<int> own_sleepers_{0};
  WaitSlot& slot_;
  std::atomic<int>& sleepers_;
  bool crowded_;
  int quick_spins_;
  const std::atomic<int>* waiters_ = nullptr;  // Only while it serves the progress thread.
  Interrupter* interrupter_ = nullptr;
  Alarm* alarm_ = nullptr;
  std::function<void()> on_doze_;
  std::atomic<bool> roused_{false};
  std::function<void()> errand_;
  std::uint64_t round_ = 0;
  std::atomic<std::uint64_t> relied_on_round_{0};
  TimePoint woke_peer_at_;
  // Of the last wait, if it reached its deadline.
  TimePoint paused_wait_start_;
  TimePoint paused_at_;
};

}  // namespace ringfuse
