#pragma once

#include <atomic>
#include <memory>

#include "ops/observer.h"
#include "tracing/phase_timer.h"

namespace ringfuse {

// The phase timer of a rank's engines. It is set at most once, while they run.
class PhaseTimerSlot {
 public:
  void set(std::shared_ptr<PhaseTimer> phase_timer);
  [[nodiscard]] PhaseTimer* get() const { return current_.load(std::memory_order_acquire); }
  [[nodiscard]] std::shared_ptr<PhaseTimer> share() const {
    return get() == nullptr ? nullptr : owned_;
  }

 private:
  std::shared_ptr<PhaseTimer> owned_;
  std::atomic<PhaseTimer*> current_{nullptr};
};

// Tells the phase timer, if there is one, that this thread waits for the engine.
class Blocked {
 public:
  explicit Blocked(PhaseTimer* phase_timer) : phase_timer_(phase_timer) {
    if (phase_timer_ != nullptr) phase_timer_->on_block(Clock::now());
  }
  Blocked(const Blocked&) = delete;
  Blocked& operator=(const Blocked&) = delete;
  ~Blocked() {
    if (phase_timer_ != nullptr) phase_timer_->on_unblock(Clock::now());
  }

 private:
  PhaseTimer* phase_timer_;
};

// Tells it of one engine's rounds and transfers, and passes everything on to the timeline.
class PhaseTimerObserver final : public Observer {
 public:
  PhaseTimerObserver(const PhaseTimerSlot& slot, int set, std::unique_ptr<Observer> next)
      : slot_(slot), set_(set), next_(std::move(next)) {}
  PhaseTimerObserver(const PhaseTimerObserver&) = delete;
  PhaseTimerObserver& operator=(const PhaseTimerObserver&) = delete;
  ~PhaseTimerObserver() override;

  [[nodiscard]] bool listening() const override {
    return slot_.get() != nullptr || next_->listening();
  }
  void on_submit(const OperationPtr& operation) override;
  void on_wait_begin() override { next_->on_wait_begin(); }
  void on_agreement(std::uint64_t round, std::span<const OperationPtr> operations) override;
  void on_transfer_begin() override;
  void on_transfer_end(const Batch& batch, Route route) override;
  GpuReport on_gpu_launch(const Batch& batch, int gpu) override;
  void on_message(const OperationPtr& operation, std::string_view route) override {
    next_->on_message(operation, route);
  }
  void on_complete(const OperationPtr& operation) override { next_->on_complete(operation); }

 private:
  const PhaseTimerSlot& slot_;
  int set_;
  std::unique_ptr<Observer> next_;
  TimePoint started_{};  // Of the transfer that the phase timer knows to be running, if any.
};

}  // namespace ringfuse
