#pragma once

#include <optional>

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

  Conversion pack;
  Conversion unpack;
  NcclReduction in_buffer;
  // If NCCL can give the result by itself, from where a dense tensor lies.
  std::optional<NcclReduction> in_place;
};

}  // namespace ringfuse::cuda
