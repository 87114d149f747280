#pragma once

#include <memory>
#include <string>

#include "collectives/context.h"
#include "cuda/gpus.h"

namespace ringfuse {

// The first problem that any rank has, with the ranks that have it, or "". Collective.
std::string share_problems(Context& context, const std::string& own);

struct GpuRendezvous {
  std::shared_ptr<cuda::Clique> clique;  // Null after a refusal.
  std::string refusal;
};

// Connects one GPU of each rank. What would make NCCL fail or hang is looked for first, and is
// refused by all ranks alike, which leaves the job usable. Collective.
GpuRendezvous rendezvous_on_gpus(Context& context, cuda::Gpus& gpus, int gpu,
                                 const Settings& settings);

}  // namespace ringfuse
