#include "engine/timeline_observer.h"

#include <unistd.h>

#include "engine/timeline_events.h"
#include "timeline/trace_writer.h"

namespace ringfuse {
namespace {

int thread_id() {
  static thread_local const int id = gettid();
  return id;
}

TimePoint start_or(TimePoint start, TimePoint end) { return start == TimePoint() ? end : start; }

}  // namespace

struct TimelineObserver::Recording {
  Recording(timeline::TraceFile& file, bool mark_cycles)
      : events(file, mark_cycles), writer(file) {}

  TimelineEvents events;
  timeline::TraceWriter writer;
};

TimelineObserver::TimelineObserver() = default;
TimelineObserver::~TimelineObserver() = default;

void TimelineObserver::start(timeline::TraceFile& file, bool mark_cycles) {
  const std::lock_guard lock(mutex_);
  recording_ = std::make_unique<Recording>(file, mark_cycles);
  active_ = true;
}

void TimelineObserver::stop() {
  std::unique_lock lock(mutex_);
  active_ = false;
  const std::unique_ptr<Recording> finished = std::move(recording_);
  lock.unlock();
  if (finished) finished->writer.finish();
}

// `write(events, now)` runs later, on the writer's thread.
template <class Write>
void TimelineObserver::record(Write write) {
  const std::lock_guard lock(mutex_);
  if (!recording_) return;
  recording_->writer.post([write = std::move(write), events = &recording_->events,
                           now = Clock::now()](timeline::TraceFile&) { write(*events, now); });
}

void TimelineObserver::mark_start() { started_ = recording() ? Clock::now() : TimePoint(); }

void TimelineObserver::begin_span(std::string_view name) {
  if (!recording()) return;
  record([thread = thread_id(), name = std::string(name)](TimelineEvents& events, TimePoint now) {
    events.span_began(thread, name, now);
  });
}

void TimelineObserver::end_span() {
  if (!recording()) return;
  record([thread = thread_id()](TimelineEvents& events, TimePoint now) {
    events.span_ended(thread, now);
  });
}

void TimelineObserver::on_submit(const OperationPtr& operation) {
  if (!recording()) return;
  record([operation](TimelineEvents& events, TimePoint now) { events.submitted(*operation, now); });
}

void TimelineObserver::on_wait_begin() { mark_start(); }

void TimelineObserver::on_agreement(std::uint64_t round, std::span<const OperationPtr> operations) {
  if (!recording()) return;
  record([round, agreed = std::vector(operations.begin(), operations.end()), start = started_](
             TimelineEvents& events, TimePoint now) {
    events.agreed(round, agreed, start_or(start, now), now);
  });
}

void TimelineObserver::on_transfer_begin() { mark_start(); }

void TimelineObserver::on_transfer_end(const Batch& batch, Route route) {
  if (!recording()) return;
  record([batch, route, start = started_](TimelineEvents& events, TimePoint now) {
    events.transferred(batch, route, start_or(start, now), now);
  });
}

void TimelineObserver::on_complete(const OperationPtr& operation) {
  if (!recording()) return;
  record([operation](TimelineEvents& events, TimePoint now) { events.completed(*operation, now); });
}

}  // namespace ringfuse
