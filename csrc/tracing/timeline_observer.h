#pragma once

#include "ops/observer.h"
#include "tracing/timeline_recorder.h"

namespace ringfuse {

// Records what the engine of one set of ranks does.
class TimelineObserver final : public Observer {
 public:
  TimelineObserver(TimelineRecorder& recorder, int set) : recorder_(recorder), set_(set) {}

  [[nodiscard]] bool listening() const override { return recorder_.recording(); }
  void on_submit(const OperationPtr& operation) override;
  void on_wait_begin() override;
  void on_agreement(std::uint64_t round, std::span<const OperationPtr> operations) override;
  void on_transfer_begin() override;
  void on_transfer_end(const Batch& batch, Route route) override;
  GpuReport on_gpu_launch(const Batch& batch, int gpu) override;
  void on_message(const OperationPtr& operation, std::string_view route) override;
  void on_complete(const OperationPtr& operation) override;

 private:
  void mark_start();

  TimelineRecorder& recorder_;
  int set_;
  TimePoint started_{};  // Of the driver's current round or transfer; zero if that was not seen.
};

}  // namespace ringfuse
