#pragma once

#include <memory>

#include "collectives/topology.h"
#include "control/control_plane.h"
#include "core/settings.h"
#include "shm/segment.h"
#include "transport/transport.h"

namespace ringfuse {

// Everything that connects one rank to the others.
struct Fabric {
  std::unique_ptr<Transport> transport;
  // Who shares memory. Without shared memory each rank is a host of its own here, though not in
  // `local_rank` and `local_size`.
  Topology topology;
  std::shared_ptr<Segment> segment;
  Links links;
  int local_rank;
  int local_size;
  int host_cores;  // That the ranks of this host may run on, together.
};

// Finds the hosts, shares their segments, and links the ranks in a tree. Collective.
Fabric connect_ranks(std::unique_ptr<Transport> transport, const Settings& settings);

}  // namespace ringfuse
