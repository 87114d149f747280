// The double in the place of the CUDA module, for a Python job of one rank.
#include "gpu/gpu_double.h"

extern "C" RINGFUSE_API ringfuse::cuda::Api* ringfuse_cuda_api() {
  static const auto* const kApi =
      new std::shared_ptr(std::make_shared<ringfuse::test::GpuDouble>()->api_for(0));
  return kApi->get();
}
