#pragma once

#include <atomic>
#include <memory>

#include "bootstrap/group_context.h"
#include "control/control_plane.h"
#include "core/failure_relay.h"
#include "core/settings.h"
#include "cuda/gpus.h"
#include "diagnostics/inspector.h"
#include "diagnostics/stall_watch.h"
#include "ops/memory_claims.h"
#include "ringfuse/communicator.h"
#include "shm/heap.h"
#include "tracing/phase_timer_observer.h"
#include "tracing/timeline_recorder.h"

namespace ringfuse {

// What the engines of one rank share: the job's, and those of its subsets.
struct JobServices {
  JobServices(Settings job_settings, std::shared_ptr<Interrupter> job_interrupter,
              cuda::ApiLoader load_cuda, std::shared_ptr<MemoryClaims> memory_claims,
              const GroupContext& job)
      : settings(std::move(job_settings)),
        interrupter(std::move(job_interrupter)),
        claims(std::move(memory_claims)),
        heap(job.segment->file() ? std::make_shared<Heap>(job.segment) : nullptr),
        gpus(std::move(load_cuda), failures, settings, job.job_rank()),
        rank_state(std::make_shared<RankState>(job)),
        inspector(*rank_state, settings) {}

  const Settings settings;
  const std::shared_ptr<Interrupter> interrupter;
  const std::shared_ptr<MemoryClaims> claims;
  const std::shared_ptr<Heap> heap;  // Null if this rank shares memory with no other.
  FailureRelay failures;
  // Of a failure, as the first engine to hear of it saw it: the relay passes on only its text.
  std::atomic<Origin> failure_origin{Origin::kThisRank};
  std::atomic<bool> has_blamed_peer{false};
  TimelineRecorder recorder;
  PhaseTimerSlot phase_timer;
  cuda::Gpus gpus;
  const std::shared_ptr<RankState> rank_state;
  ControlThread control_thread{settings.heartbeat_timeout};
  Inspector inspector;
  Ticker ticker{StallWatch::tick_for(settings)};
};

}  // namespace ringfuse
