#pragma once

#include <memory>
#include <string>
#include <vector>

#include "bench/race.h"
#include "cuda/api.h"
#include "ringfuse/communicator.h"

namespace ringfuse::bench {

// Times float32 allreduces on each rank's GPU, up to their end there, beside bare `ncclAllReduce`
// on a blocking communicator of its own. All of its calls are collective.
class GpuBench {
 public:
  explicit GpuBench(Communicator& communicator);
  GpuBench(const GpuBench&) = delete;
  GpuBench& operator=(const GpuBench&) = delete;
  ~GpuBench();

  [[nodiscard]] std::string describe() const;

  // One tensor: "ringfuse" and "nccl", whose average is `ncclAvg`.
  Timings time_allreduce(std::size_t count, bool in_place, bool average);

  // Many tensors, in place: `gradient_calls`; "grouped", which is one operation; and "nccl", which
  // makes one call for each.
  Timings time_gradients(const std::vector<std::size_t>& counts);

  // "pack" and "unpack" with a scale, "pack_fp16" and "unpack_fp16", and "copy" of as many floats.
  Timings time_packing(const std::vector<std::size_t>& counts);

 private:
  class Workload;

  void reduce_with_nccl(const Workload& workload, ReduceOp op);

  Communicator& communicator_;
  std::shared_ptr<cuda::Api> api_ = cuda::load_api();
  int gpu_;
  Stream stream_ = nullptr;
  cuda::Comm comm_ = nullptr;
};

}  // namespace ringfuse::bench
