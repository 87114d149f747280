#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "collectives/topology.h"
#include "control/control_plane.h"
#include "core/settings.h"
#include "ringfuse/communicator.h"
#include "shm/segment.h"
#include "transport/transport.h"

namespace ringfuse {

struct TagBlock;

// Everything that connects one rank to the others.
struct GroupContext {
  std::shared_ptr<Transport> transport;
  std::vector<int> job_ranks;  // Each rank's number in the whole job, in ascending order.
  Topology hosts;
  // Who shares memory: `hosts`, or without shared memory each rank by itself.
  Topology topology;
  std::shared_ptr<Segment> segment;
  Links links;
  int host_cores;  // That the ranks of this host may run on, together.
  // 0 for the whole job. No two subsets with a rank in common have the same.
  int set = 0;
  // The same on all ranks, and new each time: the UTC time of its start, and random digits.
  std::string name{};

  [[nodiscard]] int job_rank() const { return job_ranks[hosts.rank()]; }
  [[nodiscard]] bool crowded() const { return hosts.local().size() > host_cores; }
  // Whether each rank's progress thread can have a core beside the program's.
  [[nodiscard]] bool has_spare_cores() const { return host_cores >= 2 * hosts.local().size(); }
};

// Finds the hosts, shares their segments, and links the ranks in a tree. Collective.
GroupContext connect_ranks(std::unique_ptr<Transport> transport, const Settings& settings);

// What a rank remembers of the subsets that it has been in.
struct SubsetHistory {
  int last_set = 0;
  std::map<int, std::shared_ptr<TagBlock>> tag_blocks;
};

// The same for some of `job`'s ranks, who alone call it. `health` is the job's.
GroupContext connect_subset(const GroupContext& job, const std::vector<int>& ranks,
                            SubsetHistory& history, const Settings& settings, const Health& health,
                            Interrupter* interrupter);

}  // namespace ringfuse
