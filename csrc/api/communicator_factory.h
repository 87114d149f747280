#pragma once

#include <memory>

#include "bootstrap/group_context.h"
#include "core/settings.h"
#include "cuda/gpus.h"
#include "diagnostics/rank_state.h"
#include "ops/memory_claims.h"
#include "ringfuse/communicator.h"
#include "tracing/phase_timer.h"

namespace ringfuse {

// Builds a communicator on any group context: the launcher's, or one between threads.
class CommunicatorFactory {
 public:
  static Communicator make(GroupContext group, const Settings& settings,
                           std::shared_ptr<Interrupter> interrupter,
                           cuda::ApiLoader load_cuda = cuda::load_api,
                           std::shared_ptr<MemoryClaims> claims = std::make_shared<MemoryClaims>());
  // `Communicator::from_environment`, for a program whose jobs must keep off each other's memory.
  RINGFUSE_API static Communicator from_environment(std::shared_ptr<Interrupter> interrupter,
                                                    const Membership& membership,
                                                    std::shared_ptr<MemoryClaims> claims);
  // Keeps the place of a call that never reached the communicator, and fails the peers' calls.
  // `title` is that of its `OpDescriptor`.
  RINGFUSE_API static void refuse(Communicator& communicator, std::string_view title,
                                  std::string name, const std::string& reason);
  // From now on the job's engines report to it.
  RINGFUSE_API static void attach(Communicator& communicator,
                                  std::shared_ptr<PhaseTimer> phase_timer);
  RINGFUSE_API static std::shared_ptr<RankState> rank_state_of(Communicator& communicator);
  RINGFUSE_API static bool ended_by_stall(Communicator& communicator);
  // Waits until this rank's GPUs have finished all that it has launched, and returns whether it has
  // ever launched anything. If so, and the job has failed, it throws instead.
  RINGFUSE_API static bool finish_gpu_work(Communicator& communicator);
  // Fails the job on every rank that can be reached. From any thread.
  RINGFUSE_API static void abort(Communicator& communicator, const std::string& reason);
};

}  // namespace ringfuse
