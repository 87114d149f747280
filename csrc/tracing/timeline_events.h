#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <unordered_map>

#include "collectives/algorithm.h"
#include "ops/plan.h"
#include "timeline/trace_file.h"

namespace ringfuse {

// Turns what the engine did into trace events, and gives each operation a track. It runs on the
// writer's thread. docs/timeline.md describes the result.
class TimelineEvents {
 public:
  TimelineEvents(timeline::TraceFile& file, bool mark_cycles);

  void submitted(const Operation& operation, TimePoint time);
  void agreed(int set, std::uint64_t round, std::span<const OperationPtr> operations,
              TimePoint waiting_since, TimePoint time);
  void transferred(int set, const Batch& batch, Route route, TimePoint begin, TimePoint end);
  void ran_on_gpu(int gpu, const Batch& batch, TimePoint begin, TimePoint end);
  void messaged(const Operation& operation, std::string_view route, TimePoint end);
  void completed(const Operation& operation, TimePoint time);

  void span_began(int thread, const std::string& name, TimePoint time);
  void span_ended(int thread, TimePoint time);

 private:
  int track_of(const Operation& operation);
  int track_of_engine(int set);
  int track_of_thread(int thread);

  timeline::TraceFile& file_;
  bool mark_cycles_;
  std::uint64_t batches_ = 0;
  std::unordered_map<int, int> engine_tracks_;
  std::set<int> named_gpus_;
  std::unordered_map<int, int> thread_tracks_;
  std::unordered_map<std::uint64_t, int> named_tracks_;
  // Unnamed operations, messages and names past a limit borrow a track while they are in flight.
  std::unordered_map<std::uint64_t, int> borrowed_tracks_;
  std::set<int> free_tracks_;
};

}  // namespace ringfuse
