#include "collectives/network/link_meter.h"

#include <bit>
#include <utility>

#include "collectives/collectives.h"

namespace ringfuse {
namespace {

// Less than this may pass a traffic shaper as one burst.
constexpr std::size_t kLeastBytes = std::size_t{512} << 10;
constexpr std::uint64_t kLongestInterval = 256;

double microseconds_in(Duration duration) { return 1e6 * in_seconds(duration); }

}  // namespace

void LinkMeter::note(Context& context, std::size_t bytes, Traffic traffic, Duration took) {
  if (bytes < 2 * kLeastBytes) return;
  const std::size_t moved = std::max(traffic.sent, traffic.received);
  if (moved >= kLeastBytes) rate_ = std::max(rate_, double(moved) / microseconds_in(took));
  if (std::has_single_bit(++transfers_) || transfers_ % kLongestInterval == 0) agree(context);
}

void LinkMeter::agree(Context& context) {
  const auto least_of_all = [&] { allreduce_values<double>(context, ReduceOp::kMin, shared_); };
  least_of_all();  // The ranks then start together.
  const TimePoint start = Clock::now();
  least_of_all();
  const auto steps = double(std::bit_width(unsigned(context.topology.host_count() - 1)));
  shared_ = {rate_ > 0 ? std::exchange(rate_, 0) : kUnknown,
             -microseconds_in(Clock::now() - start) / steps,
             context.transport.favors_long_messages() ? 1.0 : 0.0};
  least_of_all();
  const auto [rate, minus_delay, all_favor_long] = shared_;
  delay_ = std::min(delay_, -minus_delay);
  if (rate == kUnknown) return;
  context.pacing = pacing_for({rate, delay_, all_favor_long > 0}, context.topology.host_count());
}

}  // namespace ringfuse
