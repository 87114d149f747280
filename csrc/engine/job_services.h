#pragma once

#include <memory>

#include "control/failure_relay.h"
#include "core/settings.h"
#include "engine/timeline_recorder.h"
#include "ringfuse/communicator.h"

namespace ringfuse {

// What the engines of one rank share: the job's, and those of its subsets.
struct JobServices {
  JobServices(Settings job_settings, std::shared_ptr<Interrupter> job_interrupter)
      : settings(std::move(job_settings)), interrupter(std::move(job_interrupter)) {}

  const Settings settings;
  const std::shared_ptr<Interrupter> interrupter;
  FailureRelay failures;
  TimelineRecorder recorder;
};

}  // namespace ringfuse
