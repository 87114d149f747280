#include "tracing/phase_timer.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace ringfuse {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kSmallBytes = 64 << 10;
// The caller's own work between two calls this close would go too, if they were fused.
constexpr Duration kGapInBurst = 100us;
constexpr std::size_t kMostWaits = 1 << 14;
constexpr std::size_t kMostSpans = 1 << 17;

}  // namespace

std::int64_t PhaseTimer::enter(Phase phase, TimePoint now) {
  const Lock lock(mutex_);
  charge(phase_, now);
  begin_step_if_due(phase_ = phase);
  return std::int64_t(step_.number);
}

void PhaseTimer::record(Phase phase, TimePoint end) {
  const Lock lock(mutex_);
  begin_step_if_due(phase);
  if (phase == Phase::kBackward) {  // A graph's waits for its buckets run beside the pass.
    note_wait(Clock::now());
    std::erase_if(waits_, [&](const Wait& wait) { return wait.begin < end; });
  }
  charge(phase, end);
}

void PhaseTimer::finish() {
  const Lock lock(mutex_);
  is_finished_ = has_forward_;
}

void PhaseTimer::stop() {
  const Lock lock(mutex_);
  if (phase_ != Phase::kOther || step_.number < 0) charge(phase_, Clock::now());
  if (has_forward_ || step_.number < 0) end_step();
  charged_ = TimePoint::max();  // What follows belongs to no step, nor to the start.
}

void PhaseTimer::begin_step_if_due(Phase phase) {
  const bool is_due = phase == Phase::kData ? has_forward_ : is_finished_;
  if (phase <= Phase::kForward && (is_due || step_.number < 0)) {
    const double number = step_.number + 1;
    end_step();
    step_.number = number;
  }
  if (step_.number < 0) return;
  has_forward_ |= phase == Phase::kForward;
  if (has_forward_ && (phase == Phase::kBackward || phase == Phase::kOptimizer)) {
    is_finished_ = true;
    step_.trains = 1;
  }
}

void PhaseTimer::end_step() {
  if (step_.begin > 0) steps_.push_back(step_);
  step_ = {};
  has_forward_ = is_finished_ = false;
}

// Call it before each change in who is blocked, or in what is being transferred.
void PhaseTimer::note_wait(TimePoint now) {
  if (now <= changed_) return;
  if (blocked_ > 0) {
    waits_.push_back(
        {transferring_ > 0 ? Phase::kTransfer : Phase::kWaiting, changed_, now, blocker_});
  }
  changed_ = now;
}

void PhaseTimer::charge(Phase phase, TimePoint end) {
  if (end <= charged_) return;
  note_wait(end);
  if (step_.begin == 0) step_.begin = in_seconds(charged_.time_since_epoch());
  keep({phase, charged_, end});
  Duration own = end - charged_;
  while (!waits_.empty() && waits_.front().begin < end) {
    Wait& wait = waits_.front();
    const TimePoint from = std::max(wait.begin, charged_);
    const TimePoint to = std::clamp(wait.end, from, end);
    step_.phases[std::size_t(wait.phase)] += in_seconds(to - from);
    own -= to - from;
    keep({wait.phase, from, to});
    if (wait.end > end) break;
    waits_.pop_front();
  }
  step_.phases[std::size_t(phase)] += in_seconds(own);
  charged_ = end;
}

void PhaseTimer::keep(TimedSpan span) {
  if (keeps_spans_ && spans_.size() < kMostSpans) spans_.push_back(std::move(span));
}

void PhaseTimer::keep_spans(bool keeps) {
  const Lock lock(mutex_);
  keeps_spans_ = keeps;
}

bool PhaseTimer::keeps_spans() const {
  const Lock lock(mutex_);
  return keeps_spans_;
}

std::vector<StepTimes> PhaseTimer::take_steps(TimePoint now) {
  const Lock lock(mutex_);
  if (step_.number < 0) {  // The program may never have any.
    charge(phase_, now);
    end_step();
  }
  return std::exchange(steps_, {});
}

std::vector<TimedSpan> PhaseTimer::take_spans() {
  const Lock lock(mutex_);
  return std::exchange(spans_, {});
}

// A backward pass that submits a bucket was not held up by another thread's wait for an earlier
// one.
void PhaseTimer::on_submit() {
  const Lock lock(mutex_);
  if (phase_ != Phase::kBackward) return;
  note_wait(Clock::now());
  while (!waits_.empty() && waits_.back().thread != std::this_thread::get_id()) waits_.pop_back();
}

void PhaseTimer::on_block(TimePoint now) {
  const Lock lock(mutex_);
  note_wait(now);
  blocker_ = std::this_thread::get_id();
  if (blocked_++ > 0) return;
  blocked_since_ = now;
  bytes_while_blocked_ = 0;
}

void PhaseTimer::on_unblock(TimePoint now) {
  const Lock lock(mutex_);
  note_wait(now);
  if (--blocked_ == 0 && bytes_while_blocked_ > 0 && bytes_while_blocked_ <= kSmallBytes) {
    const bool in_burst = blocked_since_ - last_small_call_ < kGapInBurst;
    ++step_.small_calls;
    step_.small_calling += in_seconds(now - (in_burst ? last_small_call_ : blocked_since_));
    step_.small_blocked += in_seconds(now - blocked_since_);
    last_small_call_ = now;
  }
  if (waits_.size() > kMostWaits) charge(phase_, now);
}

void PhaseTimer::on_agreement(std::uint64_t round, TimePoint now) {
  const Lock lock(mutex_);
  step_.round = double(round);
  step_.agreed = in_seconds(now.time_since_epoch());
}

void PhaseTimer::on_transfer_begin(TimePoint now) {
  const Lock lock(mutex_);
  note_wait(now);
  ++transferring_;
}

void PhaseTimer::on_transfer_end(const Traffic& traffic, TimedSpan span) {
  const Lock lock(mutex_);
  note_wait(span.end);
  --transferring_;
  bytes_while_blocked_ += traffic.bytes;
  ++step_.transfers;
  step_.transferring += in_seconds(span.end - span.begin);
  step_.bytes += double(traffic.bytes);
  if (traffic.uses_network) step_.network_bytes += double(traffic.bytes);
  if (traffic.is_compressible) step_.compressible_bytes += double(traffic.bytes);
  if (!span.collective.empty()) keep(std::move(span));
}

PhaseTimer::GpuLaunch PhaseTimer::on_gpu_launch(GpuLaunch launch) const {
  const Lock lock(mutex_);
  if (phase_ == Phase::kBackward) launch.backward = std::int64_t(step_.number);
  return launch;
}

// Of a backward pass's buckets, only the last has no computation left to hide behind. Which that
// was shows once a transfer from outside the pass ends.
void PhaseTimer::on_gpu_transfer(GpuLaunch launch, const GpuTimes& times) {
  const Lock lock(mutex_);
  // A kernel also waits for late ranks, so the quickest of its size tells what the links need.
  const auto bytes = double(std::max<std::size_t>(launch.bytes, 1));
  const double pace = in_seconds(times.end - times.begin) / bytes;
  double& least =
      least_seconds_a_byte_.try_emplace(int(std::bit_width(launch.bytes)), pace).first->second;
  least = std::min(least, pace);
  step_.gpu_transferring += least * bytes;
  if (std::exchange(gpu_backward_, launch.backward) != launch.backward) {
    add_gpu_delay(std::exchange(last_of_backward_, {}));
  }
  if (launch.blocks) {
    add_gpu_delay(times);
  } else if (launch.backward && launch.reduces) {
    last_of_backward_ = times;
  }
}

void PhaseTimer::add_gpu_delay(const GpuTimes& times) {
  const TimePoint from = std::max(times.ready, gpu_delayed_until_);
  if (times.end <= from) return;
  step_.gpu_delay += in_seconds(times.end - from);
  gpu_delayed_until_ = times.end;
}

}  // namespace ringfuse
