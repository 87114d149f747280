#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "diagnostics/flight_recorder.h"
#include "diagnostics/rank_snapshot.h"
#include "ops/operation.h"

namespace ringfuse {

// A rank's unfinished operations, for a watcher on another thread. To keep the clock off the hot
// path, an operation's wait counts from the first look that finds it.
class PendingOps {
 public:
  // Lists a message for as long as a thread waits for it.
  class [[nodiscard]] Watched {
   public:
    Watched(PendingOps& pending, const Operation& message);
    Watched(const Watched&) = delete;
    Watched& operator=(const Watched&) = delete;
    ~Watched();

   private:
    PendingOps& pending_;
    const Operation& message_;
  };

  explicit PendingOps(std::mutex& guard) : guard_(guard) {}

  // With `guard` held. `add` returns true if the watcher has stopped looking, and must start again.
  bool add(Operation& operation) {
    recorder_.record(operation, operation.number, operation.options.name);
    if (operation.refused) return false;  // Nobody waits for it.
    operation.pending_slot = entries_.size();
    entries_.push_back({&operation, kNever});
    return !std::exchange(watched_, true);
  }
  // For a message, or a call that is over before it needs an `Operation`.
  void note_finished(const OpDescriptor& descriptor, std::uint64_t number, std::string_view name) {
    recorder_.record(descriptor, number, name);
  }
  void remove(const Operation& operation) {
    if (operation.stands_in || operation.refused) return;
    entries_.back().operation->pending_slot = operation.pending_slot;
    entries_[operation.pending_slot] = entries_.back();
    entries_.pop_back();
  }

  // These take `guard`. Nothing from `longest_wait` means that the watcher may stop looking.
  std::optional<Duration> longest_wait();
  // Without the set's ranks.
  RankSnapshot::Set snapshot();
  // Makes `snapshot` stay as it is now, before everything is failed. Returns whether anything
  // waits.
  bool seal();

 private:
  struct Entry {
    Operation* operation;
    TimePoint first_seen;
  };

  RankSnapshot::Set current_snapshot();
  template <class Visit>
  void for_each(Visit visit);

  std::mutex& guard_;
  std::vector<Entry> entries_;
  std::multimap<const Operation*, TimePoint> messages_;
  bool watched_ = false;
  std::optional<RankSnapshot::Set> sealed_;
  FlightRecorder recorder_;
};

}  // namespace ringfuse
