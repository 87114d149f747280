#pragma once

#include <memory>

#include "core/settings.h"
#include "cuda/gpus.h"
#include "engine/fabric.h"
#include "engine/stopwatch.h"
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
};

}  // namespace ringfuse
