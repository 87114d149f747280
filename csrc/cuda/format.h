#pragma once

#include "cuda/api.h"
#include "ringfuse/communicator.h"

namespace ringfuse::cuda {

// How tensors of one dtype go through NCCL.
struct RINGFUSE_API Format {
  // For the collectives that only move bits.
  static Format for_moving(DType dtype);
  // `wire` is the dtype after compression. Adasum stands for an average here.
  static Format for_reducing(DType dtype, DType wire, const ReduceOptions& options, int ranks);

  // NCCL's scalars for each of a tensor's.
  [[nodiscard]] std::size_t words() const { return pack.halves ? 2 : 1; }
  [[nodiscard]] std::size_t wire_bytes() const { return words() * size_of(pack.wire); }
  // Whether NCCL can work on a dense tensor's own memory.
  [[nodiscard]] bool keeps_dtype() const { return pack.tensor == pack.wire && !pack.halves; }

  Conversion pack;
  Conversion unpack;
  // Never an average or a pre-multiplied sum, which NVSwitch cannot reduce by itself.
  NcclReduction reduction;
};

}  // namespace ringfuse::cuda
