#pragma once

#include <span>
#include <vector>

#include "collectives/topology.h"
#include "cuda/clique.h"
#include "cuda/format.h"
#include "ops/plan.h"

namespace ringfuse {

// One batch on its way to a GPU's stream.
struct GpuTransfer {
  GpuTransfer(const Batch& of, const Topology& ranks, std::span<const int> job_ranks);

  // Whether NCCL could take the member from where it lies on this rank.
  [[nodiscard]] bool allows_in_place(const Member& member) const;
  [[nodiscard]] bool is_adasum() const;

  const Batch& batch;
  const Topology& hosts;
  int root;
  cuda::Format format;
  // The members that all ranks give NCCL in place, and those that go through the fusion buffer.
  std::vector<const Member*> in_place;
  std::vector<const Member*> fused;
  TensorView scratch;  // Adasum's.
  Stream stream = nullptr;
};

// These put the transfer on its stream. The caller has entered the clique's GPU.
void launch_transfer(const GpuTransfer& transfer, cuda::Clique& clique);

// Averages within each host, and takes the Adasum of the hosts.
void launch_adasum(const GpuTransfer& transfer, cuda::Clique& clique);
std::size_t adasum_scratch_bytes(const GpuTransfer& transfer);

}  // namespace ringfuse
