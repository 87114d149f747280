#pragma once

#include <memory>

#include "core/settings.h"
#include "cuda/gpus.h"
#include "engine/fabric.h"
#include "engine/stopwatch.h"
#include "engine/witness.h"
#include "ringfuse/communicator.h"

namespace ringfuse {

// Builds a communicator on any fabric: the launcher's, or one between threads.
class CommunicatorFactory {
 public:
  static Communicator make(Fabric fabric, const Settings& settings,
                           std::shared_ptr<Interrupter> interrupter,
                           cuda::ApiLoader load_cuda = cuda::load_api);
  // From now on the job's engines report to it.
  RINGFUSE_API static void attach(Communicator& communicator, std::shared_ptr<Stopwatch> stopwatch);
  RINGFUSE_API static std::shared_ptr<Witness> witness_of(Communicator& communicator);
  RINGFUSE_API static bool ended_by_stall(Communicator& communicator);
  // Fails the job on every rank that can be reached. From any thread.
  RINGFUSE_API static void abort(Communicator& communicator, const std::string& reason);
};

}  // namespace ringfuse
