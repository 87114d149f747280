#include "tracing/timeline_recorder.h"

#include "core/os/thread.h"
#include "timeline/trace_writer.h"
#include "tracing/timeline_events.h"

namespace ringfuse {

struct TimelineRecorder::Recording {
  Recording(timeline::TraceFile& file, bool mark_cycles)
      : events(file, mark_cycles), writer(file) {}

  TimelineEvents events;
  timeline::TraceWriter writer;
};

TimelineRecorder::TimelineRecorder() = default;
TimelineRecorder::~TimelineRecorder() = default;

void TimelineRecorder::start(timeline::TraceFile& file, bool mark_cycles) {
  const std::lock_guard lock(mutex_);
  recording_ = std::make_unique<Recording>(file, mark_cycles);
  active_ = true;
}

void TimelineRecorder::stop() {
  std::unique_lock lock(mutex_);
  active_ = false;
  const std::unique_ptr<Recording> finished = std::move(recording_);
  lock.unlock();
  if (finished) finished->writer.finish();
}

void TimelineRecorder::record(std::function<void(TimelineEvents&, TimePoint)> write) {
  const std::lock_guard lock(mutex_);
  if (!recording_) return;
  recording_->writer.post([write = std::move(write), events = &recording_->events,
                           now = Clock::now()](timeline::TraceFile&) { write(*events, now); });
}

void TimelineRecorder::begin_span(std::string_view name) {
  if (!recording()) return;
  record([thread = thread_id(), name = std::string(name)](TimelineEvents& events, TimePoint now) {
    events.span_began(thread, name, now);
  });
}

void TimelineRecorder::end_span() {
  if (!recording()) return;
  record([thread = thread_id()](TimelineEvents& events, TimePoint now) {
    events.span_ended(thread, now);
  });
}

}  // namespace ringfuse
