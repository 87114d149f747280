#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "api/timeline_session.h"
#include "engine/engine.h"
#include "ops/requests.h"
#include "ringfuse/communicator.h"

namespace ringfuse {

struct Communicator::State {
  State(GroupContext group, std::shared_ptr<JobServices> job_services);

  [[nodiscard]] const Topology& hosts() const { return engine->group().hosts; }
  [[nodiscard]] GroupRanks ranks() const { return {hosts(), engine->group().job_ranks}; }

  std::shared_ptr<JobServices> services;
  std::shared_ptr<Engine> engine;
  std::mutex shutdown_mutex;

  // The whole job's communicator alone uses the rest.
  std::optional<TimelineSession> timeline;
  std::mutex subsets_mutex;
  std::vector<std::weak_ptr<Engine>> subsets;
  SubsetHistory subset_history;
};

}  // namespace ringfuse
