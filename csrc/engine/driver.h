#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "bootstrap/group_context.h"
#include "collectives/context.h"
#include "engine/job_services.h"
#include "exec/executor.h"
#include "negotiation/readiness_table.h"
#include "negotiation/rounds.h"
#include "ops/allreduce_call.h"

namespace ringfuse {

// Takes a rank through its rounds: publish, agree, run. It belongs to the engine's progress
// owner, and may change hands at any wait between transfers.
class Driver {
 public:
  // Has the other ranks publish in that round, even with nothing to say. Any thread may call it.
  using Recall = std::function<void(std::uint64_t round)>;

  Driver(const GroupContext& group, HostGroup& host, GpuExecutor& gpu, const JobServices& services,
         Observer& observer, Executor::Complete complete, Recall recall);

  // Whether this rank has published work that is not complete.
  [[nodiscard]] bool busy() const { return rounds_.open() || readiness_.waits_for_peers(); }
  [[nodiscard]] bool in_round() const { return rounds_.open(); }
  [[nodiscard]] bool peers_wait() const { return readiness_.peers_wait(); }
  [[nodiscard]] std::uint64_t published_round() const { return rounds_.number(); }
  [[nodiscard]] std::uint64_t finished_round() const { return finished_round_; }

  // Outside a round: waits until a peer begins the next one, or until `stop()`. Returns false at
  // the deadline.
  bool await_next_round(const std::function<bool()>& stop, TimePoint deadline);

  // Opens the next round with all of `submitted` added to this rank's work.
  void publish(std::vector<OperationPtr>& submitted);

  // Whether `try_at_once` may be given this call, provided that nothing else is submitted.
  [[nodiscard]] bool can_try_at_once(const AllreduceCall& call) const;
  // Publishes the call just as `publish` would its operation. If it travels with the digest, and
  // the peers do the same within a few microseconds, finishes it and returns true. Otherwise
  // `adopt` must follow, with that operation.
  bool try_at_once(const AllreduceCall& call, std::uint64_t key);
  void adopt(std::vector<OperationPtr>& submitted);

  // Waits for the open round to conclude, and runs what it agreed on. Returns false, with the
  // round still open, on `stop()` or at the deadline.
  bool finish_round(const std::function<bool()>& stop, TimePoint deadline);

  // Ends this rank's part in the rounds, and returns the operations that it had not completed.
  std::vector<OperationPtr> abandon();

 private:
  void take(std::vector<OperationPtr>& submitted);
  Ballot cast_ballot();
  void run_round();
  void tune();

  Context context_;
  Observer& observer_;
  GpuExecutor& gpu_;
  Recall recall_;
  Rounds rounds_;
  ReadinessTable readiness_;
  Executor executor_;
  Log log_;
  Duration slack_;
  bool wants_tuning_;
  bool packed_in_header_ = false;
  std::vector<OperationPtr> ready_;
  std::uint64_t finished_round_ = 0;
};

}  // namespace ringfuse
