#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "control/tree_query.h"
#include "core/settings.h"
#include "diagnostics/failure_snapshots.h"
#include "diagnostics/rank_state.h"

namespace ringfuse {

// Collects the snapshots of all ranks, for a stall report or for `ringfuse inspect`, which calls at
// a Unix socket. When the job fails, its thread tells this rank's snapshot to all, and saves it.
class Inspector {
 public:
  Inspector(RankState& rank_state, const Settings& settings);
  Inspector(const Inspector&) = delete;
  Inspector& operator=(const Inspector&) = delete;
  ~Inspector() { stop(); }

  // `control` is the whole job's, and must live until `stop`.
  void start(ControlPlane& control);
  // A record that is owed is saved first.
  void stop();

  // Of the ranks that answer. It asks twice, `gap` apart: the first time starts the clock of each
  // wait, and has the stacks taken.
  std::vector<RankSnapshot> collect(Duration gap);

  [[nodiscard]] const RankState& rank_state() const { return rank_state_; }

  void note_ending(const std::string& cause);
  // After `note_ending`: its cause, with what the ranks were doing. It waits a moment for theirs.
  std::string post_mortem(const std::string& cause);

 private:
  void serve();
  void answer_caller();
  void report_if_owed();

  RankState& rank_state_;
  const Settings& settings_;
  const Log log_;
  std::mutex collect_mutex_;
  std::optional<TreeQuery> query_;
  std::optional<FailureSnapshots> failure_snapshots_;  // From `start` on.
  std::mutex mutex_;
  std::condition_variable stop_asked_;
  std::atomic<bool> stopping_{false};
  std::atomic<bool> report_owed_{false};
  std::once_flag stopped_;
  FileDescriptor alarm_;
  FileDescriptor endpoint_;
  std::thread thread_;
};

}  // namespace ringfuse
