#pragma once

#include <cstddef>
#include <functional>

#include "collectives/context.h"
#include "transport/wire.h"

namespace ringfuse {

// A transfer between hosts, cut into chunks. Each chunk has a lane with memory of its own,
// and several are in flight, so packing, reducing and the links all overlap.
struct Pipeline {
  std::size_t chunks;
  std::size_t lane_bytes;
  // Both are called in the order of the chunks, and interleaved alike on every rank, so they may
  // have barriers with the host's other ranks. A rank outside the team launches an empty task.
  std::function<ChunkTask(std::size_t chunk, Wire& wire, std::byte* lane)> launch;
  std::function<void(std::size_t chunk, std::byte* lane)> finish;
  // Whether a task only waits for what `launch` has posted. Then no lane needs a look before its
  // turn, and the link stays busy for longer without one.
  bool is_one_step = false;

  void run(Context& context, const Team& team) const;
};

// Runs one task to its end.
void run_task(ChunkTask task, Wire& wire, Waiter& waiter);

}  // namespace ringfuse
