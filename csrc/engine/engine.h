#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "bootstrap/group_context.h"
#include "control/control_plane.h"
#include "core/health.h"
#include "diagnostics/stall_watch.h"
#include "engine/driver.h"
#include "engine/job_services.h"
#include "engine/name_table.h"
#include "p2p/messenger.h"

namespace ringfuse {

// How often a wait lets the program handle signals.
inline constexpr Duration kSignalInterval = std::chrono::milliseconds(50);

// Takes operations from any thread, and decides which thread does the work: one that waits, if
// there is one, and otherwise the progress thread, when that is of use. That thread is the progress
// owner: it alone uses the driver, and does not hold the mutex meanwhile.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  Engine(GroupContext group, std::shared_ptr<JobServices> services,
         std::unique_ptr<Observer> observer);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  [[nodiscard]] const GroupContext& group() const { return group_; }
  [[nodiscard]] const Health& health() const { return health_; }
  [[nodiscard]] Interrupter* interrupter() const { return interrupter_; }
  [[nodiscard]] bool in_forked_child() const { return fork_generation() != fork_generation_; }

  // Throws what a submission would, if the rounds are over.
  void require_running();

  // These throw `std::invalid_argument` if the operation is refused, once it has taken its place.
  void submit(const OperationPtr& operation);
  // These return once the operation is done, with or without an error.
  void submit_and_wait(const OperationPtr& operation);
  void wait(const Operation& operation);
  // Also throws the operation's error.
  void allreduce(const AllreduceCall& call);
  bool poll(const Operation& operation);
  std::uint64_t await_completions(std::uint64_t seen, TimePoint limit);

  // Has the progress thread take up what is submitted, even where it competes with the program.
  void hurry();
  // A longer wait makes this rank leave. Zero means no limit.
  void set_timeout(Duration timeout);

  // Fails the communicator on every rank.
  void fail(const std::string& cause);
  // The same, for a reason that is not this rank's doing.
  void abort(const std::string& reason) { control_.relay_failure(reason); }
  // Ends the rounds for all ranks. News of failures still spreads until `disconnect`.
  void leave(const std::string& reason = {});
  // Waits for the GPUs first.
  void disconnect();

 private:
  using Lock = std::unique_lock<std::mutex>;

  Lock enter();
  void throw_if_ended() const;
  void enqueue(Lock& lock, const OperationPtr& operation);
  OperationPtr claim_memory(Operation& operation);
  void check_name(Operation& operation);
  void mark_submitted(OperationPtr operation);
  bool can_publish_at_once(const Operation& operation);
  void drive_without_waiting(Lock& lock, const Operation& operation);
  void wait(Lock& lock, const Operation& operation);
  template <class Done>
  void wait_until(Lock& lock, Done done, TimePoint limit);

  [[nodiscard]] TimePoint deadline_of_wait() const;
  void time_out();

  void admit_message(const OperationPtr& operation);
  void wait_for_message(const Operation& operation, const OperationPtr& to_post = nullptr);
  void complete_message(const OperationPtr& operation, std::string_view route);

  // Becomes the progress owner, and goes through rounds until `stop()` or the deadline.
  void drive(Lock& lock, const std::function<bool()>& stop, TimePoint deadline);
  void drive_rounds(const std::function<bool()>& stop, TimePoint deadline);
  void complete(const OperationPtr& operation);
  void hear_news();
  void relay_failure();
  void blame_peer() const;
  void fail_everything();
  std::string explain_ending(bool anything_waits);

  void recall(std::uint64_t round);
  void hear_recall(std::string_view mail);
  [[nodiscard]] bool is_recalled() const;
  [[nodiscard]] bool has_background_work() const;
  void wake_progress_thread_if_useful(Lock& lock);
  [[nodiscard]] bool may_need_progress_thread() const;
  void start_progress_thread();
  void run_progress_thread();
  void hold_back(Lock& lock);

  GroupContext group_;
  std::shared_ptr<JobServices> services_;
  std::unique_ptr<Observer> observer_;
  Interrupter* interrupter_;
  const std::uint32_t fork_generation_ = fork_generation();
  // Whether work starts in the background unasked: it overlaps a transfer, or a core is spare.
  const bool eager_;
  bool has_progress_thread_;  // Or can have one.
  Health health_;
  HostGroup host_;
  GpuExecutor gpu_;
  std::shared_ptr<Driver> driver_;
  p2p::Messenger messenger_;
  std::atomic<Duration> timeout_{};
  std::vector<OperationPtr> publishing_;  // The driver's.

  std::mutex mutex_;
  std::condition_variable changed_;  // Progress has no owner, or an operation is done or urgent.
  std::vector<OperationPtr> submitted_;
  PendingOps pending_{mutex_};
  std::array<std::uint64_t, 2 * kKindCount> unnamed_counts_{};
  NameTable names_;
  std::string ending_;  // The message of every error, once `ended_`.
  std::string why_left_;
  std::uint64_t messages_ = 0;
  std::uint64_t calls_ = 0;    // Submissions and waits: tells that a burst is still going on.
  int urgent_operations_ = 0;  // That are pending.
  bool has_progress_owner_ = false;
  bool polled_ = false;
  bool submitted_for_gpu_ = false;
  bool progress_thread_runs_ = false;
  bool progress_thread_awake_ = false;
  // Written under the mutex; the driver reads them without it.
  std::atomic<bool> ended_{false};  // Everything has been failed, and nothing more is accepted.
  std::atomic<bool> has_submitted_{false};
  std::atomic<std::uint64_t> completions_{0};
  std::atomic<std::uint64_t> recalled_round_{0};
  std::atomic<int> waiters_{0};  // Threads that wait while another owns progress.
  std::atomic<bool> leaving_{false};
  std::atomic<bool> driver_wants_submissions_{false};

  ControlPlane control_;
  StallWatch stall_watch_{group_,   services_->settings,  health_,          control_,
                          pending_, services_->inspector, services_->ticker};
  std::thread progress_thread_;
};

}  // namespace ringfuse
