#pragma once

#include <vector>

#include "gpu/gpu_double.h"
#include "support/job.h"

namespace ringfuse::test {

inline const ReduceOptions kSum{.op = ReduceOp::kSum};

inline Job on_double(Job job) {
  job.gpus = std::make_shared<GpuDouble>();
  return job;
}

// A GPU tensor that owns its memory. Without a stream, the test may use it like the host's.
class GpuInts {
 public:
  explicit GpuInts(std::size_t count, int value, Stream stream = nullptr, int gpu = 0)
      : values_(std::make_shared<std::vector<int>>(count, value)), stream_(stream), gpu_(gpu) {}

  [[nodiscard]] std::vector<int>& values() const { return *values_; }
  operator TensorView() const {
    return {values_->data(), DType::kInt32, {std::int64_t(values_->size())}, {}, values_, gpu_,
            stream_};
  }

 private:
  std::shared_ptr<std::vector<int>> values_;
  Stream stream_;
  int gpu_;
};

inline int sum_on_gpu(Communicator& communicator, int value, int gpu = 0) {
  const GpuInts tensor(1, value, nullptr, gpu);
  communicator.allreduce(tensor, tensor, kSum);
  return tensor.values()[0];
}

}  // namespace ringfuse::test
