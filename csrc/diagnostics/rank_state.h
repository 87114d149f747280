#pragma once

#include <condition_variable>
#include <mutex>
#include <string>
#include <vector>

#include "bootstrap/group_context.h"
#include "diagnostics/pending_ops.h"
#include "diagnostics/rank_snapshot.h"
#include "ringfuse/export.h"

namespace ringfuse {

// Gives this rank's snapshot, over all its process sets, to any thread and without waiting.
class RankState {
 public:
  explicit RankState(const GroupContext& job);

  void watch(PendingOps& pending, const GroupContext& group);
  void forget(const PendingOps& pending);
  // The first cause stays.
  void note_ending(const std::string& cause);

  // Its stack is the one asked for by the previous call, since an interpreter may be slow to
  // answer.
  RankSnapshot snapshot_with_stack();
  // With no stack.
  RankSnapshot snapshot();
  // The same, of one process set alone.
  [[nodiscard]] RankSnapshot snapshot_of(PendingOps& pending, const GroupContext& group) const;
  [[nodiscard]] const RankSnapshot& identity() const { return identity_; }

  // For a thread of the interpreter's. The first returns false once `dismiss` has been called.
  RINGFUSE_API bool await_stack_request();
  RINGFUSE_API void offer_stack(std::string place, std::string stack);
  void dismiss();

 private:
  struct Watched {
    PendingOps* pending;
    std::vector<int> ranks;
  };

  RankSnapshot identity_;
  std::mutex sets_mutex_;  // Taken before an engine's.
  std::vector<Watched> sets_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::string ending_;
  bool has_interpreter_ = false;
  bool stack_wanted_ = false;
  bool dismissed_ = false;
  std::string place_;
  std::string stack_;
};

}  // namespace ringfuse
