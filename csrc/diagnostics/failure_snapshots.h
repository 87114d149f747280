#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "control/control_plane.h"
#include "diagnostics/rank_snapshot.h"

namespace ringfuse {

// The snapshots that ranks give as a job fails. Each sends its own to all, unasked, since it may
// have exited by the time that another wants it.
class FailureSnapshots {
 public:
  // `control` is the whole job's, and must live until `stop`.
  explicit FailureSnapshots(ControlPlane& control);
  void stop();

  // For `ControlPlane::announce_leave`, from a rank that cannot know whether the others need it.
  static std::string for_leave(RankSnapshot own);
  // Only the first call sends anything.
  void say(const RankSnapshot& own);
  // Those of other ranks. It waits only while some may still come.
  std::vector<RankSnapshot> hear(TimePoint deadline);

 private:
  ControlPlane& control_;
  std::once_flag said_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<int, std::string> heard_;  // By rank. Most are never read, so they stay JSON.
};

}  // namespace ringfuse
