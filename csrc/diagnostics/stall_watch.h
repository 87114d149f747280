#pragma once

#include <atomic>

#include "bootstrap/group_context.h"
#include "control/tree_query.h"
#include "core/health.h"
#include "core/settings.h"
#include "diagnostics/inspector.h"
#include "diagnostics/pending_ops.h"
#include "diagnostics/stalls.h"
#include "diagnostics/ticker.h"

namespace ringfuse {

// Reports the operations that wait too long, and the ranks that they wait for. Each rank's watch
// looks at its own pending operations, and alerts rank 0 of the set, whose watch queries all ranks
// and writes the one report.
class StallWatch {
 public:
  StallWatch(const GroupContext& group, const Settings& settings, const Health& health,
             ControlPlane& control, PendingOps& pending, Inspector& inspector, Ticker& ticker);
  StallWatch(const StallWatch&) = delete;
  StallWatch& operator=(const StallWatch&) = delete;
  ~StallWatch() { stop(); }

  // For when `PendingOps::add` asks for it.
  void wake() { ticker_.request(task_); }
  void stop();

  static Duration tick_for(const Settings& settings);

  // Whether that is the cause that a stall watch gave for ending the job.
  static bool is_verdict(std::string_view ending);

 private:
  bool on_tick();
  bool look_at_pending();
  bool inspect();
  std::vector<Stall> query(std::vector<int>& silent);
  void report(std::span<const Stall> stalls, std::span<const int> silent,
              const std::string& diagnosis, bool ending) const;

  const GroupContext& group_;
  const Health& health_;
  ControlPlane& control_;
  PendingOps& pending_;
  Inspector& inspector_;
  const Log log_;
  const Duration warn_after_;
  const Duration end_after_;  // Zero for never.
  Ticker& ticker_;
  const Ticker::Task task_ = [this] { return on_tick(); };
  TimePoint next_alert_{};
  TimePoint next_inspection_{};
  bool is_suspect_ = false;  // An inspection is owed.
  std::atomic<bool> alerted_{false};
  TreeQuery query_;
};

}  // namespace ringfuse
