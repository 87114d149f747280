#pragma once

#include <atomic>
#include <memory>

#include "ops/observer.h"
#include "tracing/stopwatch.h"

namespace ringfuse {

// The stopwatch of a rank's engines. It is set at most once, while they run.
class StopwatchSlot {
 public:
  void set(std::shared_ptr<Stopwatch> stopwatch);
  [[nodiscard]] Stopwatch* get() const { return current_.load(std::memory_order_acquire); }

 private:
  std::shared_ptr<Stopwatch> owned_;
  std::atomic<Stopwatch*> current_{nullptr};
};

// Tells the stopwatch, if there is one, that this thread waits for the engine.
class Blocked {
 public:
  explicit Blocked(Stopwatch* stopwatch) : stopwatch_(stopwatch) {
    if (stopwatch_ != nullptr) stopwatch_->on_block(Clock::now());
  }
  Blocked(const Blocked&) = delete;
  Blocked& operator=(const Blocked&) = delete;
  ~Blocked() {
    if (stopwatch_ != nullptr) stopwatch_->on_unblock(Clock::now());
  }

 private:
  Stopwatch* stopwatch_;
};

// Tells it of one engine's rounds and transfers, and passes everything on to the timeline.
class StopwatchObserver final : public Observer {
 public:
  StopwatchObserver(const StopwatchSlot& slot, int set, std::unique_ptr<Observer> next)
      : slot_(slot), set_(set), next_(std::move(next)) {}
  StopwatchObserver(const StopwatchObserver&) = delete;
  StopwatchObserver& operator=(const StopwatchObserver&) = delete;
  ~StopwatchObserver() override;

  [[nodiscard]] bool listening() const override {
    return slot_.get() != nullptr || next_->listening();
  }
  void on_submit(const OperationPtr& operation) override;
  void on_wait_begin() override { next_->on_wait_begin(); }
  void on_agreement(std::uint64_t round, std::span<const OperationPtr> operations) override;
  void on_transfer_begin() override;
  void on_transfer_end(const Batch& batch, Route route) override;
  std::function<void(TimePoint, TimePoint)> on_gpu_launch(const Batch& batch, int gpu) override {
    return next_->on_gpu_launch(batch, gpu);
  }
  void on_complete(const OperationPtr& operation) override { next_->on_complete(operation); }

 private:
  const StopwatchSlot& slot_;
  int set_;
  std::unique_ptr<Observer> next_;
  TimePoint started_{};  // Of the transfer that the stopwatch knows to be running, if any.
};

}  // namespace ringfuse
