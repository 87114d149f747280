#include "tracing/phase_timer_observer.h"

#include <stdexcept>
#include <utility>

#include "cuda/ordering.h"

namespace ringfuse {
namespace {

bool would_compress(const Batch& batch) {
  const bool is_wide =
      batch.wire_dtype() == DType::kFloat32 || batch.wire_dtype() == DType::kFloat64;
  return is_wide && batch.first().kind == Kind::kAllreduce && !batch.codec();
}

std::size_t compressed_bytes(const Batch& batch) {
  const std::size_t count = batch.bytes / size_of(batch.dtype());
  const std::optional<Codec> codec = batch.codec();
  return codec ? codec->bytes_for(count + Codec::kBlock - 1) : count * size_of(batch.wire_dtype());
}

}  // namespace

void PhaseTimerSlot::set(std::shared_ptr<PhaseTimer> phase_timer) {
  if (owned_) throw std::invalid_argument("the communicator has a phase timer already");
  owned_ = std::move(phase_timer);
  current_.store(owned_.get(), std::memory_order_release);
}

// The phase timer outlives a job that fails in mid-transfer.
PhaseTimerObserver::~PhaseTimerObserver() {
  if (started_ == TimePoint()) return;
  slot_.get()->on_transfer_end({}, {Phase::kTransfer, started_, started_});
}

void PhaseTimerObserver::on_submit(const OperationPtr& operation) {
  if (PhaseTimer* phase_timer = slot_.get()) phase_timer->on_submit();
  next_->on_submit(operation);
}

void PhaseTimerObserver::on_agreement(std::uint64_t round,
                                      std::span<const OperationPtr> operations) {
  PhaseTimer* phase_timer = slot_.get();
  if (phase_timer != nullptr && set_ == 0) phase_timer->on_agreement(round, Clock::now());
  next_->on_agreement(round, operations);
}

void PhaseTimerObserver::on_transfer_begin() {
  PhaseTimer* phase_timer = slot_.get();
  if (phase_timer != nullptr && started_ == TimePoint()) {
    phase_timer->on_transfer_begin(started_ = Clock::now());
  }
  next_->on_transfer_begin();
}

void PhaseTimerObserver::on_transfer_end(const Batch& batch, Route route) {
  next_->on_transfer_end(batch, route);
  if (started_ == TimePoint()) return;
  PhaseTimer& phase_timer = *slot_.get();
  TimedSpan span{Phase::kTransfer, std::exchange(started_, {}), Clock::now()};
  if (phase_timer.keeps_spans()) {
    span.collective = capital_name_of(batch.first().kind);
    span.tensor = batch.first().label(batch.members.front().index);
    span.tensors = batch.members.size();
    span.bytes = batch.bytes;
  }
  const bool on_network = route.uses_network();
  phase_timer.on_transfer_end({on_network ? compressed_bytes(batch) : batch.bytes, on_network,
                               on_network && would_compress(batch)},
                              std::move(span));
}

GpuReport PhaseTimerObserver::on_gpu_launch(const Batch& batch, int gpu) {
  GpuReport next = next_->on_gpu_launch(batch, gpu);
  std::shared_ptr<PhaseTimer> phase_timer = slot_.share();
  if (!phase_timer || batch.first().traits().is_message) return next;
  const cuda::Ordering* ordering = batch.first().ordering.get();
  const auto launch = phase_timer->on_gpu_launch(
      {.bytes = batch.bytes,
       .blocks = ordering != nullptr && ordering->blocks_default_stream(),
       .reduces = batch.first().traits().reduces});
  return [phase_timer = std::move(phase_timer), launch,
          next = std::move(next)](const GpuTimes& times) {
    phase_timer->on_gpu_transfer(launch, times);
    if (next) next(times);
  };
}

}  // namespace ringfuse
