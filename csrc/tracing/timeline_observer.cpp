#include "tracing/timeline_observer.h"

#include "tracing/timeline_events.h"

namespace ringfuse {
namespace {

TimePoint start_or(TimePoint start, TimePoint end) { return start == TimePoint() ? end : start; }

}  // namespace

void TimelineObserver::mark_start() {
  started_ = recorder_.recording() ? Clock::now() : TimePoint();
}

void TimelineObserver::on_submit(const OperationPtr& operation) {
  if (!recorder_.recording()) return;
  recorder_.record(
      [operation](TimelineEvents& events, TimePoint now) { events.submitted(*operation, now); });
}

void TimelineObserver::on_wait_begin() { mark_start(); }

void TimelineObserver::on_agreement(std::uint64_t round, std::span<const OperationPtr> operations) {
  if (!recorder_.recording()) return;
  recorder_.record([set = set_, round, agreed = std::vector(operations.begin(), operations.end()),
                    start = started_](TimelineEvents& events, TimePoint now) {
    events.agreed(set, round, agreed, start_or(start, now), now);
  });
}

void TimelineObserver::on_transfer_begin() { mark_start(); }

void TimelineObserver::on_transfer_end(const Batch& batch, Route route) {
  if (!recorder_.recording()) return;
  recorder_.record(
      [set = set_, batch, route, start = started_](TimelineEvents& events, TimePoint now) {
        events.transferred(set, batch, route, start_or(start, now), now);
      });
}

GpuReport TimelineObserver::on_gpu_launch(const Batch& batch, int gpu) {
  if (!recorder_.recording()) return nullptr;
  return [&recorder = recorder_, batch, gpu](const GpuTimes& times) {
    recorder.record([batch, gpu, times](TimelineEvents& events, TimePoint /*now*/) {
      events.ran_on_gpu(gpu, batch, times.begin, times.end);
    });
  };
}

void TimelineObserver::on_message(const OperationPtr& operation, std::string_view route) {
  if (!recorder_.recording()) return;
  recorder_.record([operation, route](TimelineEvents& events, TimePoint now) {
    events.messaged(*operation, route, now);
  });
}

void TimelineObserver::on_complete(const OperationPtr& operation) {
  if (!recorder_.recording()) return;
  recorder_.record(
      [operation](TimelineEvents& events, TimePoint now) { events.completed(*operation, now); });
}

}  // namespace ringfuse
