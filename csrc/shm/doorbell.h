#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <ctime>

#include "core/clock.h"

namespace ringfuse {

// Wakes one sleeping thread, from any process that maps it. The sleeper takes a ticket, checks its
// condition and then sleeps; a ring since the ticket ends the sleep at once. All zeros is valid.
class Doorbell {
 public:
  [[nodiscard]] std::uint32_t ticket() const { return rings_; }

  void sleep(std::uint32_t ticket) { wait(ticket, nullptr); }

  void sleep(std::uint32_t ticket, Duration limit) {
    const auto seconds = std::chrono::duration_cast<std::chrono::seconds>(limit);
    const timespec timeout{seconds.count(), std::chrono::nanoseconds(limit - seconds).count()};
    wait(ticket, &timeout);
  }

  void ring() {
    ++rings_;
    if (asleep_) syscall(SYS_futex, &rings_, FUTEX_WAKE, 1, nullptr, nullptr, 0);
  }

 private:
  void wait(std::uint32_t ticket, const timespec* timeout) {
    asleep_ = true;
    syscall(SYS_futex, &rings_, FUTEX_WAIT, ticket, timeout, nullptr, 0);
    asleep_ = false;
  }

  std::atomic<std::uint32_t> rings_{0};
  std::atomic<bool> asleep_{false};
};

// Rings bells for events that come from outside shared memory. Thread-safe.
class Alarm {
 public:
  // The bell rings at each event for as long as this exists.
  class [[nodiscard]] Set {
   public:
    Set(Alarm& alarm, Doorbell& bell) : alarm_(alarm), bell_(bell) { alarm.add(bell); }
    Set(const Set&) = delete;
    Set& operator=(const Set&) = delete;
    ~Set() { alarm_.remove(bell_); }

   private:
    Alarm& alarm_;
    Doorbell& bell_;
  };

  virtual ~Alarm() = default;

 private:
  virtual void add(Doorbell& bell) = 0;
  virtual void remove(Doorbell& bell) noexcept = 0;
};

}  // namespace ringfuse
