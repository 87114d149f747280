#include "collectives/calibrate.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "collectives/collectives.h"
#include "core/clock.h"

namespace ringfuse {
namespace {

constexpr std::size_t kTinyBytes = 8;
constexpr std::size_t kMiddleBytes = std::size_t{64} << 10;
constexpr std::size_t kLargeBytes = std::size_t{8} << 20;
constexpr int kSamples = 7;

// The median, on the slowest rank.
double microseconds_for(Context& context, Algorithm algorithm, std::size_t bytes) {
  const Topology& topology = context.topology;
  const Route route{algorithm, topology.host_count() > 1 && topology.largest_host() > 1};
  std::byte* memory = context.shards.reserve(bytes);
  std::memset(memory, 0, bytes);
  Fused zeros(DType::kFloat32);
  zeros.append(memory, bytes / sizeof(float));
  std::array<double, kSamples> times{};
  for (double& time : times) {
    const TimePoint start = Clock::now();
    allreduce(context, route, {}, zeros, zeros);
    time = std::chrono::duration<double, std::micro>(Clock::now() - start).count();
  }
  std::ranges::sort(times);
  const std::span median(&times[kSamples / 2], 1);
  std::memcpy(memory, median.data(), median.size_bytes());
  auto* shared = reinterpret_cast<double*>(memory);  // The transport may see only our own memory.
  allreduce_values(context, ReduceOp::kMax, std::span(shared, 1));
  return *shared;
}

// A cost is linear in each parameter, so one measurement settles one of them.
void fit(Context& context, double CostModel::*parameter, Algorithm algorithm, int members,
         std::size_t bytes) {
  CostModel& costs = context.costs;
  const double measured = microseconds_for(context, algorithm, bytes);
  costs.*parameter = 0;
  const double rest = cost_of(algorithm, costs, members, bytes);
  costs.*parameter = 1;
  const double slope = cost_of(algorithm, costs, members, bytes) - rest;
  constexpr double kLeastShare = 0.1;  // Noise must not make a parameter zero or negative.
  costs.*parameter = std::max(measured - rest, kLeastShare * measured) / slope;
}

// Keeps the present setting unless another is clearly quicker.
template <class Value>
void choose(Context& context, Algorithm algorithm, Value& setting,
            std::initializer_list<Value> others) {
  constexpr double kClearGain = 0.95;
  Value best = setting;
  double time_to_beat = kClearGain * microseconds_for(context, algorithm, kLargeBytes);
  for (const Value& other : others) {
    setting = other;
    const double time = microseconds_for(context, algorithm, kLargeBytes);
    if (time < time_to_beat) best = other;
    time_to_beat = std::min(time_to_beat, time);
  }
  setting = best;
}

}  // namespace

void calibrate(Context& context) {
  const int ranks = context.topology.size();
  const int hosts = context.topology.host_count();
  if (hosts > 1) {
    fit(context, &CostModel::message, Algorithm::kRecursiveDoubling, hosts, kTinyBytes);
    fit(context, &CostModel::network_byte, Algorithm::kRing, hosts, kLargeBytes);
  } else if (ranks > 1) {
    choose(context, Algorithm::kTwoShot, context.costs.host_slice_bytes,
           {kWindowBytes / 8, kWindowBytes / 4, kWindowBytes});
    fit(context, &CostModel::barrier, Algorithm::kOneShot, ranks, kTinyBytes);
    fit(context, &CostModel::host_byte, Algorithm::kOneShot, ranks, kMiddleBytes);
  }
}

}  // namespace ringfuse
