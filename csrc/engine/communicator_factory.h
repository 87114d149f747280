#pragma once

#include <memory>

#include "core/settings.h"
#include "cuda/gpus.h"
#include "engine/fabric.h"
#include "ringfuse/communicator.h"

namespace ringfuse {

// Builds a communicator on any fabric: the launcher's, or one between threads.
class CommunicatorFactory {
 public:
  static Communicator make(Fabric fabric, const Settings& settings,
                           std::shared_ptr<Interrupter> interrupter,
                           cuda::ApiLoader load_cuda = cuda::load_api);
};

}  // namespace ringfuse
