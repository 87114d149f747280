#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>

#include "core/clock.h"

namespace timeline {
class TraceFile;
}

namespace ringfuse {

class TimelineEvents;

// The hot path's half of the timeline: it reads the clock and queues the rest for the writer.
class TimelineRecorder {
 public:
  TimelineRecorder();
  ~TimelineRecorder();

  // The file is in use until `stop` returns. `stop` throws if a write failed.
  void start(timeline::TraceFile& file, bool mark_cycles);
  void stop();
  [[nodiscard]] bool recording() const { return active_.load(std::memory_order_relaxed); }

  // `write` runs later, on the writer's thread, and gets the time of this call.
  void record(std::function<void(TimelineEvents&, TimePoint)> write);

  void begin_span(std::string_view name);
  void end_span();

 private:
  struct Recording;

  std::atomic<bool> active_{false};
  std::mutex mutex_;
  std::unique_ptr<Recording> recording_;
};

}  // namespace ringfuse
