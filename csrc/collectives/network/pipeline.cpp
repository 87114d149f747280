#include "collectives/network/pipeline.h"

#include <algorithm>
#include <deque>

#include "core/range.h"

namespace ringfuse {
namespace {

static_assert(kFirstLaneTag + kMostLanes <= kPointToPointTag);

struct Lane {
  Lane(Transport& transport, const Team& team, int tag, std::byte* lane_memory)
      : wire(transport, team, tag), memory(lane_memory) {}

  ChunkTask task;
  Wire wire;
  std::byte* memory;
};

}  // namespace

void Pipeline::run(Context& context, const Team& team) const {
  const std::size_t depth = std::min(context.pacing.lanes, chunks);
  const std::size_t stride = divide_up(lane_bytes, kApart) * kApart;
  std::byte* memory = context.lanes.reserve(depth * stride);
  std::deque<Lane> lanes;
  for (std::size_t i = 0; i < depth; ++i) {
    lanes.emplace_back(context.transport, team, kFirstLaneTag + int(i), memory + i * stride);
  }
  const TimePoint start = Clock::now();
  std::int64_t moves = 0;
  const auto advance_one = [&](Lane& lane) {
    const bool moved = lane.task.advance(lane.wire);
    moves += moved ? 1 : 0;
    return moved;
  };
  const auto advance_any = [&] { return std::ranges::count_if(lanes, advance_one) > 0; };
  // What a part of the lanes takes to move. If the naps are what holds them up, it shrinks.
  const int part = is_one_step ? 2 : 4;
  const auto slack = [&] {
    if (moves >= std::int64_t(depth)) return (Clock::now() - start) / moves * int(depth) / part;
    if (context.pacing.rate == 0) return Duration();
    std::size_t sent = 0;
    for (const Lane& lane : lanes) sent += lane.wire.traffic().sent;
    return Duration(
        std::chrono::microseconds(std::int64_t(double(sent) / part / context.pacing.rate)));
  };
  const Waiter::Errand errand(context.host.waiter(), std::ref(advance_any));

  for (std::size_t step = 0; step < chunks + depth; ++step) {
    Lane& lane = lanes[step % depth];
    if (step >= depth) {
      const auto advance = [&] { return is_one_step ? advance_one(lane) : advance_any(); };
      while (!lane.task.done()) {
        context.host.waiter().until(advance, {.network = true, .slack = slack()});
      }
      finish(step - depth, lane.memory);
    }
    if (step < chunks) {
      lane.task = launch(step, lane.wire, lane.memory);
      if (!is_one_step) lane.task.advance(lane.wire);
    }
  }
  for (const Lane& lane : lanes) context.traffic += lane.wire.traffic();
}

void run_task(ChunkTask task, Wire& wire, Waiter& waiter) {
  while (!task.done()) waiter.until([&] { return task.advance(wire); }, {.network = true});
}

}  // namespace ringfuse
