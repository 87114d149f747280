#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string_view>

#include "core/clock.h"
#include "engine/observer.h"

namespace timeline {
class TraceFile;
}

namespace ringfuse {

// The hot path's half of the timeline: it reads the clock and queues the rest for the writer.
class TimelineObserver final : public Observer {
 public:
  TimelineObserver();
  ~TimelineObserver() override;

  // The file is in use until `stop` returns. `stop` throws if a write failed.
  void start(timeline::TraceFile& file, bool mark_cycles);
  void stop();
  [[nodiscard]] bool recording() const { return active_.load(std::memory_order_relaxed); }

  void begin_span(std::string_view name);
  void end_span();

  void on_submit(const OperationPtr& operation) override;
  void on_wait_begin() override;
  void on_agreement(std::uint64_t round, std::span<const OperationPtr> operations) override;
  void on_transfer_begin() override;
  void on_transfer_end(const Batch& batch, Route route) override;
  void on_complete(const OperationPtr& operation) override;

 private:
  struct Recording;

  template <class Write>
  void record(Write write);
  void mark_start();

  std::atomic<bool> active_{false};
  std::mutex mutex_;
  std::unique_ptr<Recording> recording_;
  TimePoint started_{};  // Of the driver's current round or transfer; zero if that was not seen.
};

}  // namespace ringfuse
