#pragma once

#include <memory>

#include "control/failure_relay.h"
#include "core/settings.h"
#include "cuda/gpus.h"
#include "engine/timeline_recorder.h"
#include "ringfuse/communicator.h"

namespace ringfuse {

// What the engines of one rank share: the job's, and those of its subsets.
struct JobServices {
  JobServices(Settings job_settings, std::shared_ptr<Interrupter> job_interrupter,
              cuda::ApiLoader load_cuda, int rank)
      : settings(std::move(job_settings)),
        interrupter(std::move(job_interrupter)),
        gpus(std::move(load_cuda), failures, rank) {}

  const Settings settings;
  const std::shared_ptr<Interrupter> interrupter;
  FailureRelay failures;
  TimelineRecorder recorder;
  cuda::Gpus gpus;
};

}  // namespace ringfuse
