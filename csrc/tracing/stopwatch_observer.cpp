#include "tracing/stopwatch_observer.h"

#include <stdexcept>
#include <utility>

namespace ringfuse {
namespace {

bool would_compress(const Batch& batch) {
  const bool is_wide =
      batch.wire_dtype() == DType::kFloat32 || batch.wire_dtype() == DType::kFloat64;
  return is_wide && batch.first().kind == Kind::kAllreduce;
}

}  // namespace

void StopwatchSlot::set(std::shared_ptr<Stopwatch> stopwatch) {
  if (owned_) throw std::invalid_argument("the communicator has a stopwatch already");
  owned_ = std::move(stopwatch);
  current_.store(owned_.get(), std::memory_order_release);
}

// The stopwatch outlives a job that fails in mid-transfer.
StopwatchObserver::~StopwatchObserver() {
  if (started_ == TimePoint()) return;
  slot_.get()->on_transfer_end({}, {Phase::kTransfer, started_, started_});
}

void StopwatchObserver::on_submit(const OperationPtr& operation) {
  if (Stopwatch* stopwatch = slot_.get()) stopwatch->on_submit();
  next_->on_submit(operation);
}

void StopwatchObserver::on_agreement(std::uint64_t round,
                                     std::span<const OperationPtr> operations) {
  Stopwatch* stopwatch = slot_.get();
  if (stopwatch != nullptr && set_ == 0) stopwatch->on_agreement(round, Clock::now());
  next_->on_agreement(round, operations);
}

void StopwatchObserver::on_transfer_begin() {
  Stopwatch* stopwatch = slot_.get();
  if (stopwatch != nullptr && started_ == TimePoint()) {
    stopwatch->on_transfer_begin(started_ = Clock::now());
  }
  next_->on_transfer_begin();
}

void StopwatchObserver::on_transfer_end(const Batch& batch, Route route) {
  next_->on_transfer_end(batch, route);
  if (started_ == TimePoint()) return;
  Stopwatch& stopwatch = *slot_.get();
  TimedSpan span{Phase::kTransfer, std::exchange(started_, {}), Clock::now()};
  if (stopwatch.keeps_spans()) {
    span.collective = capital_name_of(batch.first().kind);
    span.tensor = batch.first().label(batch.members.front().index);
    span.tensors = batch.members.size();
    span.bytes = batch.bytes;
  }
  const bool on_network = route.uses_network();
  stopwatch.on_transfer_end({batch.bytes, on_network, on_network && would_compress(batch)},
                            std::move(span));
}

}  // namespace ringfuse
